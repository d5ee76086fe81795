"""Examples become paths: tokens as the model will see them, each marked as learnt or not."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.data.chat.messages import Chat
from ds_attn.data.chat.template import ChatTemplate
from ds_attn.data.chat.turns import turns_of
from ds_attn.data.examples import Text, Tokens
from ds_attn.data.tokens import TokenArray, Tokenizer
from ds_attn.errors import UsageError

# One of these goes before a text that continues another, where a tokenizer would put a space of its own.
_ANCHORS = ("\n", "0", "\x01", "a")


class TokenPath(NamedTuple):
    tokens: TokenArray
    learnt: NDArray[np.bool_]  # whether the model learns to predict each token from those before

    @classmethod
    def of(cls, tokens: TokenArray, first_learnt: int) -> "TokenPath":
        learnt = np.zeros(len(tokens), np.bool_)
        learnt[max(first_learnt, 1) :] = True
        return cls(tokens, learnt)


class ChatPaths(NamedTuple):
    answers: list[TokenPath]
    whole: TokenArray  # the finished chat
    plain_marker: str | None


def text_path(example: Text, tokenizer: Tokenizer) -> TokenPath:
    if example.prompt:
        tokens, first_learnt = _continued(tokenizer.encode, example.prompt, example.text)
    else:
        tokens, first_learnt = tokenizer.encode(example.text), 0
    start, end = tokenizer.start, tokenizer.end
    start = [] if tokens[: len(start)].tolist() == start else start
    end = [] if first_learnt < len(tokens) and tokens[-1:].tolist() == end[-1:] else end
    framed = np.concatenate([np.array(start, tokens.dtype), tokens, np.array(end, tokens.dtype)])
    return TokenPath.of(framed, first_learnt + len(start) if example.prompt else 0)


def chat_paths(chat: Chat, tokenizer: Tokenizer, template: ChatTemplate, seq_len: int) -> ChatPaths:
    encode_section = functools.cache(tokenizer.encode)  # each context repeats most of the one before

    def encode(text: str) -> TokenArray:
        return np.concatenate([encode_section(section) for section in tokenizer.sections(text)])

    turns = turns_of(template, chat, fills_a_row=lambda context: len(encode(context)) >= seq_len)
    answers = [TokenPath.of(*_continued(encode, context, answer)) for context, answer in turns.texts]
    return ChatPaths(answers, encode(turns.whole), turns.plain_marker)


def given_paths(example: Tokens) -> list[list[TokenPath]]:
    """For each document among the tokens, its paths from the root to each leaf."""
    positions = np.arange(len(example.tokens)) if example.positions is None else example.positions
    starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    documents: list[list[TokenPath]] = []
    for start, end in itertools.pairwise([*starts, len(positions)]):
        depth = positions[start]
        trunk = documents[-1][-1].tokens[:depth] if depth else example.tokens[:0]
        learnt = np.append(np.zeros(depth, np.bool_), example.learnt[start:end])
        learnt[0] = False
        documents += [] if depth else [[]]
        documents[-1].append(TokenPath(np.append(trunk, example.tokens[start:end]), learnt))
    return documents


def _continued(encode: Callable[[str], TokenArray], context: str, answer: str) -> tuple[TokenArray, int]:
    """The context's own tokens, as at inference, and then the answer's. Also gives where those begin."""
    own = encode(context)
    for before in (context, *_ANCHORS):
        head, joined = own if before is context else encode(before), encode(before + answer)
        if (len(head) or not before) and np.array_equal(joined[: len(head)], head):
            return np.concatenate([own, joined[len(head) :]]), len(own)
    raise UsageError("the tokenizer joins the start of the answer to whatever stands before it")
