"""A pretrained model's files, with any adapter on top, as the source of every slot's values."""

from dataclasses import replace
from pathlib import Path

from ds_attn.config.settings import check_sizes
from ds_attn.models import files
from ds_attn.models.interface import Architecture, Changes
from ds_attn.models.lora import Adapter
from ds_attn.models.slots import Slot


class Pretrained:
    """`changes.vocab_size` grows to the adapter's. Raises if the files are not this model's."""

    def __init__(
        self, architecture: Architecture, changes: Changes, folder: Path, allow_pickle: bool
    ) -> None:
        self.old_size, adapter = architecture.vocab_size, changes.adapter
        check_sizes(vocab_size=changes.vocab_size)
        if changes.vocab_size < self.old_size:
            raise ValueError(f"vocab_size ({changes.vocab_size}) is below the model's {self.old_size}")
        self.stored = files.StoredTensors(folder, allow_pickle=allow_pickle)
        self.adapter_size = _vocabulary_size(adapter, architecture) if adapter else None
        size = max(changes.vocab_size, self.adapter_size or 0)
        self.changes = replace(changes, vocab_size=size, headers=self.stored.headers)
        self.architecture = architecture.changed(self.changes)
        slots, storage = self.architecture.all_slots(), self.architecture.storage
        self.names = {name for slot in slots for name in slot.names}
        needed = {name for slot in slots if not slot.is_adapter for name in slot.names}
        self.readers = storage.readers(self.stored, needed)
        if adapter is not None:
            self.readers = adapter.over(self.readers, self.names, storage.ties)
        newer = files.read_generation_config(adapter.stored.folder) if adapter else None
        self.generation_config = newer or files.read_generation_config(folder)

    def fill(self, slot: Slot) -> bool:
        """False if the files lack it."""
        if found := slot.names[0] in self.readers:
            slot.read_into(slot.tensor, self.readers, (self.old_size, self.adapter_size))
        return found


def _vocabulary_size(adapter: Adapter, architecture: Architecture) -> int | None:
    """That of its embedding or head, if it holds either whole."""
    sizes = (adapter.rows_of(slot.names[0]) for slot in architecture.all_slots() if slot.is_vocabulary)
    return next(filter(None, sizes), None)
