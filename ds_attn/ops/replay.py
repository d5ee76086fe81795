"""Lets checkpointing keep attention's results, so that recomputation need not run the kernel again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from ds_attn.backends.interface import Inputs
from ds_attn.ops.call import Call

Forward = Callable[[], tuple[Tensor, Tensor]]
Handler = Callable[[Forward], tuple[Tensor, Tensor]]


class _Current(threading.local):  # recomputation runs on autograd's thread
    handler: Handler | None = None


_current = _Current()


def forward(call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
    handler = _current.handler
    return call.forward(inputs) if handler is None else handler(partial(call.forward, inputs))


@contextmanager
def intercept_forward(handler: Handler | None) -> Iterator[None]:
    """On this thread, each eager call takes its output and log-sum-exp from `handler(forward)`."""
    outer, _current.handler = _current.handler, handler
    try:
        yield
    finally:
        _current.handler = outer
