"""The engine of a PipelineModule: `train_batch` and `eval_batch`, exact in every mode."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ds_attn._deepspeed.internals import replaced
from ds_attn._deepspeed.pipeline_engine import StockSteps
from ds_attn.cluster.activity import doing
from ds_attn.pipeline.boundary import gradients_are_optional
from ds_attn.pipeline.executor import Executor
from ds_attn.pipeline.links import Links
from ds_attn.pipeline.micro_batches import MicroBatches
from ds_attn.pipeline.schedules import actions_of
from ds_attn.pipeline.stage_engine import StageEngine
from ds_attn.pipeline.step_loss import Report, StepLoss
from ds_attn.pipeline.timeline import Timeline

_NO_DATA = "the data has ended before this step's last micro-batch"


class PipelineEngine(StockSteps, StageEngine):
    """What `ds_attn.initialize` returns for a PipelineModule. Use `train_batch` and `eval_batch`.

    If the module's `loss_fn` has `count_labels(labels)`, a step's loss is the mean over all that it counts.
    After a step, `loss_metrics` holds the loss's other figures and `added_loss` its auxiliary part.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.loss_stage = self.module.owners[-1]
        self.loss_metrics: dict[str, Tensor] = {}
        self.added_loss = torch.zeros((), device=self.device)
        self.timeline = Timeline(self.device)
        tensor = self.mesh.tensor
        splits = tensor if self.is_pipe_partitioned else None, tensor if self.is_grad_partitioned else None
        self._links = Links(self.module.pipelines, self.module.owners, self.device, splits)
        self._unsplit_chunks: set[int] = set()
        self._has_unfinished_step = False

    def idle_shares(self) -> list[float]:
        """For each stage, the share of the steps since the last call in which it ran no pass.

        Every stage must call it, and it waits for the device. The optimizer's update is not a part of it.
        """
        return self.timeline.idle_shares(self._links.hosts)

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        if self.basic_optimizer is None:
            raise ValueError(
                'train_batch needs an optimizer: pass one to initialize, or add "optimizer" to the config'
            )
        with self.running(len(self.module.own_chunks) * self.micro_batches):
            return super().train_batch(data_iter)

    def train_step(self) -> Tensor:
        loss = StepLoss(self.module, self.mesh, compute=True, weigh=True, scalar=True, keep_logits=False)
        self._run_passes(loss, self.micro_batches)
        self.finish_step()
        report = self._report(loss, self.micro_batches)
        self.dp_group_loss, self.agg_additional_losses = report.replica_loss, report.additional
        return report.loss

    @torch.no_grad()
    def eval_batch(
        self,
        data_iter: Iterator[Any],
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """The mean loss or, with `reduce_output=None`, a list of each micro-batch's on the last stage."""
        averages = reduce_output is not None
        if averages and str(reduce_output).lower() != "avg":
            raise NotImplementedError(f'reduce_output must be "avg" or None, not {reduce_output!r}')
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        shares = compute_loss and averages and (bcast_loss or self.monitor.enabled)
        loss = StepLoss(
            self.module,
            self.mesh,
            compute=compute_loss,
            weigh=averages,
            scalar=shares,
            keep_logits=return_logits,
        )
        self.module.eval()
        with self.running(backward_passes=0), replaced(self, "data_iterator", data_iter):
            self._run_passes(loss, count)
            result: Any = self._report(loss, count).loss if compute_loss and averages else None
        if not self.is_last_stage():
            result = result if shares else None
        elif result is None or not loss.are_numbers:
            result = self.average_outputs(loss.results) if averages else loss.results
        if shares and self.global_rank == 0 and self.monitor.enabled:
            self.monitor.write_events([("Train/Samples/eval_loss", result.item(), self.global_samples)])
        return (result, loss.logits) if return_logits else result

    def _run_passes(self, loss: StepLoss, count: int) -> None:
        training = torch.is_grad_enabled()
        wanted = {"inputs": self.is_first_stage(), "labels": self.is_last_stage()}
        batches = MicroBatches(self.next_pair, loss.function, self.mesh, self.device, **wanted)
        self._start_together(batches.ran_out)
        if training:
            self.timeline.start_step()
        for link in self._links.remote.values():
            link.start_step(count)
        batches.weigh(count)
        timeline = self.timeline if training else None
        executor = Executor(self, self._links, batches, loss, timeline, self._unsplit_chunks)
        with gradients_are_optional():
            executor.run(actions_of(self.module.schedule, count, training)[self.stage_id])
        self._end_together(batches.ran_out)

    def _start_together(self, ran_out: bool) -> None:
        """Only some stages read data, and all must know when it has ended, or when the last step broke."""
        some_are_ending = True
        while some_are_ending:  # the step that has raised here: they now give it up too
            with doing("waiting for the other stages to start a step"):
                flags = self._links.on_any_stage(ran_out, self._has_unfinished_step, False)
            has_data_ended, was_broken, some_are_ending = flags
        if was_broken:
            with doing("dropping the parcels of a step that raised"):
                self._links.drop_all()
        self._has_unfinished_step = not has_data_ended
        if has_data_ended:
            raise StopIteration(_NO_DATA)

    def _end_together(self, ran_out: bool) -> None:
        self._has_unfinished_step = False
        with doing("waiting for the other stages to end a step"):
            has_data_ended, was_broken, _ = self._links.on_any_stage(ran_out, False, True)
        if was_broken:
            raise RuntimeError("this step has raised on another stage, so it is dropped here too")
        if has_data_ended:
            raise StopIteration(_NO_DATA)

    def _report(self, loss: StepLoss, count: int) -> Report:
        report = loss.report(count, self.device)
        self.loss_metrics, self.added_loss = report.metrics, report.added
        return report
