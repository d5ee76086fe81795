"""Decides when a stage's layers run as recorded CUDA graphs: the "cuda_graphs" key.

A recording keeps its memory, and takes as long to make as a few micro-batches. So it is made only for a shape
that has kept coming, on a card with room to spare. Whatever a recording cannot serve runs as usual.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ds_attn.nn import fast
from ds_attn.nn.attention import Attention
from ds_attn.nn.fast.gradient_sums import GradientSums
from ds_attn.nn.positions import positions_of
from ds_attn.pipeline.layers import AttentionLayer, MlpLayer, pack, unpack

if TYPE_CHECKING:
    from ds_attn.nn.fast.recording import Half, Recording

_OURS = (AttentionLayer, MlpLayer)
_LEAST_STREAK = 4  # micro-batches of one shape; it doubles whenever recording fails or is given up
_HEADROOM = 1.5
# Tokens times weights, for each tensor of weights. Above it the host keeps up with the card as it is.
_MOST_WORK = 5e10
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Recorder:
    """`chunks` has a stage's layers by their indices. `optional_hooks` are as for `GradientSums`."""

    def __init__(self, chunks: Sequence[Mapping[int, Any]], optional_hooks: Collection[int]) -> None:
        self.runs: dict[int, _Run] = {}  # by their first layers
        self._room = _Room()
        for layers in chunks:
            for is_ours, items in itertools.groupby(layers.items(), lambda item: type(item[1]) in _OURS):
                if is_ours and len(run := dict(items)) > 1:
                    self.runs[min(run)] = _Run(list(run.values()), self._room, optional_hooks)

    def start_step(self) -> None:
        """Only here does memory go back to the driver, which waits for the card."""
        if any(run.is_spoilt for run in self.runs.values()):
            self._room.is_released = False
            for run in self.runs.values():  # all, since their graphs share cuBLAS's workspace
                run.give_up()
        for run in self.runs.values():
            run.prepare()


class _Room:
    """The card's memory that unrecorded steps have never needed."""

    def __init__(self) -> None:
        self.is_released = False
        self._spare = 0.0

    def take(self, size: float) -> bool:
        if size * _HEADROOM > self._spare:
            return False
        self._spare -= size
        return True

    def release_for(self, size: float) -> bool:
        """If `size` fits, frees the cached memory that the recordings' own will replace."""
        if not self.is_released:
            reachable = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
            self._spare = reachable - torch.cuda.max_memory_reserved()
            if size * _HEADROOM <= self._spare:
                torch.cuda.empty_cache()
                self.is_released, self.stream = True, torch.cuda.Stream()
        return size * _HEADROOM <= self._spare


