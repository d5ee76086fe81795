"""Time callables in turns, so that a drifting clock favours none of them."""

import random
import time
from collections.abc import Hashable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

import torch

from ds_attn.cli.bench.problem import Attend, Problem

Key = TypeVar("Key", bound=Hashable)

_HEAD_START_CYCLES = 2_000_000  # About a millisecond: longer than the host takes to queue one turn.


class Times(NamedTuple):
    forward_ms: float
    backward_ms: float


def time_in_turns(problem: Problem, attends: Mapping[Key, Attend], rounds: int) -> dict[Key, Times]:
    """The median device time of each pass over shuffled rounds. Each callable must have run once."""
    on_gpu = problem.device.type == "cuda"
    shuffler = random.Random(0)
    turns = [key for _ in range(rounds) for key in shuffler.sample(list(attends), len(attends))]
    marks: dict[Key, list[list[_Mark]]] = {key: [] for key in attends}
    for key in turns:
        if on_gpu:
            # The host queues the turn while the card spins, so no launch gap is timed.
            torch.cuda._sleep(_HEAD_START_CYCLES)
        start = _Mark(on_gpu)
        out = attends[key](*problem.inputs)
        middle = _Mark(on_gpu)
        problem.backward(out)
        marks[key].append([start, middle, _Mark(on_gpu)])
    if on_gpu:
        torch.cuda.synchronize()
    return {
        key: Times(*(median(turn[step].ms_until(turn[step + 1]) for turn in taken) for step in (0, 1)))
        for key, taken in marks.items()
    }


class _Mark:
    """A moment on the GPU's stream, or on the host's clock."""

    def __init__(self, on_gpu: bool) -> None:
        self.seconds = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self.event is not None:
            self.event.record()

    def ms_until(self, later: "_Mark") -> float:
        if self.event is None or later.event is None:
            return (later.seconds - self.seconds) * 1e3
        return self.event.elapsed_time(later.event)
