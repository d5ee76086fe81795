"""Remembers what was worked out from tensors, for as long as they live unchanged."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import ref

from torch import Tensor

Result = TypeVar("Result")

_entries: dict[Hashable, tuple[list[int], list[ref], Any]] = {}


def remembered(purpose: Hashable, sources: tuple[Tensor | None, ...], build: Callable[[], Result]) -> Result:
    """`build()`, called once for these tensors. The result must not refer to them.

    A tensor is known by its memory, because checkpointing hands each layer a detached alias. Changes are
    seen through its version counter, which inference tensors lack: nothing is remembered for those.
    """
    tensors = [source for source in sources if source is not None]
    if any(tensor.is_inference() for tensor in tensors):
        return build()
    storages = [tensor.untyped_storage() for tensor in tensors]
    key = (
        purpose,
        *(
            (id(s), t.data_ptr(), t.shape, t.stride(), t.dtype)
            for s, t in zip(storages, tensors, strict=True)
        ),
    )
    versions = [tensor._version for tensor in tensors]
    entry = _entries.get(key)
    if entry is None or entry[0] != versions:
        forget = _entries.pop  # bound now, since module globals are gone when the interpreter exits
        watchers: list[ref] = [ref(storage, lambda _: forget(key, None)) for storage in storages]
        entry = _entries[key] = (versions, watchers, build())
    return entry[2]
