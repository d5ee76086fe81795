"""The trainer's choice of a pipeline schedule and of its chunks."""

from collections.abc import Mapping
from typing import Any

from ds_attn.config.deepspeed_json import DeepSpeedJson, zero_stage_of
from ds_attn.config.section import parse_section
from ds_attn.models.interface import Architecture
from ds_attn.pipeline.schedules import Schedule, best_schedule


def settle_schedule(
    config: DeepSpeedJson,
    architecture: Architecture,
    saved: Mapping[str, Any] | None,
    shares_a_card: bool = False,
) -> None:
    """Replaces "auto". `saved` is the topology of the checkpoint to resume, whose choices stay."""
    section, pipeline = parse_section(config.get("ds_attn")), config["pipeline"]
    stages, costs = pipeline["stages"], architecture.costs(section.tensor_parallel_size)
    boundaries = saved["stage_boundaries"] if saved else [0]
    earlier = _saved_schedule(saved) if saved and boundaries[-1] == len(costs) else None
    written = config["ds_attn"] = config.get("ds_attn") or {}
    chunks = len(section.boundaries[1:]) // stages if section.boundaries else section.chunks_per_rank
    if section.schedule == "auto" and earlier and _still_fits(earlier, config, chunks):
        written |= {"schedule": earlier.name, "chunks_per_rank": earlier.chunks_per_rank}
    elif section.schedule == "auto" and shares_a_card and chunks in (None, 1):
        written["schedule"] = "1f1b"  # the stages take turns on the card, so only the transfers count
    elif section.schedule == "auto":
        # A weight pass that is put off keeps what recomputation was meant to drop.
        may_split = zero_stage_of(config) < 3 and not pipeline.get("activation_checkpoint_interval")
        micro_batches = config["gradient_accumulation_steps"]
        written["schedule"] = best_schedule(
            stages, costs, micro_batches, may_split=may_split, chunks_per_rank=chunks
        )
        written["chunks_per_rank"] = chunks or None
    is_open = section.boundaries is None and pipeline.get("partition", "best") in ("best", "auto")
    if is_open and Schedule.from_section(parse_section(written), stages) == earlier:
        written["boundaries"] = list(boundaries)


def _saved_schedule(topology: Mapping[str, Any]) -> Schedule:
    chunks = len(topology["stage_boundaries"]) - 1
    stages = max(topology.get("chunk_stages", range(chunks))) + 1
    return Schedule(topology.get("schedule", "1f1b"), stages, chunks // stages)  # format 1 knew no other


def _still_fits(earlier: Schedule, config: DeepSpeedJson, chunks_per_rank: int | None) -> bool:
    return (
        earlier.stages == config["pipeline"]["stages"]
        and chunks_per_rank in (None, earlier.chunks_per_rank)
        and not (earlier.splits_backward and zero_stage_of(config) == 3)
    )
