"""What a record means: a text, a chat, ready tokens, or a pair of which one is preferred."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_attn.data.chat.messages import Chat, Message, read_messages, read_tools
from ds_attn.data.columns import MEDIA, Cells, Columns, as_text, is_false, parsed
from ds_attn.errors import UsageError

IGNORED = -100


@dataclass(frozen=True)
class Text:
    text: str
    prompt: str | None = None  # None: running text, which may be split


@dataclass(frozen=True)
class Instruction:
    """A chat turn if the model has a template, and otherwise a prompt with its completion."""

    chat: Chat

    def as_text(self) -> Text:
        *prompt, answer = (message["content"] for message in self.chat.messages)
        return Text(answer, "".join(f"{part}\n\n" for part in prompt))


@dataclass(frozen=True)
class Tokens:
    tokens: NDArray[np.int64]
    learnt: NDArray[np.bool_]
    positions: NDArray[np.int64] | None = None


Single = Text | Instruction | Chat | Tokens


@dataclass(frozen=True)
class Pair:
    chosen: Single
    rejected: Single


@dataclass(frozen=True)
class Skipped:
    what: str  # follows a count


EMPTY = Skipped("empty rows skipped")


def read_single(cells: Cells, columns: Columns) -> Single | Skipped:
    """Where a record fills several forms, the first of these counts."""
    is_answer = cells.has("messages") or cells.has("completion") or cells.has("output")
    if is_answer and (is_false(cells.peek("label")) or cells.peek("rejected") is True):
        cells.unused.clear()
        return Skipped('rows skipped, whose answer is marked as bad ("label": false)')
    if is_answer and str(cells.peek("label")).strip().casefold() == "true":
        cells.take("label")
    if cells.has("messages"):
        return _unless_unlearnt(_chat(cells, [], read_messages(cells.take("messages"), "messages")))
    if cells.has("completion") and "prompt" in cells:
        example = _answered(cells, _prompt(cells, columns), "completion")
        return _unless_unlearnt(example) if isinstance(example, Chat) else example
    if cells.has("text"):
        return Text(cells.text("text"))
    if cells.has("output") and "instruction" in cells:
        return _instruction(cells, "output")
    if cells.has("input_ids"):
        return _tokens(cells)
    if cells.has("chosen"):
        raise UsageError(
            'this row has a "chosen" and a "rejected" answer. Pass --objective dpo to learn the preference, '
            "or --columns completion=chosen (for whole chats, messages=chosen) to learn the chosen one alone"
        )
    forms = (["text"], ["messages"], ["prompt", "completion"], ["instruction", "output"], ["input_ids"])
    if any(all(name in cells for name in form) for form in forms):
        return EMPTY
    raise _no_form(
        cells, '"text", "messages", "prompt" and "completion", "instruction" and "output", or "input_ids"'
    )


def read_pair(cells: Cells, columns: Columns) -> Pair | Skipped:
    if "chosen" not in cells or "rejected" not in cells:
        raise _no_form(cells, '"chosen" and "rejected" under --objective dpo', "chosen=good rejected=bad")
    if not cells.has("chosen") or not cells.has("rejected"):
        return EMPTY
    chosen, rejected = (
        cells.parsed(name) if cells.holds_ids(name) else _structured(cells.take(name))
        for name in ("chosen", "rejected")
    )
    if _are_tokens(chosen):
        return _pair_of_tokens(cells, chosen, rejected)
    if isinstance(chosen, list | dict):
        return _pair_of_chats(cells, read_messages(chosen, "chosen"), read_messages(rejected, "rejected"))
    if cells.has("instruction") and not cells.has("prompt"):
        return Pair(_instruction(cells, "chosen"), _instruction(cells, "rejected"))
    if cells.has("prompt") or cells.has("messages"):
        prompt = _prompt(cells, columns) if cells.has("prompt") else cells.parsed("messages")
        return Pair(_answered(cells, prompt, "chosen"), _answered(cells, prompt, "rejected"))
    return _pair_of_whole_texts(cells)


def _pair_of_tokens(cells: Cells, chosen: Any, rejected: Any) -> Pair:
    prompt = _integers(cells.parsed("prompt") or [], "prompt")
    both = (np.append(prompt, _integers(*side)) for side in ((chosen, "chosen"), (rejected, "rejected")))
    return Pair(*(Tokens(tokens, np.arange(len(tokens)) >= len(prompt)) for tokens in both))


def _pair_of_whole_texts(cells: Cells) -> Pair:
    """Both begin with the prompt. It ends before a space, so that no word is cut in two."""
    texts = [cells.text("chosen"), cells.text("rejected")]
    shared = re.match(r"(.*\S)\s", commonprefix(texts), re.DOTALL)  # noqa: RUF071 (these are not paths)
    if not shared and "prompt" not in cells:
        raise _no_prompt(cells)
    prompt = shared[1] if shared else ""
    return Pair(*(Text(text[len(prompt) :], prompt) for text in texts))


def _no_prompt(cells: Cells) -> UsageError:
    return _no_form(cells, 'a "prompt", unless "chosen" and "rejected" begin with it', "prompt=question")


def _no_form(cells: Cells, needed: str, cure: str = "text=body") -> UsageError:
    names = ", ".join(f'"{name}"' for name in cells.names)
    return UsageError(
        f"a row needs {needed}, and this one has {names}. For other names pass, say, --columns {cure}"
    )


def _unless_unlearnt(chat: Chat) -> Chat | Skipped:
    return chat if chat.answers else Skipped('chats skipped, whose answers all have "weight": 0')


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _structured(value: Any) -> Any:
    """Messages that a table's cell holds as JSON text, in a column that may also hold plain text."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value):
        with contextlib.suppress(UsageError):
            items = parsed(value, "")
            read_messages(items, "")
            return items
    return value


