"""The written-out passes of consecutive layers on a tape, for micro-batches of one shape.

Every tensor between the layers' kernels then has a fixed address. Attention stays outside the graphs, since
its launches depend on each micro-batch's documents.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_attn.backends import cuda
from ds_attn.backends.interface import Inputs
from ds_attn.nn.attention import Attention
from ds_attn.nn.fast.attention import WholeAttention, rotary_tables
from ds_attn.nn.fast.gradient_sums import GradientSums
from ds_attn.nn.fast.mlp import mlp_passes
from ds_attn.nn.fast.node import WrittenOut, refuse_second_derivative
from ds_attn.nn.fast.tape import Tape
from ds_attn.nn.mlp import Mlp
from ds_attn.nn.norm import RmsNorm
from ds_attn.nn.positions import Positions
from ds_attn.ops.function import checked_call

Half = tuple[RmsNorm, Attention | Mlp]  # of a block
_MOST_WAITING = 2**23  # elements of gradients that are not yet added to their sums


class Recording:
    """Holds one micro-batch's activations, so it serves the next only after that one's backward pass."""

    def __init__(
        self,
        halves: Sequence[Half],
        hidden: Tensor,
        positions: Positions,
        sums: GradientSums,
        stream: torch.cuda.Stream,
    ) -> None:
        pool = torch.cuda.graph_pool_handle()
        self.sums, self._forward, self._backward = sums, Tape(stream, pool), Tape(stream, pool)
        self._lease: Any = lambda: None
        # What is filled before a tape plays lies outside the pool, where no earlier kernel uses its memory.
        self._input, self._d_output = (hidden.new_empty(hidden.shape) for _ in range(2))
        self._tables: dict[object, tuple[Attention, list[Tensor]]] = {}
        passes = [self._passes_of(*half, positions) for half in halves]

        self._saved, self._output = [], self._input
        with self._forward.recording():
            for one in passes:
                (self._output,), saved, finish = one.forward(self._output)
                finish()
                self._saved.append(saved)
        with self._backward.recording(), sums.by_parameter() as totals:
            self._d_input = _add_gradients(passes, self._saved, self._d_output, totals)

    @property
    def is_free(self) -> bool:
        return self._lease() is None

    def __call__(self, hidden: Tensor, positions: Positions) -> Tensor:
        return _Playing.apply(self, positions, hidden, *self.sums.parameters)

    def play_forward(self, hidden: Tensor, positions: Positions) -> tuple[Tensor, Tensor]:
        """The output, and a tensor for whose lifetime the activations are kept."""
        self._input.copy_(hidden)
        for attention, tables in self._tables.values():
            torch._foreach_copy_(tables, rotary_tables(attention, positions, hidden))
        self._forward.play(positions)
        self._lease = weakref.ref(lease := hidden.new_empty(0))
        return self._output.clone(), lease

    def play_backward(self, d_output: Tensor) -> list[Tensor | None]:
        self._d_output.copy_(d_output)
        of_parameters = self.sums.around(self._backward.play)
        return [self._d_input.clone(), *of_parameters]

    def _passes_of(self, norm: RmsNorm, body: Attention | Mlp, positions: Positions) -> WrittenOut:
        if isinstance(body, Mlp):
            return mlp_passes(self._input, norm, body)
        if (key := (body.rotary, body.head_dim)) not in self._tables:
            self._tables[key] = body, [table.clone() for table in rotary_tables(body, positions, self._input)]
        core = _Interruptions(self._forward, self._backward, body.call_options(self._input.device))
        return WholeAttention(norm, body, self._tables[key][1], core)


def _add_gradients(
    passes: list[WrittenOut], saved: list[Any], gradient: Tensor, totals: dict[Tensor, Tensor]
) -> Tensor:
    """From the output's gradient to the input's."""
    waiting: dict[Tensor, Any] = {}  # by their totals: one layer's are too few to fill the card

    def add_waiting() -> None:
        if waiting:
            torch._foreach_add_(list(waiting), list(waiting.values()))
            waiting.clear()

    for one, kept in zip(reversed(passes), reversed(saved), strict=True):
        (gradient,), of_parameters = one.backward(kept, gradient)
        for total, found in zip(map(totals.get, one.parameters), of_parameters(totals.get), strict=True):
            if total is not None and found is not total:
                if total in waiting:  # a shared weight, whose two sums would race in one kernel
                    add_waiting()
                waiting[total] = found
        del of_parameters  # it holds the layer's wide gradients
        if sum(map(Tensor.numel, waiting)) >= _MOST_WAITING:
            add_waiting()
    add_waiting()
    return gradient


class _Playing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, positions: Positions, hidden: Tensor, *_: Tensor) -> Tensor:
        ctx.recording, (output, lease) = recording, recording.play_forward(hidden, positions)
        ctx.save_for_backward(lease)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (_lease,) = ctx.saved_tensors  # raises if an earlier pass has let it go
        return None, None, *ctx.recording.play_backward(d_output)


class _Interruptions:
    """Stands for attention while the tapes are recorded."""

    def __init__(self, forward: Tape, backward: Tape, keywords: dict[str, Any]) -> None:
        self._forward, self._backward, self._calls = forward, backward, _Calls(keywords)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        self._calls.qkv, self._calls.heads = (q, k, v), q.new_empty(q.shape)
        self._forward.interrupt(self._calls.forward)
        return self._calls.heads, ()

    def backward(self, saved: Sequence[Any], d_heads: Tensor) -> Sequence[Tensor]:
        gradients = [tensor.new_empty(tensor.shape) for tensor in self._calls.qkv]
        self._calls.d_heads, *self._calls.gradients = map(_same_memory, (d_heads, *gradients))
        self._backward.interrupt(self._calls.backward)
        return gradients


class _Calls:
    """One layer's attention between the tapes' graphs. The CUDA backend writes where they read."""

    qkv: tuple[Tensor, Tensor, Tensor]
    heads: Tensor
    d_heads: Tensor
    gradients: list[Tensor]
    _backend: Any

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords

    def forward(self, positions: Positions) -> None:
        call, tensors = checked_call(*self.qkv, self._keywords | {"packing": positions.packing})
        self._backend, self._given = call.backend, (Inputs(*tensors), call.documents, call.options)
        into = {"into": self.heads} if self._backend is cuda else {}
        heads, self._lse = self._backend.forward(*self._given, **into)
        if heads is not self.heads:
            self.heads.copy_(heads)

    def backward(self) -> None:
        into = {"into": self.gradients} if self._backend is cuda else {}
        gradients = self._backend.backward(*self._given, self.heads, self._lse, self.d_heads, None, **into)
        for wanted, found in zip(self.gradients, gradients[:3], strict=True):
            if found is not wanted:
                wanted.copy_(found)


def _same_memory(tensor: Tensor) -> Tensor:
    """It does not own the memory, which the pool lends to later kernels as it would without a tape."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
