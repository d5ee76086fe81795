"""The reading of a packing as a custom operator, for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from ds_attn.ops.handles import make_handle
from ds_attn.ops.memo import remembered
from ds_attn.ops.readers import read


@torch.library.custom_op("ds_attn::read_packing", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _read_packing(kind: str, first: Tensor, second: Tensor | None, remember: bool) -> Tensor:
    if not remember:
        return make_handle(read(kind, first, second))
    return make_handle(remembered(("contents", kind), (first, second), lambda: read(kind, first, second)))


@_read_packing.register_fake
def _(*arguments: Any) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def read_packing(kind: str, first: Any, second: Any, shared: bool) -> Tensor:
    """The handle of a packing that is read when the graph runs."""
    first = first if isinstance(first, Tensor) else torch.tensor(first)
    second = second if second is None or isinstance(second, Tensor) else torch.tensor(second)
    # Inductor reuses its own buffers without a change of version, so only a graph's inputs can be remembered.
    remember = shared and _is_graph_input(first) and (second is None or _is_graph_input(second))
    return _read_packing(kind, first, second, remember)


_findings: list[bool] = []


def _is_graph_input(tensor: Tensor) -> bool:
    """Answered while Dynamo traces. Its callback can return nothing, so it leaves a note in `_findings`."""
    from torch._dynamo.comptime import comptime  # slow to import, but loaded already while tracing

    comptime(_inspect_tensor)
    return _take_finding()


def _inspect_tensor(context: Any) -> None:
    _findings.append(context.get_local("tensor").as_proxy().node.op == "placeholder")


def _take_finding() -> bool:
    return _findings.pop() if _findings else False  # tracers other than Dynamo inspect nothing


# What torch.compiler.assume_constant_result does, without the import of Dynamo and Triton that it costs.
_take_finding._dynamo_marked_constant = True  # type: ignore[attr-defined]
