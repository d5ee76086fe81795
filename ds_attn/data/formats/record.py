"""What every format gives, and the limits that all share. To users a record is a row of their file."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_attn.config.paths import MOST_LEVELS, is_too_deep
from ds_attn.errors import UsageError

MOST_CHARACTERS = 1 << 27


class Record(NamedTuple):
    place: str  # for messages: the file, and the line or row
    cells: dict[str, Any]
    size: int  # roughly, in characters


@dataclass(frozen=True)
class Reading:
    """How to read files. Columns are given by their `column_key`."""

    main_columns: frozenset[str]  # every record has one, so they tell a header from a title
    columns: frozenset[str]  # all that can be of use
    encoding: str = "utf-8"
    split_text: str = "line"
    csv_quotes: bool | None = None  # None: as usual in CSV, but refused where that is doubtful


def column_key(name: str) -> str:
    """Names that differ only in letter case or in surrounding space mean one column."""
    return name.strip().casefold()


def too_long(place: str) -> UsageError:
    return UsageError(f"{place}: this row is longer than the limit of {MOST_CHARACTERS:,} characters")


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place} nests lists and objects deeper than the limit of {MOST_LEVELS} levels")


def parse_json(text: str, place: str) -> Any:
    """`json.loads`, within the limit on nesting."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(place) from None
    if len(text) > 2 * MOST_LEVELS and text.count("[") + text.count("{") > MOST_LEVELS and is_too_deep(value):
        raise too_deep(place)
    return value
