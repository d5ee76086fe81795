"""The text of an answer as the model will generate it: all that follows the generation prompt."""

import json
import re
from os.path import commonprefix

from ds_attn.data.chat.messages import Message, reasoning_of, with_reasoning
from ds_attn.data.chat.template import Ending, Writer, mark
from ds_attn.errors import UsageError

_QUESTION, _ANSWER, _NEXT = (
    {"role": r, "content": mark(n)} for n, r in enumerate(("user", "assistant", "user"))
)
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {}}}
_RESULT = _NEXT | {"role": "tool", "tool_call_id": "call00001", "name": "probe"}
_OPEN_REASONING = re.compile(r"<([\w:]*think\w*)>\s*$")
_UNFINISHED_TAG = re.compile(r"<[^<>]*$")


def with_reasoning_apart(write: Writer, messages: list[Message]) -> list[Message]:
    """Moves reasoning from the content to its field, if the template would write an empty one before it."""
    inline = [
        m["role"] == "assistant" and "</think>" in m["content"] and "reasoning_content" not in m
        for m in messages
    ]
    if not any(inline):
        return messages
    probe = write.attempt([_QUESTION, _ANSWER | {"content": "<think>a</think>b"}])
    if probe.rpartition(_QUESTION["content"])[2].count("</think>") < 2:
        return messages

    def moved(message: Message) -> Message:
        content = message["content"].rpartition("</think>")[2].lstrip()
        return with_reasoning(message, reasoning_of(message)) | {"content": content}

    return [moved(message) if moves else message for message, moves in zip(messages, inline, strict=True)]


def context_of(write: Writer, before: list[Message]) -> str:
    if before:
        return write(before, prompt=True)
    return write([_ANSWER]).partition(_ANSWER["content"])[0]  # Transformers refuses an empty chat


def answer_of(write: Writer, before: list[Message], answer: Message, context: str) -> str:
    """To the end of what the template writes. `ending_of` says where the turn ends."""
    written = write([*before, answer])
    if written.startswith(context):
        return written[len(context) :]
    if not before:
        raise UsageError("the chat template writes it after no prompt")

    # The two may differ early, as where the system message moves. So compare them after the last message.
    before = [*before[:-1], before[-1] | {"content": before[-1]["content"] + mark(9)}]
    prompt, turn, plain_turn = (
        text.rpartition(mark(9))[2]
        for text in (write(before, prompt=True), write([*before, answer]), write([*before, _ANSWER]))
    )
    if turn.startswith(prompt):
        return turn[len(prompt) :]
    if opened := _OPEN_REASONING.search(prompt):
        return _after_open_reasoning(turn[len(_shared(prompt[: opened.start()], turn)) :], opened[1], answer)
    if reasoning_of(answer):
        raise UsageError(
            "the chat template's generation prompt leaves no room for its reasoning. "
            "Most turn that on with --chat-template-kwargs '{\"enable_thinking\": true}'"
        )
    # The prompt holds more than a finished turn does, such as empty reasoning. The answer follows it.
    opening = plain_turn.partition(_ANSWER["content"])[0]
    if not turn.startswith(opening.rstrip()):
        raise UsageError(f"the chat template does not write it after its generation prompt, {prompt!r:.80}")
    return turn[len(_shared(opening, turn)) :]


def _after_open_reasoning(turn: str, tag: str, answer: Message) -> str:
    """The generation prompt ends in `<think>`, which a finished turn leaves out, as it may the reasoning."""
    reasoning, closed, rest = turn.partition(f"</{tag}>")
    reasoning = reasoning.lstrip().removeprefix(f"<{tag}>").lstrip()
    if not closed:
        return f"{reasoning_of(answer)}\n</{tag}>\n\n{turn.lstrip()}"
    return f"{reasoning or reasoning_of(answer)}{closed}{rest}"


def _shared(one: str, other: str) -> str:
    return _UNFINISHED_TAG.sub("", commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


def ending_of(write: Writer, answer: Message) -> Ending:
    """Finds how a template ends a turn by letting it write a short chat, once for each kind of chat."""
    variables = json.dumps({name: v for name, v in write.variables.items() if isinstance(v, bool)})
    kind = (bool(write.tools), write.content_in_parts, "tool_calls" in answer, variables)
    if kind not in write.template.endings:
        write.template.endings[kind] = _find_ending(write, "tool_calls" in answer)
    return write.template.endings[kind]


def _find_ending(write: Writer, is_call: bool) -> Ending:
    template = write.template
    last, followed = (_after_answer(write, messages) for messages in ([], [_NEXT]))
    if last is None:
        return Ending("")  # it refuses the short chat, so all that it writes counts
    closing = last
    # Some templates add an end-of-text token to a whole chat, after the last turn's own marker.
    without_end = last.rstrip().removesuffix(template.end_of_text or "")
    if (followed or "").startswith(without_end) and _ends_of(template.markers, without_end):
        closing = without_end
    # Others always add the generation prompt.
    if (
        followed
        and not followed.startswith(closing)
        and write([_QUESTION]) == write([_QUESTION], prompt=True)
    ):
        ends = _ends_of(template.stops, last) or _ends_of(template.markers, last)
        closing = closing[: min(ends, default=None)]
    if ends := sorted(_ends_of(template.stops, closing))[:1] or _ends_of(template.markers, closing):
        return Ending(last[max(ends) :])
    if closing.rstrip().endswith((">", "]")):
        return Ending(last[len(closing.rstrip()) :], plain_marker=closing.strip())

    # Nothing closes a turn. It ends with the marker that opens the next, if there is one.
    if is_call:
        called: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        followed = last + write.attempt([*called, _RESULT]).removeprefix(write.attempt(called))
    following = (followed or "").removeprefix(last)
    openers = [marker for marker in template.markers if following.lstrip().startswith(marker)]
    if openers:
        return Ending("", following[: following.index(opener := max(openers, key=len)) + len(opener)])
    if not template.end_of_text:
        raise UsageError("the chat template writes nothing that ends it, and there is no end-of-text token")
    return Ending("", template.end_of_text)


def ended(answer: str, ending: Ending) -> str:
    """The answer through the marker that ends its turn."""
    if ending.missing is None:
        return answer.removesuffix(ending.surplus).rstrip()
    return answer if answer.rstrip().endswith(ending.missing) else answer + ending.missing


def _after_answer(write: Writer, following: list[Message]) -> str | None:
    _, found, after = write.attempt([_QUESTION, _ANSWER, *following]).rpartition(_ANSWER["content"])
    return after if found else None


def _ends_of(markers: list[str], text: str) -> list[int]:
    return [text.index(marker) + len(marker) for marker in markers if marker in text]
