"""Runs one stage's list of actions, whatever schedule has made it."""

import collections
import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_attn._deepspeed import pipeline_engine as stock
from ds_attn.cluster.activity import doing
from ds_attn.parallel.collectives import rank_in
from ds_attn.pipeline.actions import Action, Kind
from ds_attn.pipeline.links import Links
from ds_attn.pipeline.micro_batches import MicroBatches
from ds_attn.pipeline.shared_parameters import SharedParameters
from ds_attn.pipeline.split_backward import CannotSplit, SplitBackward, backward_to
from ds_attn.pipeline.stage_engine import ForwardRecord, StageEngine
from ds_attn.pipeline.step_loss import StepLoss
from ds_attn.pipeline.timeline import Timeline
from ds_attn.pipeline.transport import Entrance, Exit, Parcel

logger = logging.getLogger("ds_attn")
Context = contextlib.AbstractContextManager[Any]
_NOTHING = contextlib.nullcontext()


@dataclass
class _InFlight:
    """One micro-batch on its way through one chunk."""

    entrance: Entrance | None = None
    record: ForwardRecord | None = None
    loss: Tensor | None = None  # what this chunk adds to the step's, ready to differentiate
    exit: Exit | None = None
    outputs: Parcel | None = None  # until they are sent
    halves: SplitBackward | None = None