class _Run:
    """Consecutive layers of ours."""

    def __init__(self, layers: list[Any], room: _Room, optional_hooks: Collection[int]) -> None:
        self.layers, self._room, self._optional_hooks = layers, room, optional_hooks
        self._circumstances: Any = None
        self._streak, self._wanted_streak = 0, _LEAST_STREAK  # of like micro-batches, before recording
        self._misses = 0  # micro-batches in a row that no recording has served
        self._size = 0  # of a micro-batch's activations
        self._state: _State | None = None
        self._sums: GradientSums | None = None
        self.recordings: list[Recording] = []

    @property
    def is_spoilt(self) -> bool:
        return self._misses >= self._wanted_streak

    def give_up(self) -> None:
        self._state, self._sums, self.recordings = None, None, []
        self._streak, self._misses, self._wanted_streak = 0, 0, 2 * self._wanted_streak

    def prepare(self) -> None:
        if self._state is not None or self._streak < self._wanted_streak:
            return
        parameters = [parameter for layer in self.layers for parameter in layer.parameters()]
        trained: list[Tensor] = list(dict.fromkeys(one for one in parameters if one.requires_grad))
        gradient_bytes = 2 * sum(parameter.nbytes for parameter in trained)  # with a copy for hooks
        tokens, self._streak = self._circumstances[0][:2].numel(), 0
        if (
            trained
            and tokens * sum(map(Tensor.numel, parameters)) <= _MOST_WORK * len(parameters)
            and all(map(Tensor.is_contiguous, trained))
            and all(map(_can_be_recorded, self.layers))
            and len(branches := set(map(_reads_branches, self.layers)) - {None}) == 1
            and self._room.release_for(self._size + gradient_bytes)
            and self._room.take(gradient_bytes)
        ):
            self._state, self._sums = _State(self.layers), GradientSums(trained, self._optional_hooks)
            (self._branches,) = branches
        else:
            self._wanted_streak *= 2

    def __call__(self, value: Any, as_usual: Callable[[Any], Any]) -> Any:
        circumstances = _circumstances_of(value)
        if circumstances is None:
            return as_usual(value)
        if self._state is None:
            return self._observe(circumstances, value, as_usual)
        if circumstances != self._circumstances or not self._state.is_unchanged():
            self._misses += 1
            return as_usual(value)
        hidden, *rest = unpack(value)
        positions = positions_of(rest[0] if rest else None, hidden, None, self._branches)
        recording = next((one for one in self.recordings if one.is_free), None)
        if recording is None and (recording := self._record(hidden, positions)) is None:
            self._misses += not self.recordings
            return as_usual(value)
        self._misses = 0
        return pack(value, recording(hidden, positions), *rest)

    def _observe(self, circumstances: Any, value: Any, as_usual: Callable[[Any], Any]) -> Any:
        self._streak = self._streak + 1 if circumstances == self._circumstances else 1
        self._circumstances = circumstances
        if self._streak != self._wanted_streak:
            return as_usual(value)
        before = torch.cuda.memory_allocated()
        result = as_usual(value)
        self._size = torch.cuda.memory_allocated() - before
        return result

    def _record(self, hidden: Tensor, positions: Any) -> "Recording | None":
        from ds_attn.nn.fast.attention import rotary_tables, turns_whole_heads  # these need Triton
        from ds_attn.nn.fast.recording import Recording

        halves = list(map(_half_of, self.layers))
        attentions = [body for _, body in halves if isinstance(body, Attention)]
        if (
            not all(fast.serves(hidden, *half) for half in halves)
            or not all(turns_whole_heads(one, rotary_tables(one, positions, hidden)) for one in attentions)
            or not self._room.take(self._size)
        ):
            return None
        assert self._sums is not None
        self.recordings.append(Recording(halves, hidden, positions, self._sums, self._room.stream))
        return self.recordings[-1]


def _half_of(layer: Any) -> "Half":
    return layer.norm, layer.attention if type(layer) is AttentionLayer else layer.mlp


def _reads_branches(layer: Any) -> Any:
    return layer.attention.settings.branches if type(layer) is AttentionLayer else None


def _can_be_recorded(layer: Any) -> bool:
    if (
        any(map(vars(layer).get, ("forward", "_compiled_call_impl", *HOOK_TABLES)))
        or layer.post_norm is not None
    ):
        return False
    if type(layer) is MlpLayer:
        return True
    attention = layer.attention
    return type(attention) is Attention and not layer.spans and attention.is_one_call


def _circumstances_of(value: Any) -> tuple[Any, ...] | None:
    """All that a recording depends on outside the layers, or None where none may play."""
    hidden, *rest = value if isinstance(value, tuple | list) and value else [value]
    if (
        not isinstance(hidden, Tensor)
        or not torch.is_grad_enabled()
        or not fast.takes(hidden)
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # as in a checkpoint
        or torch._C._len_torch_dispatch_stack()  # a mode, such as a FLOP counter, must see each operation
        or torch.cuda.is_current_stream_capturing()
    ):
        return None
    matmul = torch.backends.cuda.matmul
    precision = (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )
    positions = getattr(rest[0], "shape", None) if rest else None
    return hidden.shape, hidden.dtype, positions, torch.cuda.current_stream(), precision


class _State:
    """Every attribute of some modules, and where their parameters lie, in a form that is quick to compare."""

    def __init__(self, layers: list[nn.Module]) -> None:
        modules = [module for layer in layers for module in layer.modules()]
        self._tables: list[Any] = [
            table for one in modules for table in (vars(one), one._parameters, one._modules)
        ]
        self._hooks = [vars(module)[name] for module in modules for name in HOOK_TABLES]
        self._parameters = [parameter for layer in layers for parameter in layer.parameters()]
        self._values, self._places = self._read()
        self._memory = [parameter.detach() for parameter in self._parameters]  # so that no address is reused

    def is_unchanged(self) -> bool:
        values, places = self._read()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and places == self._places and not any(self._hooks)

    def _read(self) -> tuple[list[Any], list[Any]]:
        values = list(itertools.chain.from_iterable(map(dict.values, self._tables)))
        return values, [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]
