"""Plans in words."""

from ds_attn.models.interface import Architecture
from ds_attn.planning.search import Plan, what_would_fit
from ds_attn.planning.settings import GIB, Cards, Offload, Setting, Work


def describe_question(work: Work, cards: Cards) -> str:
    model = work.model
    return (
        f"{model.elements():,} parameters{' under LoRA' * model.is_lora}, "
        f"{work.rows_per_step:,} rows of {work.row_length:,} tokens a step, on {cards.count} × "
        f"{cards.memory / GIB:.3g} GiB, of which {cards.usable / GIB:.3g} are for tensors"
    )


def row_of(plan: Plan, fastest: Plan) -> dict[str, str]:
    """A table's row, by its columns."""
    setting, memory, speed = plan
    return {
        "stages": str(setting.schedule.stages),
        "schedule": setting.schedule.name,
        "replicas": str(setting.replicas),
        "row ranks": str(setting.row_ranks),
        "ZeRO": str(setting.zero),
        "recompute": setting.recompute.value,
        "offload": setting.offload.value,
        "speed": f"{fastest.speed.seconds / speed.seconds:.2f}",
        "idle": f"{speed.idle:.0%}",
        "host GiB": f"{max(stage.host for stage in memory) / GIB:.0f}",
        "GiB of each stage": " ".join(f"{stage.card / GIB:.{int(len(memory) <= 4)}f}" for stage in memory),
    }


def describe_setting(setting: Setting) -> str:
    schedule, kind = setting.schedule, "sequence" if setting.splits_heads else "context"
    parts = [
        f'{schedule.stages} stages under "{schedule.name}"' if schedule.stages > 1 else "one stage",
        f"{setting.row_ranks} {kind} ranks" * (setting.row_ranks > 1),
        f"{setting.replicas} replicas" * (setting.replicas > 1),
        f"{setting.micro_batches} micro-batches",
        f"ZeRO-{setting.zero}",
        f"recomputation ({setting.recompute.value})" * setting.recomputes,
        f"offload ({setting.offload.value})" * (setting.offload is not Offload.NOTHING),
    ]
    return ", ".join(filter(None, parts))


def describe_misfit(work: Work, cards: Cards, architecture: Architecture, stages: int | None) -> str:
    changes = what_would_fit(work, cards, architecture, stages)
    advice = f"Any one of these would: {'; '.join(changes)}" if changes else "It needs larger cards"
    return f"Nothing fits: {describe_question(work, cards)}. {advice}."
