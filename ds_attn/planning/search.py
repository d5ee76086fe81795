"""Finds the settings that fit, fastest first, or what would."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ds_attn.models.interface import Architecture
from ds_attn.models.lora import Lora
from ds_attn.pipeline.schedules import Schedule
from ds_attn.planning.footprints import Model
from ds_attn.planning.memory import Memory, memory_of_stages
from ds_attn.planning.settings import GIB, Cards, Offload, Recompute, Setting, Work
from ds_attn.planning.speed import Speed, speed_of

_MOST_STAGES = 32
_FEWEST_TOKENS = 2048  # of a row, on each of the ranks that share it
_LONG_ROW = 8192  # from here on, keeping attention's output pays
_MOST_CARDS, _SHORTEST_ROW = 1024, 256  # to suggest
CHUNKS_PER_RANK = {"1f1b": 1, "zero_bubble": 1, "interleaved": 2, "zbv": 2}
_SHARDINGS = (
    (1, Offload.NOTHING),
    (2, Offload.NOTHING),
    (3, Offload.NOTHING),
    (2, Offload.OPTIMIZER),
    (3, Offload.OPTIMIZER),
    (3, Offload.ALL),
)


class Plan(NamedTuple):
    setting: Setting
    memory: list[Memory]  # of each stage
    speed: Speed


def fits(setting: Setting) -> bool:
    memory = memory_of_stages(setting)
    on_host = max(stage.host for stage in memory)
    return (
        max(stage.card for stage in memory) <= setting.cards.usable and on_host <= setting.cards.host_memory
    )


def plans_for(work: Work, cards: Cards, stages: int | None = None) -> list[Plan]:
    """The fastest that fits for each way to divide the cards and to shard, fastest first."""
    plans = []
    for alike in _settings(work, cards, stages):
        if fitting := [setting for ladder in alike if (setting := next(filter(fits, ladder), None))]:
            best = min(fitting, key=lambda setting: speed_of(setting).seconds)
            plans.append(Plan(best, memory_of_stages(best), speed_of(best)))
    return sorted(plans, key=lambda plan: plan.speed.seconds)


def fastest_by_division(plans: Sequence[Plan]) -> list[Plan]:
    """Of plans that are in order, the first for each number of stages and of row ranks."""
    firsts: dict[tuple[int, int], Plan] = {}
    for plan in plans:
        firsts.setdefault((plan.setting.schedule.stages, plan.setting.row_ranks), plan)
    return list(firsts.values())


def can_divide(work: Work, cards: Cards, stages: int | None) -> bool:
    """Whether any setting exists, fitting or not."""
    return next(_settings(work, cards, stages), None) is not None


def what_would_fit(work: Work, cards: Cards, architecture: Architecture, stages: int | None) -> list[str]:
    """Single changes after which something fits."""

    def anything_fits(work: Work, cards: Cards, stages: int | None = stages) -> bool:
        ladders = itertools.chain.from_iterable(_settings(work, cards, stages))
        return any(fits(ladder[-1]) for ladder in ladders)

    changes = ["another number of stages"] if stages and anything_fits(work, cards, None) else []
    for factor in (2**power for power in range(1, (_MOST_CARDS // cards.count).bit_length())):
        more = replace(cards, count=cards.count * factor)
        if anything_fits(replace(work, rows_per_step=work.rows_per_step * factor), more):
            changes.append(f"{more.count} such cards")
            break
    lengths = (
        work.row_length >> power for power in range(1, (work.row_length // _SHORTEST_ROW).bit_length())
    )
    if length := next((n for n in lengths if anything_fits(replace(work, row_length=n), cards)), None):
        changes.append(f"rows of {length:,} tokens")
    if work.micro_batch_size > 1 and anything_fits(replace(work, micro_batch_size=1), cards):
        changes.append("micro-batches of one row")
    with contextlib.suppress(ValueError):  # the model may take no adapters
        if not work.model.is_lora and anything_fits(
            replace(work, model=Model.of(architecture, Lora())), cards
        ):
            changes.append("LoRA")
    if plans := plans_for(work, replace(cards, host_memory=float("inf")), stages):
        needed = min(max(stage.host for stage in plan.memory) for plan in plans)
        changes.append(f"{needed / GIB + 1:.0f} GiB of host memory for each card")
    return changes


def _settings(work: Work, cards: Cards, stages: int | None) -> Iterator[list[list[Setting]]]:
    """For each division and sharding, each schedule's ladder: settings with ever more recomputation."""
    model = work.model
    blocks = len(model.layers) // model.layers_per_block
    counts = [stages] if stages else range(1, min(blocks, _MOST_STAGES) + 1)
    for count in (count for count in counts if cards.count % count == 0 and count <= len(model.layers)):
        for row_ranks in _divisors(cards.count // count):
            replicas = cards.count // (count * row_ranks)
            may_share = model.key_value_heads and work.row_length // row_ranks >= _FEWEST_TOKENS
            if work.rows_per_step % (work.micro_batch_size * replicas) or not (row_ranks == 1 or may_share):
                continue
            schedules = [
                Schedule(name, count, chunks)
                for name, chunks in CHUNKS_PER_RANK.items()
                if name == "1f1b" or (count > 1 and count * chunks <= blocks)
            ]
            for zero, offload in _SHARDINGS:
                if zero == 1 or offload is not Offload.NOTHING or cards.count > count:  # or it shards nothing
                    settings = (
                        Setting(work, cards, one, row_ranks, zero, offload=offload) for one in schedules
                    )
                    yield [ladder for setting in settings if (ladder := _ladder(setting))]


def _ladder(setting: Setting) -> list[Setting]:
    if setting.schedule.splits_backward:  # recomputed activations would all stay until the weight pass
        return [setting] if setting.zero < 3 else []
    is_long = setting.work.row_length >= _LONG_ROW
    return [replace(setting, recompute=step) for step in Recompute if is_long or not step.keeps_attention]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