class Executor:
    """Lives for one step. `unsplit` has the chunks of which the user knows that they cannot be split."""

    def __init__(
        self,
        engine: StageEngine,
        links: Links,
        batches: MicroBatches,
        loss: StepLoss,
        timeline: Timeline | None,
        unsplit: set[int],
    ) -> None:
        self.engine, self.module, self.links = engine, engine.module, links
        self.batches, self.loss, self.unsplit = batches, loss, unsplit
        self.timing = contextlib.nullcontext if timeline is None else timeline.timing
        self.has_timers = engine.wall_clock_breakdown()
        self.last_chunk = len(self.module.owners) - 1
        self.parameters = {chunk: self.module.parameters_of(chunk) for chunk in self.module.own_chunks}
        self.last_layers = {chunk: self.module.describe_last_layer(chunk) for chunk in self.parameters}
        self.shared = SharedParameters(self.parameters)
        self.earlier_micro_batches = self.module.micro_offset

    def run(self, actions: Iterable[Action]) -> None:
        methods = {
            Kind.RECEIVE_INPUTS: self._expect,
            Kind.FORWARD: self._forward,
            Kind.SEND_OUTPUTS: self._send_outputs,
            Kind.RECEIVE_GRADIENTS: self._expect,
            Kind.BACKWARD: self._backward,
            Kind.INPUT_PASS: self._input_pass,
            Kind.WEIGHT_PASS: self._weight_pass,
            Kind.SEND_GRADIENTS: self._send_gradients,
        }
        in_flight: dict[tuple[int, int], _InFlight] = collections.defaultdict(_InFlight)
        for action in actions:
            methods[action.kind](action, in_flight[action.chunk, action.micro_batch])
        for link in self.links.remote.values():
            with doing(f"waiting for rank {link.peer} to receive the last parcels of this step"):
                link.finish_sends()

    def _forward(self, action: Action, work: _InFlight) -> None:
        chunk, _, micro_batch = action
        with self._with_timers(_NOTHING, stock.DATA_TIMERS if chunk in (0, self.last_chunk) else ()):
            inputs = self.batches.take_inputs(micro_batch) if chunk == 0 else None
            labels = self.batches.take_labels(micro_batch) if chunk == self.last_chunk else None
        if chunk > 0:
            inputs = self._take_inputs(action, work)
        self.module.point_at(chunk, self.earlier_micro_batches + micro_batch)  # seeds follow no schedule
        with self.timing(action), self.engine.forward_pass() as work.record:
            result = self.module(inputs) if labels is None else self.loss.run_last_chunk(inputs, *labels)
        losses = []
        if labels is None:
            work.outputs = Parcel.of(result, self.last_layers[chunk])
        elif torch.is_grad_enabled():
            losses.append(result)
        if work.record.added is not None:
            self.loss.count_added(work.record.added)
            losses.append(work.record.added)
        work.loss = _total([self.engine.scaled(loss) for loss in losses if loss.requires_grad])

    def _backward(self, action: Action, work: _InFlight) -> None:
        root = self._take_root(action, work)
        assert work.record is not None
        with self._in_backward(action), self.engine.backward_pass(work.record):
            self._run_whole(action, root)
            root = work.record = None

    def _input_pass(self, action: Action, work: _InFlight) -> None:
        root = self._take_root(action, work)
        assert work.entrance is not None
        with self._in_backward(action):
            try:
                work.halves = SplitBackward(root, work.entrance.anchors)
            except CannotSplit as obstacle:
                self._tell_of(obstacle, action.chunk)
                # ZeRO still collects the gradients at the weight pass's turn, since another replica's graph
                # may be one that can be split.
                self._run_whole(action, root)
            else:
                work.halves.input_pass()

    def _weight_pass(self, action: Action, work: _InFlight) -> None:
        assert work.record is not None
        with self._in_backward(action), self.engine.backward_pass(work.record):
            if work.halves is not None:
                with self.shared.accumulating(action.chunk, action.micro_batch):
                    work.halves.weight_pass()
            work.halves = work.record = None

    def _run_whole(self, action: Action, root: Tensor | None) -> None:
        with self.shared.accumulating(action.chunk, action.micro_batch):
            if root is not None:
                backward_to((), root, retain_graph=False)

    def _in_backward(self, action: Action) -> Context:
        return self._with_timers(self.timing(action), stock.BACKWARD_TIMERS)

    def _tell_of(self, obstacle: CannotSplit, chunk: int) -> None:
        mesh, layers = self.engine.mesh, self.module.layers_of(chunk)
        if chunk not in self.unsplit and rank_in(mesh.data) == rank_in(mesh.tensor) == 0:
            logger.warning(
                "The backward pass of layers %d to %d cannot be split, because of %s. It runs whole, which "
                "is as exact, but leaves the other stages idle for longer.",
                *(layers[0], layers[-1], obstacle),
            )
        self.unsplit.add(chunk)

    def _expect(self, action: Action, _: _InFlight) -> None:
        source = action.chunk - 1 if action.kind is Kind.RECEIVE_INPUTS else action.chunk + 1
        with self._waiting(source, action.chunk, action.micro_batch, "send"):
            self.links[source, action.chunk].expect()

    def _take_inputs(self, action: Action, work: _InFlight) -> Any:
        chunk, _, micro_batch = action
        with self._waiting(chunk - 1, chunk, micro_batch, "send"):
            parcel = self.links[chunk - 1, chunk].take()
        work.entrance = Entrance()
        return work.entrance.admit(parcel, has_parameters=bool(self.parameters[chunk]))

    def _take_root(self, action: Action, work: _InFlight) -> Tensor | None:
        """Where the backward pass starts, or None if no gradient comes this way."""
        chunk, _, micro_batch = action
        roots = [] if work.loss is None else [work.loss]
        if work.exit is not None:
            with self._waiting(chunk + 1, chunk, micro_batch, "send"):
                roots += work.exit.roots(self.links[chunk + 1, chunk].take().value())
        work.loss = work.exit = None
        return _total(roots)

    def _send_outputs(self, action: Action, work: _InFlight) -> None:
        assert work.outputs is not None
        with self._waiting(action.chunk, action.chunk + 1, action.micro_batch, "receive"):
            self.links[action.chunk, action.chunk + 1].send(work.outputs)
        work.exit, work.outputs = Exit(work.outputs), None  # only now, since the next stage waits

    def _send_gradients(self, action: Action, work: _InFlight) -> None:
        assert work.entrance is not None
        with self._waiting(action.chunk, action.chunk - 1, action.micro_batch, "receive"):
            self.links[action.chunk, action.chunk - 1].send(work.entrance.gradients())

    def _waiting(self, source: int, target: int, micro_batch: int, peer_must: str) -> Context:
        cargo = "outputs" if source < target else "gradients"
        what = f"{peer_must} the {cargo} of chunk {source} for micro-batch {micro_batch}"
        timers = stock.TRANSFER_TIMERS[cargo, "receive" if peer_must == "send" else "send"]
        return self._with_timers(
            doing(f"waiting for rank {self.links[source, target].peer} to {what}"), timers
        )

    def _with_timers(self, context: Context, timers: tuple[str, ...]) -> Context:
        """They are seldom on, and a step enters hundreds of these."""
        return _both(context, self.engine.timed(timers)) if self.has_timers else context


@contextlib.contextmanager
def _both(outer: Context, inner: Context) -> Iterator[None]:
    with outer, inner:
        yield


def _total(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None
