"""Save and load a built model's weights, whatever its stages, replicas, tensor ranks and ZeRO stage."""

import functools
import itertools
import secrets
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_attn._deepspeed.parameters import full_shape, read_parameter, write_parameter
from ds_attn._deepspeed.public import TiedLayerSpec
from ds_attn.cluster.waiting import gather_patiently, on_every_rank, on_first_rank
from ds_attn.models import files
from ds_attn.models.decoder import Decoder, decoder_of
from ds_attn.models.export import export_dtype, holds, model_tensors, write_configs_of
from ds_attn.models.files import NamedTensors, Readers
from ds_attn.models.lora import adapter_tensors, read_adapter
from ds_attn.models.shards import ShardWriter, cut_into_shards
from ds_attn.models.slots import Slot
from ds_attn.parallel.collectives import gather_objects, rank_in

_WRITING = "writing the model"
_UNSAVED = ("window", "softcap", "sparsity", "alibi", "sinks")


def save_pretrained(
    engine: nn.Module, folder: files.Folder, *, merge: bool = False, dtype: torch.dtype | None = None
) -> None:
    """Write a folder that Transformers loads or, with LoRA and without `merge`, an adapter that peft loads.

    Every rank calls it, with the engine or its module. One rank a stage writes; if any fails, all raise.
    `dtype` defaults to that of the pretrained model's files if that loses nothing, and else to the model's.
    """
    decoder, path = decoder_of(engine), Path(folder)
    as_adapter, is_first = decoder.lora is not None and not merge, dist.get_rank() == 0
    _warn_of_unsaved_settings(decoder)
    slots = [slot for slot in _slots_once(decoder) if not as_adapter or slot.is_stored(in_adapter=True)]
    readers, storage = _whole_readers(slots), decoder.architecture.storage

    def holds_all(narrow: torch.dtype) -> bool:
        own: Readers = {slot.names[0]: functools.partial(read_parameter, slot.tensor) for slot in slots}
        return all(gather_patiently(holds(narrow, own), _WRITING))

    dtype = dtype or export_dtype(_own_dtype(decoder), decoder.changes.headers, holds_all)
    if as_adapter:
        tensors = adapter_tensors(decoder.adapter_config(), readers, dtype)
    else:
        rest = storage.untrained(decoder.pretrained, dtype) if is_first else ()
        tensors = itertools.chain(model_tensors(storage, readers, decoder.lora, dtype), rest)
    weights = files.ADAPTER_WEIGHTS if as_adapter else files.MODEL_WEIGHTS
    writer = ShardWriter(path, weights, f"{dist.get_rank()}-{secrets.token_hex(4)}")

    def publish() -> None:
        writer.publish([shard for of_rank in written for shard in of_rank])
        write_configs_of(decoder, path, dtype, as_adapter)

    try:
        _write_shards(writer, tensors, rank_in(decoder.mesh.data) == rank_in(decoder.mesh.tensor) == 0)
        written = gather_patiently(list(writer.written), _WRITING)
        on_first_rank(publish, _WRITING)
    finally:
        writer.discard()
        gather_patiently(None, _WRITING)


def _write_shards(writer: ShardWriter, tensors: NamedTensors, writes: bool) -> None:
    """In rounds of one shard a stage, so that no rank waits in a timed collective while another writes."""
    is_first = dist.get_rank() == 0
    sees_folder = _sees_first_rank_s_folder(writer)
    must_send = gather_patiently(writes and not sees_folder, _WRITING)
    senders = [rank for rank, sends in enumerate(must_send) if sends]
    # The others only take part in gathering the tensors.
    shards = cut_into_shards(tensors if writes else ((name, tensor.to("meta")) for name, tensor in tensors))

    def write_next() -> dict[str, Tensor]:
        shard = next(shards, {})
        if shard and writes and sees_folder:
            writer.write(shard)
        return shard

    while True:
        shard = on_every_rank(write_next, _WRITING)
        for sender in senders:
            message = [shard]
            if dist.get_rank() == sender:
                dist.send_object_list(message, dst=0)
            elif is_first:
                dist.recv_object_list(message, src=sender)
            on_every_rank(lambda got=message[0]: is_first and got and writer.write(got), _WRITING)  # type: ignore[misc]
        if not any(gather_patiently(bool(shard), _WRITING)):
            return
        del shard


