"""Each rank writes its own pieces, on a thread. torch's planner shares out those that several hold."""

import concurrent.futures
import hashlib
import json
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ds_attn.checkpoints.folder import Checkpoint, FileRecord, new_staging_folder, remove_staging_folders
from ds_attn.checkpoints.pieces import Piece
from ds_attn.checkpoints.reading import INDEX, file_of, name_in_file
from ds_attn.checkpoints.values import dtype_name
from ds_attn.cluster import waiting
from ds_attn.cluster.joining import join_job

_BLOCK_BYTES = 1 << 24
_DTYPE_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
# One save at a time, since they share a process group. Python waits for this thread before it exits.
_thread = concurrent.futures.ThreadPoolExecutor(1, "ds_attn checkpoint")


class Saving(NamedTuple):
    """A checkpoint on its way to the disk. It fails on all ranks or on none."""

    checkpoint: Checkpoint
    outcome: concurrent.futures.Future[None]

    def wait(self) -> None:
        """Returns once the checkpoint is whole, or raises the OSError that kept it from being."""
        with waiting.patiently(f"the writing of {self.checkpoint.folder.name}"):
            self.outcome.result()


def write_checkpoint(
    checkpoint: Checkpoint,
    pieces: Iterable[Piece],
    *,
    add_files: Callable[[Path], None],
    then: Callable[[], None],
    in_background: bool,
) -> Saving:
    """All ranks call it. When it returns, the pieces have been copied or written, and may change.

    Rank 0 calls `add_files(folder)` at once, and `then()` from the thread when the checkpoint is whole.
    """

    def start() -> Path:
        remove_staging_folders(checkpoint.folder.parent, of=checkpoint.folder.name)
        (folder := new_staging_folder(checkpoint.folder)).mkdir(parents=True)
        try:
            add_files(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    planner, group = _Planner(pieces), waiting.patient_group("checkpoints")
    writer = _Writer(
        waiting.on_first_rank(start, "the start of a checkpoint"), checkpoint, then, in_background
    )
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # the thread reads on another stream than the optimizer's may be

    def save() -> None:
        try:
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
        except dcp.CheckpointException as error:
            shutil.rmtree(writer.staging, ignore_errors=True)
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"rank {rank}: {cause}") from cause
        finally:
            planner.pieces.clear()
            writer.has_let_go.set()

    saving = Saving(checkpoint, _thread.submit(save))
    with waiting.patiently(f"the {'copying' if in_background else 'writing'} of {checkpoint.folder.name}"):
        writer.has_let_go.wait()
    return saving


class _Planner(dcp.DefaultSavePlanner):
    """Takes pieces in place of a state dict, since ZeRO's cuts fit none of torch's sharded tensors."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.pieces = {dcp.metadata.MetadataIndex(piece.key, piece.offsets): piece for piece in pieces}

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: dcp.metadata.MetadataIndex, piece: Piece) -> dcp.WriteItem:
            box = dcp.ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)
            properties = dcp.metadata.TensorProperties(piece.values.dtype)
            data = TensorWriteData(box, properties, torch.Size(piece.whole_shape))
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(*pair) for pair in self.pieces.items()])


class _Writer(dcp.StorageWriter):
    """torch's own writers pickle their index, or keep a single box of a tensor in each file."""

    def __init__(
        self, staging: Path, checkpoint: Checkpoint, then: Callable[[], None], in_background: bool
    ) -> None:
        self.staging, self._checkpoint, self._then = staging, checkpoint, then
        self._in_background = in_background
        hosts = [seat.host for seat in join_job().seats]
        self._ranks_here = hosts.count(socket.gethostname())
        self.has_let_go = threading.Event()  # of the engine's tensors

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        share = sum(item.tensor_storage_size() or 0 for item in plan.items)
        # Each of this host's ranks makes a copy of about this size. Without the room, the caller waits.
        copies = self._in_background and share * self._ranks_here < psutil.virtual_memory().available / 2
        files: dict[str, dict[str, Tensor]] = {}
        homes = {}
        for item in plan.items:
            key, shape, offsets, values = planner.pieces[item.index]
            homes[item.index] = file = file_of(key, dist.get_rank())
            if copies:
                values = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
            files.setdefault(file, {})[name_in_file(key, offsets, values.shape == shape)] = values
        if copies:
            self.has_let_go.set()
        self.staging.mkdir(parents=True, exist_ok=True)  # if hosts do not share it, `publish` says so
        records = {file: _write_safetensors(self.staging / file, tensors) for file, tensors in files.items()}
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result([WriteResult(index, 0, (file, records[file])) for index, file in homes.items()])
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        homes = {result.index: result.storage_data for own in results for result in own}
        index = {}
        for key, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, dcp.TensorStorageMetadata)
            boxes = [
                [homes[dcp.metadata.MetadataIndex(key, box.offsets)][0], box.offsets, box.sizes]
                for box in tensor.chunks
            ]
            index[key] = {"dtype": dtype_name(tensor.properties.dtype), "shape": tensor.size, "boxes": boxes}
        (self.staging / INDEX).write_text(json.dumps(index, sort_keys=True), encoding="utf-8")
        self._checkpoint.publish(self.staging, dict(homes.values()))
        self._then()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Nothing to set up."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _write_safetensors(path: Path, tensors: dict[str, Tensor]) -> FileRecord:
    """Empties `tensors` as it goes. The library's writer needs all on the host at once, and no checksum."""
    digest = hashlib.sha256()
    try:
        with path.open("wb") as file:
            for block in _blocks(tensors):
                digest.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            return FileRecord(file.tell(), digest.hexdigest())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _blocks(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # so that each is aligned
    header, end = {}, 0
    for name in names:
        start, end = end, end + tensors[name].nbytes
        if (code := _DTYPE_CODES.get(dtype_name(tensors[name].dtype))) is None:
            raise ValueError(f"safetensors cannot hold {name}, which is {tensors[name].dtype}")
        header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        elements = tensors.pop(name).contiguous().view(-1)
        # With one element, a tensor counts as contiguous whatever its stride.
        for block in elements.as_strided(elements.shape, (1,)).view(torch.uint8).split(_BLOCK_BYTES):
            yield block.cpu().numpy().data
