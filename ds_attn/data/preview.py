"""Documents as users see them: as JSON, and as text with the learnt tokens marked."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.text import Text

from ds_attn.data.documents import is_tree
from ds_attn.data.examples import IGNORED
from ds_attn.data.tokens import Tokenizer

_TOKENS_SHOWN = 120  # at each end of a long stretch


def documents_in(piece: bytes, kind: np.dtype) -> Iterator[dict[str, Any]]:
    """Here a label is the token itself where it is learnt, as in Transformers."""
    cells = np.frombuffer(piece, kind)
    for document in np.split(cells, np.flatnonzero(cells["position"] == 0)[1:]):
        fields = {
            "input_ids": document["token"].tolist(),
            "labels": [IGNORED, *document["label"][:-1].tolist()],
        }
        yield fields | ({"position_ids": document["position"].tolist()} if is_tree(document) else {})


def marked_text(document: dict[str, Any], tokenizer: Tokenizer) -> Text:
    tokens, labels = document["input_ids"], document["labels"]
    positions = document.get("position_ids", range(len(tokens)))
    forks = [index for index in range(1, len(tokens)) if positions[index] != positions[index - 1] + 1]
    text = Text()
    for first, end in itertools.pairwise([0, *forks, len(tokens)]):
        if first:
            text.append(f"\n└─ a branch, after the first {positions[first]:,} tokens:\n", "cyan")
        for is_learnt, group in itertools.groupby(range(first, end), lambda index: labels[index] != IGNORED):
            words = _decoded(tokens, list(group), tokenizer)
            text.append(*((f"⟦{words}⟧", "bold green") if is_learnt else (words, "dim")))
    return text


def _decoded(tokens: list[int], indices: list[int], tokenizer: Tokenizer) -> str:
    if len(indices) > 3 * _TOKENS_SHOWN:
        head = _decoded(tokens, indices[:_TOKENS_SHOWN], tokenizer)
        tail = _decoded(tokens, indices[-_TOKENS_SHOWN:], tokenizer)
        return f"{head} […{len(indices) - 2 * _TOKENS_SHOWN:,} tokens…] {tail}"
    # Alone, a stretch would lose its first space to some tokenizers.
    first, end = indices[0], indices[-1] + 1
    before, with_before = (tokenizer.decode(tokens[max(first - 1, 0) : stop]) for stop in (first, end))
    words = (
        with_before[len(before) :] if with_before.startswith(before) else tokenizer.decode(tokens[first:end])
    )
    # Data must not steer the terminal.
    return "".join(
        c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in words
    )
