"""What runs where: the ranks, the backend, and each stage's layers, memory and idle time."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

import torch

import ds_attn
from ds_attn._deepspeed.parameters import full_shape
from ds_attn.cluster.hosts import name_ranks
from ds_attn.models.decoder import decoder_of
from ds_attn.nn.mlp import Mlp
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.pipeline.schedules import Schedule
from ds_attn.train.job import Job


def describe_seats(job: Job) -> str:
    """A line for each host, with its ranks, their cards and the interface that joins them."""
    ranks_by_host: dict[tuple[str, str | None], list[int]] = {}
    for rank, seat in enumerate(job.seats):
        ranks_by_host.setdefault((seat.host, seat.interface), []).append(rank)
    lines = []
    for (host, interface), ranks in ranks_by_host.items():
        cards = len({job.seats[rank].card for rank in ranks} - {None})
        devices = f"{cards} GPU{'s' * (cards > 1)}" if cards else "the CPU"
        lines.append(f"Host {host}: {name_ranks(ranks)} on {devices}, over {interface or 'its own address'}")
    if job.shares_cards:
        lines.append("Several ranks share one GPU. This tries out a topology; one rank would be faster.")
    return "\n".join(lines)


def describe_backends(engine: PipelineEngine) -> str:
    decoder, answers = decoder_of(engine), set()
    for call in decoder.architecture.attention_calls(decoder.changes.section):
        q, v = (
            torch.empty(1, 1, call.heads, size, dtype=decoder.changes.dtype, device=engine.device)
            for size in (call.head_dim, call.value_dim)
        )
        slopes = None if call.options["alibi_slopes"] is None else torch.ones(call.heads, device=q.device)
        options: dict[str, Any] = call.options | {"alibi_slopes": slopes}
        answers.add(f"Attention backend {ds_attn.explain(q, q, v, **options)}")
    return "\n".join(sorted(answers)) or "No layer of this model runs on ds_attn's attention"


def describe_stages(job: Job, engine: PipelineEngine) -> tuple[list[str], list[list[str]]]:
    """A table with a row for each stage, which shows its fullest rank."""
    sizes = [(full_shape(weight).numel(), weight.requires_grad) for weight in engine.module.parameters()]
    parameters, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    stage, peak = engine.stage_id, _peak_bytes(engine.device)
    own = [str(stage), _describe_layers(engine), f"{parameters:,}", f"{trained:,}", f"{peak / 2**30:.2f} GiB"]
    fullest = {number: row for number, _, row in sorted(job.gather((stage, peak, own)))}
    return ["stage", "layers", "parameters", "trained", f"peak {engine.device.type} memory"], [
        *fullest.values()
    ]


def describe_idle(schedule: Schedule, shares: Sequence[float]) -> str:
    stages = ", ".join(f"stage {stage} {share:.0%}" for stage, share in enumerate(shares))
    return f'Idle in this step, under the schedule "{schedule.name}": {stages}'


def _describe_layers(engine: PipelineEngine) -> str:
    attentions, mlps = (
        sum(isinstance(module, kind) for module in engine.module.modules())
        for kind in (ds_attn.Attention, Mlp)
    )
    # By name, since importing the class would import Transformers.
    blocks = sum(type(layer).__name__ == "Block" for layer in decoder_of(engine).layers.values())
    parts = [
        "embedding" * engine.is_first_stage(),
        f"{attentions} attention, {mlps} MLP" * bool(attentions or mlps),
        f"{blocks} block{'s' * (blocks > 1)}" * bool(blocks),
        "head" * engine.is_last_stage(),
    ]
    return ", ".join(filter(None, parts))


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