def _prompt(cells: Cells, columns: Columns) -> Any:
    prompt = _structured(cells.take("prompt"))
    if columns.named.get("prompt", "").casefold() == "instruction" and cells.has("input"):
        return f"{as_text(prompt, 'prompt')}\n\n{cells.text('input')}"
    return prompt


def _answered(cells: Cells, prompt: Any, name: str) -> Text | Chat:
    """It is a chat if either part is messages, or if the record has something that only a template writes."""
    answer = cells.take(name)
    if isinstance(prompt, list):
        answer = _structured(answer)
    is_chat = (cells.has("tools") and cells.parsed("tools")) or cells.has("chat_template_kwargs")
    if not (is_chat or isinstance(prompt, list) or isinstance(answer, list)):
        return Text(as_text(answer, name), as_text(prompt, "prompt"))
    return _chat(cells, _as_messages(prompt, "prompt", "user"), _as_messages(answer, name, "assistant"))


def _as_messages(value: Any, name: str, role: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value, name)
    return [] if value is None else [{"role": role, "content": as_text(value, name)}]


def _instruction(cells: Cells, answer: str) -> Instruction:
    history = cells.parsed("history") or []
    if not isinstance(history, list) or not all(
        isinstance(turn, list) and len(turn) == 2 for turn in history
    ):
        raise UsageError(f'"history" must be a list of [instruction, output], not {history!r:.40}')
    question = "\n\n".join(cells.text(name) for name in ("instruction", "input") if cells.has(name))
    messages = [
        {"role": role, "content": as_text(content, "history")}
        for turn in [*history, [question, cells.text(answer)]]
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]
    return Instruction(_chat(cells, messages[:-1], messages[-1:]))


def _pair_of_chats(cells: Cells, chosen: list[Message], rejected: list[Message]) -> Pair:
    """The messages that both begin with belong to the prompt, which a "prompt" column often repeats."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    prompt = chosen[:shared]
    if not any(message["role"] == "user" for message in prompt):
        name = "prompt" if cells.has("prompt") else "messages"
        given = _structured(cells.take(name)) if cells.has(name) else None
        prompt = _as_messages(given, name, "user") + prompt
    elif cells.has("prompt"):
        given = _as_messages(_structured(cells.take("prompt")), "prompt", "user")
        repeated = {message["content"].strip() for message in prompt}
        if given[-1]["content"].strip() in repeated:
            given = [message for message in given if message["content"].strip() not in repeated]
        prompt = given + prompt
    if not prompt:
        raise _no_prompt(cells)
    return Pair(_chat(cells, prompt, chosen[shared:]), _chat(cells, prompt, rejected[shared:]))


def _chat(cells: Cells, prompt: list[Message], rest: list[Message]) -> Chat:
    if media := [name for name in MEDIA if cells.has(name)]:
        raise UsageError(f'this chat has "{media[0]}", and only text can be learnt')
    if not any(message["role"] == "assistant" for message in rest):
        raise UsageError('no message has the role "assistant", so there is no answer to learn')
    variables = cells.parsed("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise UsageError(f'"chat_template_kwargs" must be an object, not {variables!r:.40}')
    chat = Chat.of(prompt, rest, read_tools(cells.parsed("tools")), variables)
    system = {"role": "system", "content": cells.text("system")}
    if not cells.has("system") or chat.messages[0] == system:
        return chat
    answers = [index + 1 for index in chat.answers]
    return dataclasses.replace(chat, messages=[system, *chat.messages], answers=answers, first_number=0)


def _integers(value: Any, name: str) -> NDArray[np.int64]:
    with contextlib.suppress(ValueError):
        array = np.asarray(value)
        if array.ndim == 1 and (array.dtype.kind in "ib" or not array.size):
            return array.astype(np.int64)
    raise UsageError(f'"{name}" must be a list of whole numbers, not {value!r:.40}')


def _tokens(cells: Cells) -> Tokens:
    tokens = _integers(cells.parsed("input_ids"), "input_ids")

    def column(name: str, default: NDArray[np.int64]) -> NDArray[np.int64]:
        values = _integers(cells.parsed(name), name) if cells.has(name) else default
        if len(values) != len(tokens):
            raise UsageError(f'"{name}" has {len(values):,} numbers, and "input_ids" has {len(tokens):,}')
        return values

    ones = np.ones_like(tokens)
    labels, kept = column("labels", tokens), column("attention_mask", ones) != 0
    learnt = (labels != IGNORED) & (column("completion_mask", ones) * column("assistant_masks", ones) != 0)
    if len(wrong := np.flatnonzero(kept & learnt & (labels != tokens))):
        raise UsageError(
            f'"labels" has {labels[wrong[0]]} at index {wrong[0]}, where the token is {tokens[wrong[0]]}. '
            f"A label is the token itself or {IGNORED}: do not shift them"
        )
    positions = column("position_ids", ones)[kept] if cells.has("position_ids") else None
    if positions is not None and (np.any(positions < 0) or np.any(np.diff(positions, prepend=-1) > 1)):
        raise UsageError('"position_ids" must start at 0, and never rise by more than 1')
    return Tokens(tokens[kept], learnt[kept], positions)
