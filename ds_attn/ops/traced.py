"""Attention as a pair of custom operators, for `torch.compile`.

Eager calls never come here, since an operator costs several times what an autograd function does.
"""

from typing import Any, get_type_hints

import torch
from torch import Tensor

from ds_attn.backends.interface import Gradients, Inputs, Layout, Options
from ds_attn.ops.call import CheckedCall, prepare
from ds_attn.ops.handles import resolve
from ds_attn.ops.packing import Packing

# Plans are made on the host and differ between calls, so Inductor's CUDA graphs must leave these out.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Layout | None: "Tensor?",  # its handle
    float: "float",
    float | None: "float?",
    int: "SymInt",
    int | None: "SymInt?",
    bool: "bool",
}
_FIELDS = get_type_hints(Inputs) | get_type_hints(Options)
_ARGUMENTS = ", ".join(
    [*(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _FIELDS.items()), "Tensor? packing", "str backend"]
)


def attention(
    inputs: Inputs, options: Options, packing: Packing | None, backend: str
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. A `Packing` and a `BlockLayout` enter the graph as handles."""
    options = options._replace(layout=_handle_of(options.layout))
    return _forward(*inputs, *options, _handle_of(packing), backend)


def _handle_of(owner: Any) -> Any:
    return None if owner is None else owner._handle


def _inputs(arguments: tuple[Any, ...]) -> Inputs:
    return Inputs(*arguments[: len(Inputs._fields)])


def _prepare(arguments: tuple[Any, ...]) -> CheckedCall:
    *settings, packing, backend = arguments[len(Inputs._fields) :]
    options: Any = Options(*settings)
    contents, layout = (None if x is None else resolve(x, keep=True) for x in (packing, options.layout))
    return prepare(_inputs(arguments), contents, options._replace(layout=layout), backend)


@torch.library.custom_op(
    "ds_attn::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _prepare(arguments).forward(_inputs(arguments))


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    lse_shape = (q.shape[0] if q.ndim == 4 else 1, q.shape[-2], q.shape[-3])
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    return out, q.new_empty(lse_shape, dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op(
    "ds_attn::attention_backward",
    mutates_args=(),
    schema=f"(str wanted, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(
    wanted: str, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    """The gradients of the inputs that `wanted` names. A compiled graph's tensors do not tell which."""
    inputs, names = _inputs(arguments), wanted.split()
    inputs = Inputs._make(
        None if x is None else x.detach().requires_grad_(name in names)
        for name, x in inputs._asdict().items()
    )
    with torch.no_grad():
        gradients = _prepare(arguments).backward(inputs, out, lse, dout, dlse)
    return [getattr(gradients, name).contiguous() for name in names]


@_backward.register_fake
def _(
    wanted: str, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    learned = (getattr(_inputs(arguments), name) for name in wanted.split())
    return [x.new_empty(x.shape) for x in learned]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.settings = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = [setting if x is None else x for x, setting in zip(tensors, ctx.settings, strict=True)]
    dout = torch.zeros_like(out) if dout is None else dout
    wanted = [name for name in Gradients._fields if ctx.needs_input_grad[Inputs._fields.index(name)]]
    gradients = dict(zip(wanted, _backward(" ".join(wanted), out, lse, dout, dlse, *arguments), strict=True))
    return *map(gradients.get, _FIELDS), None, None


_forward.register_autograd(_differentiate, setup_context=_save)
