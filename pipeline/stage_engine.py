"""One stage's engine: what the executor calls around its passes, and the step that follows them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ds_attn._deepspeed.accelerator import current_device
from ds_attn._deepspeed.internals import replaced
from ds_attn._deepspeed.stage_engine import ExactStageEngine
from ds_attn._deepspeed.ties import find_ties
from ds_attn.config.deepspeed_json import zero_stage_of
from ds_attn.losses.added import collect_losses, total_of
from ds_attn.pipeline.recorder import Recorder
from ds_attn.pipeline.stage import StageModule
from ds_attn.runtime.engine import Engine


@dataclass
class ForwardRecord:
    """What a forward pass leaves for its backward pass."""

    chunk: int | None = None
    added: Tensor | None = None  # the sum of the losses that its layers have added
    awaited_gradients: dict[nn.Module, int] = field(default_factory=dict)


class StageEngine(ExactStageEngine, Engine):
    module: StageModule

    def __init__(self, *, model: StageModule, **arguments: Any) -> None:
        self.ties = find_ties(model, current_device())
        if zero_stage_of(arguments["config"]) == 3:
            model.lend_parameters()
        super().__init__(model=model, **arguments)
        held = {chunk: set(model.parameters_of(chunk)) for chunk in model.own_chunks}
        self._elsewhere = {chunk: set().union(*held.values()) - own for chunk, own in held.items()}
        model.recorder = None
        if (
            arguments["section"].cuda_graphs
            and self.gradients is not None
            and self.sharded_weights is None
            and not model.schedule.splits_backward
        ):
            chunks = [
                {at: model.layer(at) for at in model.layers_of(chunk)} for chunk in sorted(model.own_chunks)
            ]
            model.recorder = Recorder(chunks, self.gradients.optional_hooks)

    def destroy(self) -> None:
        self.module.recorder = None
        super().destroy()

    @contextlib.contextmanager
    def running(self, backward_passes: int) -> Iterator[None]:
        """Around a whole step or, with no backward passes, an evaluation."""
        self._passes_left = reversed(range(backward_passes))
        self.run_users_hooks_first()
        if backward_passes and self.module.recorder is not None:
            self.module.recorder.start_step()
        with self.in_charge(), self.recovering(discard=True), replaced(self.module, "current_chunk", None):
            yield
            if self.sharded_weights is not None and not backward_passes:
                self.sharded_weights.raise_if_parted_anywhere()
                self.optimizer.empty_partition_cache()  # what was prefetched for a backward pass

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[ForwardRecord]:
        record = ForwardRecord(self.module.current_chunk)
        kind = f"forward {record.chunk} {torch.is_grad_enabled()}"
        with self.one_pass(kind), self.autocast(), collect_losses() as added:
            yield record
        record.added = total_of(added)
        if self.sharded_weights is not None:
            record.awaited_gradients = self.sharded_weights.after_forward()

    def scaled(self, loss: Tensor) -> Tensor:
        """What to differentiate for one micro-batch's loss."""
        return self.with_loss_scale(loss / self.micro_batches)

    @contextlib.contextmanager
    def backward_pass(self, record: ForwardRecord) -> Iterator[None]:
        """Around each pass that accumulates gradients of weights."""
        assert self.gradients is not None and record.chunk is not None
        is_last = not next(self._passes_left)
        if self.sharded_weights is not None:
            self.sharded_weights.before_backward(record.awaited_gradients)
        with (
            self.one_pass(f"backward {record.chunk} {is_last}"),
            self.gradients.backward_pass(self._elsewhere[record.chunk], is_last),
        ):
            yield

    def finish_step(self) -> None:
        with self.one_pass("finish"):
            self.reduce_gradients()
        self.update()
        self.micro_steps += self.micro_batches
