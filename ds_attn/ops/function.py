"""`attention`, `explain` and the autograd wrapper."""

from typing import Any

import torch
from torch import Tensor

from ds_attn import backends
from ds_attn.backends.interface import Inputs, Options
from ds_attn.ops import known_calls, replay, traced
from ds_attn.ops.arguments import Arguments, with_signature_of
from ds_attn.ops.call import CheckedCall, for_each_input, place, prepare
from ds_attn.ops.placement import Contents


@with_signature_of(Arguments)
def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    """Exact softmax attention, in memory linear in the length.

    Args:
        q: `[batch, seq, heads, dim]`, or `[tokens, heads, dim]` with a `packing`. Any strides.
        k, v: Like `q`, but they may have another length, and fewer heads if those divide `q`'s.
            `v` may have another head size.
        causal: Hide later keys. The last query lines up with the last key.
        scale: The factor on `q · k`; `dim ** -0.5` by default.
        packing: The documents, trees or spans. Without it, each row of the batch is one document.
        window: `w` shows keys less than `w` away. `(left, right)` shows that many before and after the
            query's own place, with -1 for no limit.
        layout: A block-sparse pattern, counted from the start of each document.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]` logits that join each softmax and carry no value. They get a gradient.
        alibi_slopes: `[heads]` or `[documents, heads]`. Scores lose the slope times the distance.
        bias: Added to the scores; broadcasts to `[batch, heads, q, k]`. It gets a gradient.
        dropout_p: The share of attention weights to drop, drawn from torch's generator.
        deterministic: Give the same gradient bits on every run. None follows
            `torch.are_deterministic_algorithms_enabled()`.
        return_lse: Also return the differentiable log-sum-exp, shaped as `q` less its last axis.
        backend: `"cuda"`, `"triton"`, `"reference"`, or `"auto"` for the fastest that can do the call.
        sm_margin: Multiprocessors that the CUDA kernels leave free, for communication that runs beside them.

    Returns:
        The output, shaped as `q` with the head size of `v`, or `(output, lse)`. A query that sees no key
        gives zeros and -inf.
    """
    if torch.compiler.is_compiling():
        arguments = Arguments(q, k, v, **keywords)
        out, lse = traced.attention(*_checked(arguments), arguments.packing, arguments.backend)
    else:
        call, tensors = checked_call(q, k, v, keywords)
        out, lse = _apply(call, *tensors)
    if not keywords.get("return_lse"):
        return out
    return out, (lse if q.ndim == 4 else lse[0]).mT.contiguous()


def checked_call(
    q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]
) -> tuple[CheckedCall, tuple[Any, ...]]:
    """An eager call, and the first fields of its `Inputs`."""
    signature, call = known_calls.look_up(q, k, v, keywords)
    if call is not None:
        return call, (q, k, v)
    arguments = Arguments(q, k, v, **keywords)
    inputs, options = _checked(arguments)
    call = prepare(inputs, _contents(arguments), options, arguments.backend)
    if signature is not None and inputs.seed is None:
        known_calls.remember(arguments.packing, signature, call)
    return call, inputs


def _checked(arguments: Arguments) -> tuple[Inputs, Options]:
    inputs, options = arguments.inputs(), arguments.options()
    return (inputs._replace(seed=draw_seed(inputs.q.device)) if options.dropout_p else inputs), options


def _contents(arguments: Arguments) -> Contents | None:
    return None if arguments.packing is None else arguments.packing._contents


def draw_seed(device: torch.device) -> Tensor:
    """A dropout seed from the device's generator. Ranks that were seeded alike get different ones."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    low = -(rank * 0x9E3779B97F4A7C15 % 2**62)
    return torch.randint(low, low + 2**62, (1,), device=device)


class _Attention(torch.autograd.Function):
    """Saves only inputs and outputs and reads them once, as checkpointing, FSDP and ZeRO-3 need."""

    @staticmethod
    def forward(ctx: Any, call: CheckedCall, *tensors: Any) -> tuple[Tensor, Tensor]:
        """`tensors` are the fields of `Inputs`."""
        ctx.call = call
        out, lse = replay.results_of(lambda: call.forward(Inputs(*tensors)))
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ds_attn.attention has no second derivative, so create_graph must be False")
        out, lse, *tensors = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        return None, *for_each_input(ctx.call.backward(Inputs(*tensors), out, lse, dout, dlse))


def _apply(*arguments: Any) -> tuple[Tensor, Tensor]:
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("ds_attn.attention does not run under torch.func transforms: use torch.autograd")
    # Function.apply adds only work for those transforms, which takes a fifth of the call.
    return super(torch.autograd.Function, _Attention).apply(*arguments)  # type: ignore[misc]


class Explanation(str):
    """The sentence `"<backend>: <reason>"`, with both parts as attributes."""

    @property
    def backend(self) -> str:
        return self.partition(": ")[0]

    @property
    def reason(self) -> str:
        return self.partition(": ")[2]


@with_signature_of(Arguments)
def explain(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Explanation:
    """Which backend `attention` would run with these arguments, and why. It raises what that call would."""
    arguments = Arguments(q, k, v, **keywords)
    inputs, options = arguments.inputs(), arguments.options()
    place(inputs, _contents(arguments), options)
    return Explanation(": ".join(backends.choose(arguments.backend, inputs, options)))
