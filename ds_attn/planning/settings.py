"""The question that a plan answers, and the settings among which it chooses."""

import enum
from dataclasses import dataclass
from typing import Any

from ds_attn.config.deepspeed_json import DeepSpeedJson
from ds_attn.pipeline.schedules import Schedule
from ds_attn.planning.footprints import Model

GIB = 2**30
TILE_TOKENS = 8192
PREFETCHED = 50_000_000  # elements that ZeRO-3 gathers ahead
# Outside torch's count: CUDA's and NCCL's own memory, and the gaps between the allocator's blocks.
_RESERVED, _USABLE_SHARE = 1.5 * GIB, 0.94


@dataclass(frozen=True)
class Cards:
    count: int
    memory: float  # bytes of each
    host_memory: float  # bytes for each card
    per_host: int = 8

    @property
    def usable(self) -> float:
        return _USABLE_SHARE * max(self.memory - _RESERVED, 0)


@dataclass(frozen=True)
class Work:
    model: Model
    row_length: int
    rows_per_step: int
    micro_batch_size: int = 1


class Recompute(enum.Enum):
    """In the order in which the search tries them: it takes the first that fits."""

    NOTHING = "no"
    BUT_ATTENTION = "but attention"
    BUT_ATTENTION_FROM_HOST = "but attention, from host"
    ALL = "all"
    ALL_FROM_HOST = "all, from host"

    @property
    def keeps_attention(self) -> bool:
        return self in (Recompute.BUT_ATTENTION, Recompute.BUT_ATTENTION_FROM_HOST)

    @property
    def uses_host(self) -> bool:
        return self in (Recompute.BUT_ATTENTION_FROM_HOST, Recompute.ALL_FROM_HOST)


class Offload(enum.Enum):
    NOTHING = "no"
    OPTIMIZER = "optimizer"
    ALL = "optimizer, weights"


@dataclass(frozen=True)
class Setting:
    """A way to spread some work over some cards, in bf16 with AdamW."""

    work: Work
    cards: Cards
    schedule: Schedule
    row_ranks: int = 1
    zero: int = 1
    recompute: Recompute = Recompute.NOTHING
    offload: Offload = Offload.NOTHING

    @property
    def data_ranks(self) -> int:
        """Those among which ZeRO shards a stage."""
        return self.cards.count // self.schedule.stages

    @property
    def replicas(self) -> int:
        return self.data_ranks // self.row_ranks

    @property
    def micro_batches(self) -> int:
        return self.work.rows_per_step // (self.work.micro_batch_size * self.replicas)

    @property
    def tokens(self) -> int:
        """Of a micro-batch, on one rank."""
        return self.work.micro_batch_size * -(-self.work.row_length // self.row_ranks)

    @property
    def recomputes(self) -> bool:
        return self.recompute is not Recompute.NOTHING

    @property
    def tiles(self) -> bool:
        return self.recomputes and self.tokens > TILE_TOKENS

    @property
    def splits_heads(self) -> bool:
        """Whether the row ranks are sequence ranks, and not context ranks."""
        return (self.work.model.key_value_heads or 1) % self.row_ranks == 0

    def applied_to(self, config: DeepSpeedJson) -> DeepSpeedJson:
        zero: dict[str, Any] = {"stage": self.zero}
        if self.zero == 3:  # by default it would keep a billion weights gathered
            zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": PREFETCHED}
        if self.offload is not Offload.NOTHING:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        if self.offload is Offload.ALL:
            zero["offload_param"] = {"device": "cpu", "pin_memory": True}
        pipeline: dict[str, Any] = {"stages": self.schedule.stages}
        section: dict[str, Any] = {"schedule": self.schedule.name}
        if self.recomputes:
            pipeline["activation_checkpoint_interval"] = self.work.model.layers_per_block
        if self.row_ranks > 1:
            kind = "sequence" if self.splits_heads else "context"
            section[f"{kind}_parallel_size"] = self.row_ranks
        if self.recompute.keeps_attention:
            section["keep_attention"] = True
        if self.tiles:
            section["tile_tokens"] = TILE_TOKENS
        sections = {"zero_optimization": zero, "pipeline": pipeline, "ds_attn": section}
        if self.recompute.uses_host:
            sections["activation_checkpointing"] = {"cpu_checkpointing": True}
        batch = {
            "train_batch_size": self.work.rows_per_step,
            "train_micro_batch_size_per_gpu": self.work.micro_batch_size,
            "gradient_accumulation_steps": self.micro_batches,
        }
        return config | batch | {name: config.get(name, {}) | keys for name, keys in sections.items()}
