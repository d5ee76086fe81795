"""Messages in OpenAI's and ShareGPT's forms become those that Transformers' templates take."""

import json
from dataclasses import dataclass
from typing import Any

from ds_attn.data.columns import as_text, is_false, is_filled, parsed
from ds_attn.data.formats.record import column_key
from ds_attn.errors import UsageError

Message = dict[str, Any]

MOST_MESSAGES = 10_000
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_FIELDS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two, and ms-swift's
_MEDIA_FIELDS = ("images", "audio")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "function": "tool",
}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]  # the indices of the messages to learn
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # for the template
    first_number: int = 1  # of the first message, as the user counts; 0 if it came from the "system" column

    @classmethod
    def of(cls, prompt: list[Message], rest: list[Message], tools: Any, variables: dict[str, Any]) -> "Chat":
        messages = prompt + rest
        answers = [
            index
            for index, message in enumerate(rest, len(prompt))
            if message["role"] == "assistant" and message.get("weight", True)
        ]
        plain = [{name: value for name, value in m.items() if name != "weight"} for m in messages]
        return cls(plain, answers, tools, variables)

    def name_of(self, index: int) -> str:
        number = index + self.first_number
        return f"message {number} ({self.messages[index]['role']})" if number else 'the "system" column'


def read_messages(value: Any, name: str) -> list[Message]:
    value = parsed(value, name)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        # So `datasets` stores a Sequence of objects.
        value = [dict(zip(value, fields, strict=False)) for fields in zip(*value.values(), strict=False)]
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UsageError(f'"{name}" must be a list of {{"role": ..., "content": ...}}, not {value!r:.40}')
    if len(items) > MOST_MESSAGES:
        raise UsageError(f'"{name}" has {len(items):,} messages, and the limit is {MOST_MESSAGES:,}')
    messages = []
    for number, fields in enumerate(items, 1):
        try:
            messages.append(_message(fields))
        except UsageError as error:
            raise UsageError(f"message {number} {error}") from None
    return messages


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    if value is None:
        return None
    tools = [parsed(tool, "tools") for tool in value] if isinstance(value, list) else [value]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f'"tools" must be a list of objects, not {value!r:.40}')
    _check_json(tools, '"tools"')
    return tools or None


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI wraps the name and the rest in a "function"; others do not."""
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool


def with_function(call_or_tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call_or_tool)
    return function | changes if function is call_or_tool else call_or_tool | {"function": function | changes}


def reasoning_of(message: Message) -> str:
    """From its own field, or from the content."""
    inline, closed, _ = message["content"].rpartition("</think>")
    return message.get("reasoning_content") or (inline.replace("<think>", "", 1).strip() if closed else "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Under every name, since templates differ."""
    return message | dict.fromkeys(REASONING_FIELDS, reasoning)


def _message(fields: dict[str, Any]) -> Message:
    message = {column_key(name): value for name, value in fields.items() if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if not is_filled(content):
        content = message.pop("refusal", content)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if isinstance(role, str) and column_key(role) == "function_call":
        role, calls, content = "assistant", content, ""
        if isinstance(calls, str):  # ShareGPT's turn is the call itself, after any reasoning
            reasoning, closed, calls = calls.rpartition("</think>")
            content = reasoning + closed
    if not isinstance(role, str) or (content is None and not is_filled(calls)):
        raise UsageError('needs a "role" and a "content"')
    if media := [name for name in _MEDIA_FIELDS if is_filled(message.get(name))]:
        raise UsageError(f'has "{media[0]}", and only text can be learnt')
    role = _ROLES.get(column_key(role), column_key(role))
    if isinstance(content, dict | list) and role == "tool" and not _are_parts(content):
        _check_json(content, "has a content that")
        content = json.dumps(content, ensure_ascii=False)
    thoughts = [as_text(message[name], name) for name in REASONING_FIELDS if is_filled(message.get(name))]
    if isinstance(content, list):
        content = _joined_parts(content, thoughts)
    message |= {"role": role, "content": as_text(content, "content")}
    if len(set(thoughts)) > 1:
        raise UsageError("has two different texts as its reasoning")
    if thoughts:
        message = with_reasoning(message, thoughts[0])
    if is_filled(calls) and (calls := _calls(calls)):
        message["tool_calls"] = calls
    weights = [message.pop(name) for name in _WEIGHT_FIELDS if name in message]
    is_context = role == "assistant" and not all(map(_is_learnt, weights))
    return message | {"weight": False} if is_context else message


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS[1:], "image", "image_url")
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in kinds for p in content)


def _joined_parts(parts: list[Any], thoughts: list[str]) -> str:
    """The text of the parts. Those that are reasoning go to `thoughts`."""
    texts: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        is_reasoning = fields.get("type") in REASONING_FIELDS
        text = fields.get(fields["type"], fields.get("text")) if is_reasoning else fields.get("text")
        if not isinstance(text, str) or not (is_reasoning or fields.get("type") in _TEXT_PARTS):
            raise UsageError("has a part that is not text")
        (reasoning if is_reasoning else texts).append(text)
    thoughts += ["".join(reasoning)] * bool(reasoning)
    return "".join(texts)


def _calls(value: Any) -> list[dict[str, Any]]:
    try:
        value = parsed(value, "the call")
        calls = [parsed(call, "the call") for call in value] if isinstance(value, list) else [value]
    except UsageError as error:
        raise UsageError(f"cannot be read: {error}") from None
    if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls):
        raise UsageError(f'has a call without a "name": {value!r:.60}')
    _check_json(calls, "has a call that")
    return [call if "arguments" in function_of(call) else _with_arguments(call) for call in calls]


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Llama's data says "parameters", and a call may have none."""
    return with_function(call, arguments=function_of(call).get("parameters", {}))


def _is_learnt(weight: Any) -> bool:
    if is_false(weight) or weight in (0, "0"):
        return False
    if weight not in (1, "1", "true"):
        raise UsageError(f"has the weight {weight!r:.20}, and only 0 (context) and 1 (learnt) are known")
    return True


def _check_json(value: Any, subject: str) -> None:
    """A table may have turned a string into a date, which a template would write otherwise or not at all."""
    try:
        json.dumps(value)
    except TypeError as error:
        raise UsageError(f"{subject} cannot be written as JSON ({error}): store it as JSON text") from None
