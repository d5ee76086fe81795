"""The structs of csrc/attention/arguments.cuh and csrc/tile/ragged.cuh, which explain their fields."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint8, c_uint32, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Tile(ctypes.Structure):
    _fields_ = _fields(c_int32, "document batch row_start begin end column_start columns diagonal")


class ListedStep(ctypes.Structure):
    _fields_ = _fields(c_int32, "column member blocks")


class Schedule(ctypes.Structure):
    _fields_ = _fields(c_void_p, "tiles ranges listed_steps") + _fields(
        c_int32, "tile_count units last_item section_units stack_log2 members before after"
    )


class Call(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "claimed lse dlse lse_log2 delta dq_sum sinks slopes seed")
        + _fields(c_int32, "heads group q_len slopes_stride")
        + _fields(c_uint32, "drop_below")
        + _fields(c_float, "keep_scale scale tanh_scale unit_log2")
    )


class Strided(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "batch_stride token_stride head_stride")


class Ragged(ctypes.Structure):
    _fields_ = (("map", c_uint8 * 128), ("batch_stride", c_int32), ("_alignment", c_uint8 * 60))


def layout_assertions() -> str:
    """C++ that compiles only if both languages lay these structs out alike."""
    lines = []
    for struct in (Tile, ListedStep, Schedule, Call, Strided, Ragged):
        name = struct.__name__
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for field, *_ in struct._fields_:
            if not field.startswith("_"):
                offset = getattr(struct, field).offset
                lines.append(f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {offset});")
    return "\n".join(lines)
