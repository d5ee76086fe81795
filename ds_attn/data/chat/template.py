"""A tokenizer's chat template, and the forms in which templates want calls, tools and content."""

import contextlib
import datetime
import inspect
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ds_attn.data.chat.messages import KNOWN_FIELDS, Chat, Message, function_of, with_function
from ds_attn.data.columns import parsed
from ds_attn.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def mark(number: int) -> str:
    """Text to look for in what a template writes. Digits survive trimming, escaping and changes of case."""
    return f"40917{number:06d}71904"


class Ending(NamedTuple):
    """How a template ends its last answer."""

    surplus: str  # what it writes after the marker that ends the turn
    missing: str | None = None  # the marker to add where it writes none; None if it writes one
    plain_marker: str | None = None  # the marker, if the tokenizer has no token for it


class ChatTemplate:
    """`stops` are the markers at which generation ends, and `today` is the date that a template may write."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stops: Collection[str],
        variables: Mapping[str, Any],
        today: datetime.date,
    ) -> None:
        # A tokenizer may have a second template, for chats with tools.
        self._sources = {
            has_tools: _DATE.sub(lambda found: json.dumps(today.strftime(found[2])), source)
            for has_tools, source in _sources_of(tokenizer).items()
        }
        self.source = "".join(self._sources.values())
        self.end_of_text: str | None = tokenizer.eos_token
        self.stops = sorted(stops)
        self.markers = [t.content for t in tokenizer.added_tokens_decoder.values() if t.content.strip()]
        self.endings: dict[tuple[object, ...], Ending] = {}  # as found so far, by the kind of chat
        self._apply, self._variables = tokenizer.apply_chat_template, dict(variables)
        # These would steer Transformers, and "chat_template" would run a row's text as a template.
        self._reserved = {*inspect.signature(self._apply).parameters, "conversations", "messages", "self"}
        self._reserved -= {"documents"}

    @property
    def identity(self) -> str:
        return json.dumps([self.source, self.stops, self._variables])

    def unread(self, chat: Chat) -> set[str]:
        """The messages' fields and the variables that the template never names."""
        fields = {name for m in chat.messages if m["role"] != "tool" for name in m} - KNOWN_FIELDS
        return {f"{name} (of a message)" for name in fields if name not in self.source} | {
            f"{name} (of chat_template_kwargs)"
            for name in self._variables | chat.variables
            if name not in self.source
        }

    def render(self, messages: list[Message], tools: Any, variables: dict[str, Any], prompt: bool) -> str:
        variables = self._variables | variables
        if reserved := self._reserved.intersection(variables):
            raise UsageError(f'"chat_template_kwargs" cannot set "{min(reserved)}"')
        variables |= {"chat_template": self._sources.get(bool(tools)), "add_generation_prompt": prompt}
        try:
            text = self._apply(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template raises what it likes
            raise UsageError(f"the chat template refuses this row ({error})") from error
        return str(text)


def _sources_of(tokenizer: "PreTrainedTokenizerBase") -> dict[bool, str]:
    sources = {}
    for has_tools in (False, True):
        with contextlib.suppress(ValueError):  # none has the usual name; `render` will say so
            sources[has_tools] = tokenizer.get_chat_template(tools=[{}] if has_tools else None)
    return sources


@dataclass(frozen=True)
class Writer:
    """Writes the messages of one chat, in one of the forms that templates ask for."""

    template: ChatTemplate
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    calls: Literal["as given", "wrapped", "bare"] = "as given"
    arguments: Literal["as given", "objects", "text"] = "as given"
    content_in_parts: bool = False

    def __call__(self, messages: list[Message], *, prompt: bool = False) -> str:
        """With `prompt`, the generation prompt follows."""
        tools = self.tools
        if self.arguments != "as given":
            messages = [_with_arguments(message, self._converted) for message in messages]
        if self.calls == "wrapped":
            messages, tools = _with_ids(messages), tools and list(map(_wrapped, tools))
        elif self.calls == "bare":
            messages = [_with_calls(m, list(map(function_of, m.get("tool_calls", ())))) for m in messages]
        if self.content_in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.template.render(messages, tools, self.variables, prompt)

    def attempt(self, messages: list[Message]) -> str:
        """Empty if the template refuses."""
        with contextlib.suppress(UsageError):
            return self(messages)
        return ""

    def _converted(self, arguments: Any) -> Any:
        if self.arguments == "text":
            return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {} if arguments == "" else parsed(arguments, "arguments")


def writers(template: ChatTemplate, chat: Chat) -> Iterator[Writer]:
    """The forms to try, beginning with the user's own."""
    given = Writer(template, chat.tools, chat.variables)
    calling = (chat.messages[: index + 1] for index, m in enumerate(chat.messages) if "tool_calls" in m)
    forms, to_first_call = [given], next(calling, [])
    if chat.tools or to_first_call:
        forms += [replace(given, calls="wrapped"), replace(given, calls="bare")]
    yield from (_suiting_arguments(form, to_first_call) for form in forms)
    # Templates for images read only parts. Others would print the list.
    in_parts, probe = replace(given, content_in_parts=True), [{"role": "user", "content": mark(0)}]
    written = in_parts.attempt(probe)
    if mark(0) in written and not re.search(rf"text['\"]: ['\"]{mark(0)}", written):
        yield _suiting_arguments(in_parts, to_first_call)


def _suiting_arguments(write: Writer, messages: list[Message]) -> Writer:
    """Given the wrong kind, a template raises, quotes JSON text once more, or prints a Python dict."""
    if not messages:
        return write
    probe = {"name": mark(0)}

    def written(arguments: Any) -> str:
        return write.attempt([_with_arguments(message, lambda _: arguments) for message in messages])

    of_object, of_text = written(probe), written(json.dumps(probe))
    if mark(0) not in of_object or repr(probe) in of_object:
        return replace(write, arguments="text" if json.dumps(probe) in of_text else "objects")
    return write if of_object == of_text else replace(write, arguments="objects")


def _with_calls(message: Message, calls: list[dict[str, Any]]) -> Message:
    return message | {"tool_calls": calls} if calls else message


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = message.get("tool_calls", ())
    return _with_calls(
        message, [with_function(c, arguments=convert(function_of(c)["arguments"])) for c in calls]
    )


def _wrapped(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function_of(call_or_tool)}


def _with_ids(messages: list[Message]) -> list[Message]:
    """OpenAI's whole form, with ids of the nine letters and digits that Mistral's templates insist on."""
    result, count = [], 0
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # the user's id, and the new call
    for message in messages:
        if given := message.get("tool_calls"):
            calls = [_wrapped(call) | {"id": f"call{count + n:05d}"} for n, call in enumerate(given, 1)]
            unanswered = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            message, count = _with_calls(message, calls), count + len(calls)
        elif message["role"] == "tool" and unanswered:
            ids = [old_id for old_id, _ in unanswered]
            _, call = unanswered.pop(ids.index(own) if (own := message.get("tool_call_id")) in ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        result.append(message)
    return result
