"""Which layers each stage gets, and what its schedule has it hold at once."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ds_attn._deepspeed.pipeline_module import balanced_boundaries
from ds_attn.pipeline.actions import Kind
from ds_attn.pipeline.schedules import Schedule
from ds_attn.planning.footprints import Footprint
from ds_attn.planning.settings import Setting

# A search asks for the same ones many times.
passes_of = functools.cache(Schedule.passes)
_boundaries = functools.cache(balanced_boundaries)


class Held(NamedTuple):
    """Of one chunk."""

    micro_batches: int = 0  # whose activations it keeps
    halfway: int = 0  # those of them that wait for their weight pass
    has_gradients: bool = False


class Moment(NamedTuple):
    """A stage at the start of a backward pass, or of either half of one."""

    chunk: int
    kind: Kind
    held: tuple[tuple[int, Held], ...]  # by chunk


def chunks_of(setting: Setting) -> list[Sequence[Footprint]]:
    layers = setting.work.model.layers
    boundaries = _boundaries(tuple(layer.cost for layer in layers), len(setting.schedule.owners))
    return [layers[first:end] for first, end in itertools.pairwise(boundaries)]


@functools.cache
def moments_of(schedule: Schedule, micro_batches: int) -> list[set[Moment]]:
    """For each stage, the different states in which its memory may peak."""
    moments = []
    for passes in passes_of(schedule, micro_batches):
        held: dict[int, Held] = {}
        moments.append(set[Moment]())
        for chunk, kind, _ in passes:
            count, halfway, has_gradients = held.get(chunk, Held())
            if kind is Kind.FORWARD:
                held[chunk] = Held(count + 1, halfway, has_gradients)
                continue
            moments[-1].add(Moment(chunk, kind, tuple(held.items())))
            if kind is Kind.INPUT_PASS:
                held[chunk] = Held(count, halfway + 1, has_gradients)
            else:
                held[chunk] = Held(count - 1, halfway - (kind is Kind.WEIGHT_PASS), True)
    return moments
