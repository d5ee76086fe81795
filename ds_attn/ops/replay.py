"""Lets checkpointing keep attention's results, so that recomputation need not run the kernel again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

Forward = Callable[[], tuple[Tensor, Tensor]]
Handler = Callable[[Forward], tuple[Tensor, Tensor]]


class _Current(threading.local):  # recomputation runs on autograd's thread
    handler: Handler | None = None


_current = _Current()


def results_of(forward: Forward) -> tuple[Tensor, Tensor]:
    handler = _current.handler
    return forward() if handler is None else handler(forward)


@contextmanager
def intercept_forward(handler: Handler | None) -> Iterator[None]:
    """On this thread, each eager call takes its output and log-sum-exp from `handler(forward)`."""
    outer, _current.handler = _current.handler, handler
    try:
        yield
    finally:
        _current.handler = outer