def _sees_first_rank_s_folder(writer: ShardWriter) -> bool:
    """On a host that does not share it, the same path is another folder."""

    def leave_sign() -> str:
        writer.make_folder()
        (sign := writer.folder / f".{secrets.token_hex(8)}.partial").touch()
        return sign.name

    sign = writer.folder / on_first_rank(leave_sign, _WRITING)
    seen = on_every_rank(sign.exists, _WRITING)
    if dist.get_rank() == 0:
        sign.unlink()
    return seen


def load_weights(engine: nn.Module, folder: files.Folder) -> None:
    """Load a model or an adapter that was saved on any topology into an engine, or its module.

    Every rank calls it, and reads its own stage's tensors.
    """
    decoder, path = decoder_of(engine), Path(folder)
    is_adapter, storage = (path / files.ADAPTER_CONFIG).is_file(), decoder.architecture.storage
    slots = [slot for slot in decoder.slots() if slot.is_stored(in_adapter=is_adapter)]
    needed = set().union(*gather_objects({name for slot in slots for name in slot.names}, dist.group.WORLD))
    if is_adapter:
        adapter, lora = read_adapter(path), decoder.lora
        if lora is None or (adapter.lora.rank, adapter.lora.alpha) != (lora.rank, lora.alpha):
            raise ValueError(
                f"{path} holds an adapter of rank {adapter.lora.rank} and alpha {adapter.lora.alpha}, "
                f"but the model was built with lora={lora}"
            )
        # An adapter may hold only some rows of these.
        vocabulary = _whole_readers(slot for slot in slots if slot.is_vocabulary)
        readers = adapter.over(vocabulary, needed, storage.ties)
    else:
        readers = storage.readers(files.StoredTensors(path), needed)
    for slot in (slot for slot in slots if slot.names[0] in readers):
        shape = list(full_shape(slot.tensor))
        if slot.split:
            split, group = slot.split
            shape[split.dim] = sum(split.parts)
        dtype = torch.float32 if slot.tensor.is_floating_point() else slot.tensor.dtype
        whole = torch.empty(shape, dtype=dtype)
        slot.read_into(whole, readers)
        write_parameter(slot.tensor, split.share(whole, group) if slot.split else whole)


def _slots_once(decoder: Decoder) -> Iterator[Slot]:
    """This rank's, but for a tied head, which the rank of the embedding writes."""
    specs = decoder.architecture.specs()
    for index, layer in decoder.layers.items():
        if not index or not isinstance(specs[index], TiedLayerSpec):
            yield from decoder.architecture.slots(index, layer)


def _whole_readers(slots: Iterable[Slot]) -> Readers:
    """Each gives a tensor joined over replicas and tensor ranks, on the host. All of those must call it."""

    @functools.lru_cache(maxsize=1)
    def pieces(slot: Slot) -> dict[str, Tensor]:
        share = read_parameter(slot.tensor)
        if slot.split is None:
            return slot.pieces(share.cpu())
        split, group = slot.split
        share = share.to(slot.tensor.device).contiguous()
        shares = [torch.empty_like(share) for _ in range(group.size())]
        dist.all_gather(shares, share, group=group)
        return slot.pieces(split.join(shares).cpu())

    def piece(slot: Slot, name: str) -> Tensor:
        return pieces(slot)[name]

    return {name: functools.partial(piece, slot, name) for slot in slots for name in slot.names}


def _own_dtype(decoder: Decoder) -> torch.dtype:
    """The first rank's, since `initialize` may have changed it and a stage may have no parameters."""
    own = (slot.tensor.dtype for slot in decoder.slots() if isinstance(slot.tensor, nn.Parameter))
    return gather_patiently(next(own, decoder.changes.dtype), _WRITING)[0]


def _warn_of_unsaved_settings(decoder: Decoder) -> None:
    unsaved = set().union(*map(decoder.architecture.settings_from_section, decoder.layers.values()))
    if keys := sorted(unsaved.intersection(_UNSAVED)):
        warnings.warn(
            f'config.json cannot hold the "ds_attn" settings {keys}: '
            "Transformers will run the exported model without them.",
            stacklevel=3,
        )
