"""Launches that are recorded once as CUDA graphs, with calls of the host between them."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch


class Tape:
    """Tapes that share a `pool` of memory must be played in the order of their recording."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        self._stream, self._pool = stream, pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._calls: list[Callable[..., None]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """What is launched within does not run."""
        collects = gc.isenabled()
        gc.disable()  # freeing some other graph or event would spoil the capture
        try:
            with torch.no_grad(), torch.cuda.stream(self._stream):
                self._begin()
                try:
                    yield
                finally:
                    self._graphs[-1].capture_end()
        finally:
            if collects:
                gc.enable()

    def interrupt(self, call: Callable[..., None]) -> None:
        """Each playing calls it at this point."""
        self._graphs[-1].capture_end()
        self._calls.append(call)
        self._begin()

    def play(self, *arguments: Any) -> None:
        for graph, call in zip(self._graphs, self._calls, strict=False):
            graph.replay()
            call(*arguments)
        self._graphs[-1].replay()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool, "thread_local")  # NCCL's and loaders' threads go on
