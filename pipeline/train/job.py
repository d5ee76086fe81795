"""This process among the others: what they agree on, and when they stop."""

import contextlib
import datetime
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ds_attn.pipeline.errors import UsageError
from ds_attn.runtime.distributed import init_distributed

T = TypeVar("T")

# The others wait while the first rank reads all the data. A rank that dies ends the wait at once.
_PATIENCE = datetime.timedelta(days=2)


class Job:
    """Talks over a gloo group of its own, so that it never waits for the GPU."""

    def __init__(self) -> None:
        self._launcher = _deepspeed_command()
        self._signal = 0
        init_distributed()
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.is_first = self.rank == 0

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def barrier(self) -> None:
        self._largest(0)

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Every rank gets the result of one call, or its `UsageError`."""
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [function()]
            except UsageError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self._group)
        if isinstance(outcome[0], UsageError):
            raise outcome[0]
        return outcome[0]

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Within the block, SIGTERM and SIGINT are only noted, for `stop_signal`."""

        def note(number: int, frame: FrameType | None) -> None:
            self._signal = self._signal or number

        previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            # Launchers signal again when the first rank leaves, which must not cut the others short.
            for number, handler in () if self._signal else previous.items():
                signal.signal(number, handler)

    def stop_signal(self) -> int:
        """The signal that any rank has had, or 0."""
        if self._launcher and not _is_alive(self._launcher):
            self._signal = self._signal or signal.SIGTERM
        self._signal = (agreed := self._largest(self._signal)) or self._signal
        return agreed

    def _largest(self, value: int) -> int:
        values = torch.tensor([int(value)])
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return int(values)


def _deepspeed_command() -> psutil.Process | None:
    """The `deepspeed` process that started this rank. On SIGTERM it dies, and passes nothing on."""
    with contextlib.suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = launcher.parent()
        if command and "deepspeed.launcher.launch" in launcher.cmdline():
            names = {Path(word).name for word in command.cmdline()[:4]}
            return command if names & {"deepspeed", "ds", "deepspeed.launcher.runner"} else None
    return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
