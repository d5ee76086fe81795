"""The log-probabilities that the model gave each label before training: what DPO compares it with.

The model that is about to be trained computes them, so no second one is held.
"""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ds_attn.data.batches import Batch, BatchShape, in_steps
from ds_attn.errors import UsageError
from ds_attn.losses.token_loss import TokenLoss
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.train.display import Display
from ds_attn.train.job import Job

_SECONDS_BETWEEN_SAVES = 60
_WHAT = "the reference's log-probabilities"


class ReferenceFile:
    """A float for each cell of the packed rows, then a byte for each row that says whether it is known."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path, self._shape = path, shape
        self._row_bytes = 4 * shape[1]
        self._flags_start = shape[0] * self._row_bytes
        self._unsaved: list[int] = []

    def unknown(self, rows: NDArray[np.int64], copies: list[Path]) -> NDArray[np.int64]:
        """Those of `rows` that must be computed. A missing file starts as one of `copies`, or empty."""
        size = self._flags_start + self._shape[0]
        with self._naming_the_path():
            if not _has_size(self.path, size):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.write_bytes(b"")
                if whole := [copy for copy in copies if _has_size(copy, size)]:
                    shutil.copyfile(whole[0], self.path)
                os.truncate(self.path, size)
        return rows[~np.fromfile(self.path, np.bool_, offset=self._flags_start)[rows]]

    def write(self, rows: NDArray[np.int64], values: NDArray[np.float32]) -> None:
        with self._naming_the_path(), self.path.open("r+b") as file:
            for row, row_values in zip(rows.tolist(), values, strict=False):
                file.seek(row * self._row_bytes)
                file.write(row_values.tobytes())
        self._unsaved += rows.tolist()

    def save(self) -> None:
        """A row counts as known only once its values are on the disk."""
        with self._naming_the_path(), self.path.open("r+b") as file:
            os.fsync(file.fileno())
            for row in self._unsaved:
                os.pwrite(file.fileno(), b"\1", self._flags_start + row)
        self._unsaved = []

    def values(self) -> np.ndarray:
        return np.memmap(self.path, np.float32, "r", shape=self._shape)

    @contextlib.contextmanager
    def _naming_the_path(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"{self.path} could not be written: {error.strerror}") from error


@dataclass
class Reference:
    """Every rank uses it alike, while the engine has the reference's weights."""

    folders: list[Path]  # values are kept in the first, and may be found in the others
    engine: PipelineEngine
    shape: BatchShape
    job: Job
    display: Display

    def of(self, rows: np.ndarray, digest: str, needed: NDArray[np.int64]) -> np.ndarray:
        """A value for each cell of `rows`, which is right in the `needed` ones."""
        job, (path, *copies) = self.job, (folder / digest for folder in self.folders)
        file = ReferenceFile(path, rows.shape)
        unknown = job.on_first_rank(lambda: file.unknown(needed, copies), _WHAT)
        saved, done = time.monotonic(), 0
        with self.display.progress(f"Computing {_WHAT}") as report:
            for indices in in_steps(unknown, self.shape):
                values = self._log_probs(Batch(rows, indices, self.shape))
                if job.is_first:
                    file.write(indices, values)
                    if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                        file.save()
                        saved = time.monotonic()
                done += len(indices)
                report(done / len(unknown), f"{done:,} of {len(unknown):,} rows")
        job.on_first_rank(file.save, _WHAT)
        if done:
            self.display.say(f"Computed {_WHAT} for {done:,} rows")
        return file.values()

    def _log_probs(self, batch: Batch) -> NDArray[np.float32]:
        """For all of the step's cells, on every rank."""
        recorded: list[Tensor] = []

        def record(log_probs: Tensor, labels: Any) -> Tensor:
            recorded.append(log_probs.float())
            return log_probs.sum()

        module = self.engine.module
        loss_fn, module.loss_fn = module.loss_fn, TokenLoss(record)
        try:
            self.engine.eval_batch(iter(batch), reduce_output=None)
        finally:
            module.loss_fn = loss_fn
        # Only a replica's last stage has any, and there the ranks that share a layer all have the same.
        own = [(places, part.cpu().numpy()) for places, part in zip(batch.own_places, recorded, strict=False)]
        values = np.zeros(batch.cells.shape, np.float32)
        for places, part in itertools.chain.from_iterable(self.job.gather(own, _WHAT)):
            values[places] = part
        if not np.isfinite(values).all():
            raise UsageError(f"Some of {_WHAT} are not finite. If the config asks for fp16, try bf16")
        return values


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size
