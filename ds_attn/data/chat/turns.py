"""A chat becomes turns: each answer to learn, with the context in which the model will write it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ds_attn.data.chat.answers import answer_of, context_of, ended, ending_of, with_reasoning_apart
from ds_attn.data.chat.completeness import check_answer, check_context, check_marks
from ds_attn.data.chat.messages import Chat
from ds_attn.data.chat.template import ChatTemplate, Writer, writers
from ds_attn.errors import UsageError


@dataclass
class Turns:
    texts: list[tuple[str, str]] = field(default_factory=list)  # (context, answer)
    whole: str = ""  # the finished chat, as the template writes it
    plain_marker: str | None = None  # what ends a turn, if the tokenizer has no token for it


def turns_of(template: ChatTemplate, chat: Chat, fills_a_row: Callable[[str], bool]) -> Turns:
    """Leaves out the answers after a context that fills a row. Each costs a pass over all before it."""
    refusals = []
    for write in writers(template, chat):
        turns, ends = Turns(), list[int]()
        try:
            suited = replace(chat, messages=with_reasoning_apart(write, chat.messages))
            _fill(turns, ends, suited, write, fills_a_row)
            return turns
        except UsageError as error:
            refusals.append((len(ends) + len(turns.texts), error))
    raise max(refusals, key=lambda refusal: refusal[0])[1]  # of the form that got furthest


def _fill(
    turns: Turns, ends: list[int], chat: Chat, write: Writer, fills_a_row: Callable[[str], bool]
) -> None:
    """`ends` gets the number of messages in each context that is whole."""
    messages = chat.messages
    last_question = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    for index in chat.answers:
        before, answer = messages[:index], messages[index]
        context = context_of(write, before)
        check_context(chat, range(ends[-1] + 1 if ends else 0, index), context)
        ends.append(index)
        try:
            text = answer_of(write, before, answer, context)
            ending = ending_of(write, answer)
        except UsageError as error:
            raise UsageError(f"{chat.name_of(index)}: {error}") from None
        check_answer(chat, index, text, functools.partial(answer_of, write, before, context=context))
        turns.texts.append((context, ended(text, ending)))
        turns.plain_marker = turns.plain_marker or ending.plain_marker
        # At a question a context may shrink again, when the template drops the calls' reasoning.
        if before and (before[-1]["role"] == "user" or index > last_question) and fills_a_row(context):
            break
    turns.whole = write(messages)
    if ends[-1] == chat.answers[-1] < len(messages) - 1:
        check_context(chat, range(ends[-1] + 1, len(messages)), turns.whole)
        ends.append(len(messages))
    check_marks(chat, write, ends)
