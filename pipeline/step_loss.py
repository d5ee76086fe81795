"""Turns the last chunk's outputs into losses, and a step's losses into one report on every rank."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ds_attn.losses.interface import Loss, LossSum
from ds_attn.parallel.collectives import size_of, small_sum
from ds_attn.parallel.mesh import Mesh
from ds_attn.pipeline.stage import StageModule


class Report(NamedTuple):
    loss: Tensor
    added: Tensor  # its auxiliary part
    replica_loss: Tensor  # before the mean over replicas
    metrics: dict[str, Tensor]  # of a `Loss`
    additional: dict[str, Tensor] | None  # of the module's `get_additional_losses`


class StepLoss:
    def __init__(
        self, module: StageModule, mesh: Mesh, *, compute: bool, weigh: bool, scalar: bool, keep_logits: bool
    ) -> None:
        """Without `compute` the outputs are the results. `scalar` demands that each result is one number."""
        self.module, self.mesh = module, mesh
        self.function = module.loss_fn if compute else None
        self.weigh, self.scalar, self.keep_logits = compute and weigh, scalar, keep_logits
        self.results: list[Any] = []
        self.logits: Any = None
        self.are_numbers = compute
        self._sums: dict[tuple[str, str], Tensor] = {}

    def run_last_chunk(self, inputs: Any, labels: Any, weight: Tensor | float) -> Any:
        """The micro-batch's loss, times its weight in the step."""
        loss = self._compute(inputs, labels)
        if isinstance(loss, LossSum):
            self._add("metrics", loss.metrics | {"": loss.count})
            loss = loss.mean()
        if isinstance(loss, Tensor) and loss.numel() == 1:
            loss = loss.float() * weight if self.weigh else loss
            self._add("loss", {"": loss})
        elif self.scalar:
            raise TypeError(
                "the last stage must end in one number: give the PipelineModule a loss_fn that "
                f"returns a scalar tensor, not {getattr(loss, 'shape', type(loss).__name__)}"
            )
        else:
            self.are_numbers = False
        self._add("additional", self.module.get_additional_losses() or {})
        self.results.append(pytree.tree_map_only(Tensor, Tensor.detach, loss))
        return loss

    def _compute(self, inputs: Any, labels: Any) -> Any:
        summed = None
        if isinstance(self.function, Loss):
            summed = functools.partial(self.function.summed, labels=labels, sequence=self.mesh.sequence)
            if not self.keep_logits and self.module.last_layer_takes_loss():
                return self.module(inputs, loss=summed)
        outputs = self.module(inputs)
        if self.keep_logits:
            self.logits = outputs
        if summed is not None:
            return summed(outputs, None)
        return outputs if self.function is None else self.function(outputs, labels)

    def count_added(self, added: Tensor) -> None:
        """An auxiliary loss of any chunk is a part of the step's loss."""
        self._add("loss", {"": added, "added": added})

    def _add(self, kind: str, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._sums[kind, name] = self._sums.get((kind, name), 0) + value.detach().float().reshape(())

    def report(self, micro_batches: int, device: torch.device) -> Report:
        """All ranks must call it."""
        metrics = self.function.metric_names if isinstance(self.function, Loss) else ()
        additional = self.module.get_additional_losses()
        keys = [("loss", ""), ("loss", "added"), *(("metrics", name) for name in ("", *metrics))]
        keys += [("additional", name) for name in additional or ()]
        zero = torch.zeros((), device=device)
        means = torch.stack([self._sums.get(key, zero).to(device) for key in keys]) / micro_batches
        means = small_sum(means, self.mesh.pipeline)
        replica_loss = means[0].clone()
        means = small_sum(means, self.mesh.data)
        of = dict(zip(keys, means / size_of(self.mesh.data), strict=True))
        count = of["metrics", ""]
        return Report(
            of["loss", ""],
            of["loss", "added"],
            replica_loss,
            {name: of["metrics", name] / count.where(count > 0, 1) for name in metrics},
            None if additional is None else {name: of["additional", name] for name in additional},
        )
