"""JSON: an object a line, an array of objects, or an object that wraps such an array."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from ds_attn.config.paths import MOST_LEVELS, is_too_deep
from ds_attn.data.formats.record import (
    MOST_CHARACTERS,
    Reading,
    Record,
    column_key,
    parse_json,
    too_deep,
    too_long,
)
from ds_attn.data.formats.text_file import TextFile
from ds_attn.errors import UsageError

MOST_VALUES = 1 << 21  # in a row of an array, where each costs microseconds
_PIECE = 1 << 16
_ROW_START = re.compile(r"[^\s,\[\]\ufeff]")


_Value = tuple[int, Any, int]  # its line, itself, and its size in characters


class _NotStandard(Exception):
    """The text at this line is not what a streaming reader takes."""


def read_json(file: TextFile, reading: Reading) -> Iterator[Record]:
    name, previous_line = str(file.path), 0
    for number, (line, value, size) in enumerate(_values(file, reading.main_columns), 1):
        place = f"{name}, line {line}, row {number}" if line == previous_line else f"{name}, line {line}"
        previous_line = line
        if not isinstance(value, dict):
            raise UsageError(f'{place}: a row must be an object such as {{"text": "..."}}, not {value!r:.40}')
        if rows := _wrapped_rows(value, reading.main_columns):
            yield from (Record(f"{place}, row {n}", row, size // len(rows)) for n, row in enumerate(rows, 1))
        elif value:
            yield Record(place, value, size)


def _is_row(value: Any, columns: Collection[str]) -> bool:
    return isinstance(value, dict) and any(column_key(name) in columns for name in value)


def _wrapped_rows(value: dict[str, Any], columns: Collection[str]) -> list[dict[str, Any]]:
    """The list in a file of the form `{"data": [row, ...]}`."""
    if not value.keys().isdisjoint(columns) or _is_row(value, columns):  # the first is the quick, usual case
        return []
    lists = [item for item in value.values() if isinstance(item, list) and item]
    lists = [items for items in lists if all(_is_row(item, columns) for item in items)]
    return lists[0] if len(lists) == 1 else []


def _values(file: TextFile, columns: Collection[str]) -> Iterator[_Value]:
    """The top-level values, or the items of a top-level array."""
    count = 0
    try:
        for value in _values_by_line(file) if _has_a_row_a_line(file) else _values_by_ijson(file, columns):
            count += 1
            yield value
    except _NotStandard as fault:
        # Python's parser cannot stream, but it takes the NaN that Python writes, and explains a real fault.
        with file.open() as stream:
            text = stream.read(MOST_CHARACTERS + 1)
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"{file.path}, line {fault}: this row is not valid JSON") from None
        yield from itertools.islice(_values_in_text(file, text), count, None)


def _has_a_row_a_line(file: TextFile) -> bool:
    with file.open() as stream:
        lines = stream.read(_PIECE).lstrip().splitlines()
        if not lines or not lines[0].startswith("{"):
            return False
        if len(lines) > 1:
            return lines[0].rstrip().endswith("}")
        return len(stream.readline(MOST_CHARACTERS)) < MOST_CHARACTERS  # a longer one may wrap many rows


def _values_by_line(file: TextFile) -> Iterator[_Value]:
    name = str(file.path)
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                value = parse_json(line, f"{name}, line {number}")
            except json.JSONDecodeError:
                raise _NotStandard(number) from None
            for row in value if type(value) is list else [value]:
                yield number, row, len(line)


def _values_by_ijson(file: TextFile, columns: Collection[str]) -> Iterator[_Value]:
    import ijson

    builder, first_line, start, row_start, values = ijson.ObjectBuilder(), 0, 0, 0, 0
    in_array = False
    for line, offset, events in _events(file):
        for event, content in events:
            if not builder.containers:
                if event == ("end_array" if in_array else "start_array"):
                    in_array = not in_array
                    continue
                first_line = line
            closed = builder.containers[-1] if event == "end_map" else None
            builder.event(event, content)
            depth, values = len(builder.containers), values + 1
            if depth > MOST_LEVELS:
                raise too_deep(f"{file.path}, line {first_line}")
            if depth == 0:
                yield first_line, builder.value, offset - start
                start, row_start, values = offset, offset, 0
            elif depth == 2 and _is_row(closed, columns) and not _is_row(builder.value, columns):
                row_start, values = offset, 0  # the limits are those of each wrapped row
        if offset - row_start > MOST_CHARACTERS:
            raise too_long(f"{file.path}, line {first_line or line}")
        if values > MOST_VALUES:
            raise UsageError(
                f"{file.path}, line {first_line}: this row passes the limit of {MOST_VALUES:,} values"
            )


def _events(file: TextFile) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """For each piece of the file: its line, the characters read so far, and the parser's events."""
    import ijson

    events = ijson.sendable_list()
    # The C backend would silently turn half of a surrogate pair into "?", and refuses very large integers.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True, use_float=True)
    line, offset, size = 1, 0, _PIECE
    try:
        with file.open() as stream:
            while piece := stream.readline(size):
                offset += len(piece)
                # The parser frees its buffer only when a piece ends outside a string.
                for part in filter(None, piece.rpartition("}")):
                    parser.send(part.encode())
                # It copies an unfinished string with each piece, so a long one gets growing pieces.
                size = _PIECE if events or len(piece) < size else 2 * size
                yield line, offset, events
                line += piece.endswith("\n")
                events.clear()
        if offset:
            parser.close()
    except ijson.JSONError:
        raise _NotStandard(line) from None
    finally:
        with contextlib.suppress(ijson.JSONError):
            parser.close()
    yield line, offset, events


def _values_in_text(file: TextFile, text: str) -> Iterator[_Value]:
    """Commas and the brackets of arrays count as space, so stray ones do no harm."""
    decode, end, line, counted = json.JSONDecoder().raw_decode, 0, 1, 0
    while found := _ROW_START.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        place = f"{file.path}, line {line}"
        try:
            value, end = decode(text, found.start())
        except RecursionError:
            raise too_deep(place) from None
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at") + f" on line {error.lineno}" * (error.lineno != line)
            raise UsageError(f"{place}: this row is not valid JSON ({reason})") from None
        if is_too_deep(value):
            raise too_deep(place)
        yield line, value, end - found.start()
    if text.lstrip().startswith("[") and "]" not in text[end:]:
        raise UsageError(f"{file.path}, line 1: this array is never closed; is the file whole?")
