"""Which of a model's modules go into which layer of the pipeline, learnt by watching it run."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from ds_attn.models.transformers.dummy import Shortcuts
from ds_attn.models.transformers.script import Blank, LaterModule
from ds_attn.nn.fused import capped

_TINY, _HUGE = 2.0**-30, 1e30


@dataclass(frozen=True)
class Outline:
    embedding: str  # modules are known by their paths
    head: str
    parts: dict[str, LaterModule]
    idle: list[str]  # the modules that text never reaches, such as a vision tower
    linears: list[str]  # the blocks' modules that were called, and returned one tensor
    logit_scale: float
    logit_softcap: float | None
    opening_cost: float  # multiplications per token before the first block
    costs: list[float]  # of each layer that plays the script. The last has what follows the last block
    counts_places: str | None  # a module that numbers a row's tokens by itself, whatever their positions

    def parts_of(self, layer: int) -> list[str]:
        return [path for path, part in self.parts.items() if part.layer in (layer, None)]


class _Call(NamedTuple):
    path: str
    callers: tuple[str, ...]
    output: Any
    multiplications: int
    counts_places: bool


class WatchedPass:
    """One forward pass of the whole dummy on rows without padding."""

    def __init__(self, dummy: PreTrainedModel, ids: Tensor) -> None:
        self.ids, self.calls = ids, list[_Call]()  # in the order in which they end
        self._shortcuts, self._open = Shortcuts(dummy), list[tuple[str, int, int]]()
        with contextlib.ExitStack() as stack:
            for path, module in dummy.named_modules():
                stack.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, path)))
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(dummy.get_output_embeddings().register_forward_hook(self._replace_logits))
            stack.enter_context(self._shortcuts)
            self.logits = dummy(input_ids=ids, use_cache=False).logits
        self.used = self._shortcuts.used
        # The called modules and all above them.
        self.reached = _ancestors(f"{call.path}." for call in self.calls)

    def _enter(self, path: str, *_: Any) -> None:
        self._open.append((path, self._shortcuts.multiplications, len(self._shortcuts.ranges)))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        path, multiplications, ranges = self._open.pop()
        callers = tuple(caller for caller, *_ in self._open)
        counts = self.ids.shape[1] in self._shortcuts.ranges[ranges:]
        self.calls.append(
            _Call(path, callers, output, self._shortcuts.multiplications - multiplications, counts)
        )

    def _replace_logits(self, head: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
        """Known values show what the model does to its logits afterwards."""
        self.hidden = args[0]
        self.probe = torch.linspace(-60, 60, logits.shape[-1], dtype=torch.float64)
        self.probe[:2] = torch.tensor([_TINY, _HUGE])
        return self.probe.expand(logits.shape).clone()


def outline_of(dummy: PreTrainedModel, first: WatchedPass, second: WatchedPass) -> Outline:
    """The runs differ in both rows and length, which tells the sizes that follow those."""
    paths = {module: path for path, module in dummy.named_modules()}
    embedding, head = paths[dummy.get_input_embeddings()], paths[dummy.get_output_embeddings()]
    blocks = _blocks(dummy, first)
    frame = _ancestors([embedding, head, *blocks])
    calls, other_calls = (
        [call for call in run.calls if call.path not in frame and frame.issuperset(call.callers)]
        for run in (first, second)
    )
    order = [call.path for call in calls]
    if order != [call.path for call in other_calls] or order.count(head) != 1 or embedding not in order:
        raise ValueError("it does not run the same modules for all text, from one embedding to one head")
    start = next(place for place, path in enumerate(order) if path in blocks)
    later = [place for place in range(start, order.index(head)) if order[place] not in order[:start]]
    layers = _layers(dummy, [order[place] for place in later], blocks)
    parts, costs = {}, [0.0] * (max(layers) + 1)
    for place, layer in zip(later, layers, strict=False):
        path = order[place]
        leaves, structure = pytree.tree_flatten(calls[place].output)
        pairs = zip(leaves, pytree.tree_leaves(other_calls[place].output), strict=True)
        blanks = [_blank(a, b, first.ids, second.ids) if isinstance(a, Tensor) else a for a, b in pairs]
        parts[path] = LaterModule(
            layer if path in blocks or _weights(dummy, path) else None, blanks, structure
        )
        costs[layer] += calls[place].multiplications / first.ids.numel()
    _check_unshared(dummy, [embedding, head], {*order[:start]} - {embedding}, parts)
    inner, other_inner = (
        [call for call in run.calls if blocks & {call.path, *call.callers}] for run in (first, second)
    )
    counting = {call.path for call in other_inner if call.counts_places}
    return Outline(
        embedding,
        head,
        parts,
        list(_idle(dummy, "", [embedding, head, *parts], first)),
        list(dict.fromkeys(call.path for call in inner if isinstance(call.output, Tensor))),
        *_logit_changes(first),
        sum(call.multiplications for call in calls[:start]) / first.ids.numel(),
        costs,
        next((call.path for call in inner if call.counts_places and call.path in counting), None),
    )


def _blocks(dummy: nn.Module, run: WatchedPass) -> set[str]:
    """The members of the list of modules that does the most work."""
    work: dict[str, dict[str, int]] = {}
    for call in run.calls:
        parent = call.path.rpartition(".")[0]
        if isinstance(dummy.get_submodule(parent), nn.ModuleList | nn.ModuleDict):
            members = work.setdefault(parent, {})
            members[call.path] = members.get(call.path, 0) + call.multiplications
    if not work:
        raise ValueError("it has no list of blocks")
    return set(work[max(sorted(work, key=len), key=lambda parent: sum(work[parent].values()))])


def _ancestors(paths: Iterable[str]) -> set[str]:
    return {".".join(path.split(".")[:depth]) for path in paths for depth in range(path.count(".") + 1)}


def _weights(dummy: nn.Module, path: str) -> set[Tensor]:
    return set(dummy.get_submodule(path).state_dict(keep_vars=True).values())


def _layers(dummy: nn.Module, order: list[str], blocks: set[str]) -> list[int]:
    """The layer of each call, and then of the end. One starts at each block, and one after the last.

    Calls that share weights stay in one layer, with all between them.
    """
    weights = [_weights(dummy, path) for path in order]
    last_uses = {weight: place for place, used in enumerate(weights) for weight in used}
    reaches = list(
        itertools.accumulate((max(map(last_uses.__getitem__, used), default=0) for used in weights), max)
    )
    starts = [place for place, path in enumerate(order) if path in blocks]
    cuts = {place for place in [*starts[1:], starts[-1] + 1] if reaches[place - 1] < place}
    return list(itertools.accumulate(int(place in cuts) for place in range(len(order) + 1)))


def _check_unshared(dummy: nn.Module, *groups: Iterable[str]) -> None:
    owners: dict[Tensor, tuple[int, str]] = {}
    for number, group in enumerate(groups):
        for path in group:
            for weight in _weights(dummy, path):
                if owners.setdefault(weight, (number, path))[0] != number:
                    raise ValueError(f"{path} shares a weight with {owners[weight][1]}")


def _blank(first: Tensor, second: Tensor, first_ids: Tensor, second_ids: Tensor) -> Blank:
    def law(size: int, other: int) -> tuple[int, int, int]:
        for a, b in (0, 0), (1, 0), (0, 1), (1, 1), (0, 2):
            unit, other_unit = (len(ids) ** a * ids.shape[1] ** b for ids in (first_ids, second_ids))
            if size % unit == 0 and size // unit * other_unit == other:
                return size // unit, a, b
        return size, 0, 0  # only a model that asks for this size is misled, and its trial then fails

    return Blank(
        tuple(map(law, first.shape, second.shape)), None if first.is_floating_point() else first.dtype
    )


def _idle(dummy: nn.Module, parent: str, placed: list[str], run: WatchedPass) -> Iterator[str]:
    """The largest modules under `parent` that have weights, and were neither called nor read."""
    for name, _ in dummy.get_submodule(parent).named_children():
        path = f"{parent}.{name}".lstrip(".")
        if path in placed or not (weights := _weights(dummy, path)):
            continue
        if path not in run.reached and run.used.isdisjoint(map(id, weights)):
            yield path
        else:
            yield from _idle(dummy, path, placed, run)


def _logit_changes(run: WatchedPass) -> tuple[float, float | None]:
    if run.logits.shape == (*run.ids.shape, len(run.probe)):
        at_tiny, at_huge = run.logits[0, 0, :2].tolist()
        scale = 1.0 if math.isclose(at_tiny, _TINY, rel_tol=3e-7) else at_tiny / _TINY
        softcap = at_huge if 0 < at_huge < _HUGE**0.5 else None
        if torch.allclose(run.logits.double(), capped(run.probe * scale, softcap), rtol=1e-5, atol=0):
            return scale, softcap
    raise ValueError("it does more to its logits than scale and cap them")
