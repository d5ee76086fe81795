"""Tokenizes a long text in overlapping windows, since a tokenizer needs some 150 bytes for each character."""

import bisect
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import tokenizers

WINDOW = 1 << 16
_MARGIN = 1 << 10  # tokens this near a window's edge may differ from those of the whole text
_AGREEING_TOKENS = 16
_SHIFTS = 64


class _Window(NamedTuple):
    tokens: list[int]
    starts: list[int]  # of each token, in the whole text
    end: int

    def at(self, start: int) -> tuple[int, list[int], list[int]]:
        """The index of the first token from `start` on, and what identifies it and the next few."""
        index = bisect.bisect_left(self.starts, start)
        few = slice(index, index + _AGREEING_TOKENS)
        return index, self.tokens[few], self.starts[few]


def tokens_of_long_text(tokenizer: "tokenizers.Tokenizer", text: str) -> NDArray[np.int32]:
    """The tokens of the whole text: windows are joined only where both have the same."""

    def window(start: int, end: int) -> _Window:
        encoding = tokenizer.encode(text[start:end], add_special_tokens=False)
        return _Window(encoding.ids, [start + offset for offset, _ in encoding.offsets], end)

    parts = []
    start, current, taken = 0, window(0, WINDOW), 0
    while current.end < len(text):
        cut, *agreed = current.at(current.end - 2 * _MARGIN)
        # In a run such as "0000..." the tokens depend on where it starts, so try several places.
        first = current.end - 3 * _MARGIN
        for next_start in range(first, first + _SHIFTS) if cut > taken and agreed[0] else ():
            following = window(next_start, current.end if next_start > first else first + WINDOW)
            index, *found = following.at(current.end - 2 * _MARGIN)
            if found == agreed:
                parts.append(np.array(current.tokens[taken:cut], np.int32))
                current = following if next_start == first else window(next_start, first + WINDOW)
                start, taken = next_start, index
                break
        else:
            current = window(start, 2 * current.end - start)
    return np.concatenate([*parts, np.array(current.tokens[taken:], np.int32)])
