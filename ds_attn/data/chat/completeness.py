"""Whether a template writes all of a chat. Many silently leave out what they do not know.

Two checks back each other. A part's words must stand in the text, in order, which finds a part that is cut.
A short part may stand there by chance, so a mark added to each part must come through as well.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ds_attn.data.chat.messages import Chat, Message, function_of, with_function, with_reasoning
from ds_attn.data.chat.template import Writer, mark
from ds_attn.data.columns import parsed
from ds_attn.errors import UsageError

# Templates read these as instructions, and write them in their own way or not at all.
_SWITCHES = re.compile(r"</?think>|/(?:no_?)?think\b")
_WORD = re.compile(r"[^\W_]+|[^\x00-\x7f\s]")
_FIRST_MARK = 100  # lower ones are for probes


def check_context(chat: Chat, indices: range, context: str) -> None:
    """For messages that are not learnt. Templates drop the reasoning of earlier answers on purpose."""
    for index in indices:
        message = chat.messages[index]
        if message["role"] == "assistant":
            message = message | {"content": message["content"].rpartition("</think>")[2]}
        _check_words(chat, index, _parts(message, reasoning=False), context)


def check_answer(chat: Chat, index: int, text: str, answer_of: Callable[[Message], str]) -> None:
    message = chat.messages[index]
    _check_words(chat, index, _parts(message, reasoning=True), text)
    marks = _Marks()
    marked = marks.added(message, chat.name_of(index), reasoning=True)
    if len(marks.parts) > 1:
        marks.check([answer_of(marked)])


def check_marks(chat: Chat, write: Writer, ends: list[int]) -> None:
    """The tools and each message must stand in the context `messages[:end]` of one of the `ends`."""
    marks = _Marks()
    messages = [
        message if index in chat.answers else marks.added(message, chat.name_of(index), reasoning=False)
        for index, message in enumerate(chat.messages[: ends[-1]])
    ]
    if write.tools:
        tools = [
            marks.added_to_name(tool, f'tool {number} of "tools"')
            for number, tool in enumerate(write.tools, 1)
        ]
        write = replace(write, tools=tools)
    marks.check(write(messages[:end], prompt=end < len(chat.messages)) for end in reversed(ends) if end)


class _Marks:
    def __init__(self) -> None:
        self.parts: dict[str, str] = {}  # by their marks

    def added(self, message: Message, name: str, reasoning: bool) -> Message:
        if message["content"].rpartition("</think>")[2].strip():
            message = message | {"content": message["content"] + self._new(f"the content of {name}")}
        if reasoning and (text := message.get("reasoning_content", "")).strip():
            message = with_reasoning(message, text + self._new(f"the reasoning of {name}"))
        if calls := message.get("tool_calls"):
            marked = [self.added_to_name(call, f"call {n} of {name}") for n, call in enumerate(calls, 1)]
            message = message | {"tool_calls": marked}
        return message

    def added_to_name(self, call_or_tool: dict[str, Any], part: str) -> dict[str, Any]:
        if not isinstance(name := function_of(call_or_tool).get("name"), str):
            return call_or_tool
        return with_function(call_or_tool, name=name + self._new(part))

    def check(self, texts: Iterator[str] | list[str]) -> None:
        missing = self.parts
        for text in texts if missing else ():
            found = set(re.findall(mark(0).replace("000000", r"\d{6}"), text))
            if not (missing := {own: part for own, part in missing.items() if own not in found}):
                return
        if missing:
            raise _left_out(next(iter(missing.values())))

    def _new(self, part: str) -> str:
        self.parts[new := mark(_FIRST_MARK + len(self.parts))] = part
        return new


def _parts(message: Message, reasoning: bool) -> Iterator[tuple[str, str]]:
    """What each part is called, and its text."""
    has_reasoning = "</think>" in message["content"] and reasoning
    yield "the reasoning or the content" if has_reasoning else "the content", message["content"]
    if reasoning:
        yield "the reasoning", message.get("reasoning_content", "")
    for number, call in enumerate(map(function_of, message.get("tool_calls", ())), 1):
        arguments = call["arguments"]
        with contextlib.suppress(UsageError):
            arguments = parsed(arguments, "arguments")
        yield from ((f"call {number}", text) for text in [call["name"], *_texts_in(arguments)])


def _texts_in(value: Any) -> Iterator[str]:
    """Templates spell truth values, null and fractions in their own ways, so those do not count."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif type(value) in (str, int):
        yield str(value)


def _check_words(chat: Chat, index: int, parts: Iterator[tuple[str, str]], text: str) -> None:
    for name, part in parts:
        if part.strip() not in text and not any(
            _has_words(text, form(_SWITCHES.sub(" ", part))) for form in (str, json.dumps)
        ):
            raise _left_out(f"{name} of {chat.name_of(index)}")


def _has_words(text: str, part: str) -> bool:
    text, position = text.casefold(), 0
    for word in _WORD.finditer(part.casefold()):
        position = text.find(word[0], position)
        if position < 0:
            return False
        position += len(word[0])
    return True


def _left_out(part: str) -> UsageError:
    return UsageError(f"the chat template leaves out {part}. Pass a --chat-template that writes it")
