"""Takes a step's gradients from the backward passes to the optimizer, whichever parameters each replica used.

This file has ZeRO-0 and what all stages share. A parameter that no replica used in a step does not move.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.moe.utils import is_moe_param
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from ds_attn._deepspeed.keys import warn_once
from ds_attn._deepspeed.parameters import is_split, masters_of
from ds_attn._deepspeed.ties import Tie
from ds_attn.parallel.census import Census, Totals


class StepGradients:
    """ZeRO-0: gradients add up in `.grad`, and the replicas average them once a step."""

    def __init__(self, engine: DeepSpeedEngine, ties: Sequence[Tie]) -> None:
        self.engine, self.ties = weakref.proxy(engine), ties  # its user may keep the optimizer
        self.hooks: list[RemovableHandle] = []
        self.optional_hooks: list[int] = []  # ZeRO's, by id, if a pipeline's step is exact without them
        self._made_up: dict[Tensor, RemovableHandle] = {}  # given zeros, for a collective's sake
        parameters = dict.fromkeys([*engine.module.parameters(), *self.trained()])
        keys = {
            parameter: (dist.get_global_rank(self.group_of(parameter), 0), index)
            for index, parameter in enumerate(parameters)
        }
        self.census = Census({**keys, **{tie.parameter: tie.key for tie in ties}})
        self._is_first_model_rank = (
            engine.mp_world_size == 1 or bwc_tensor_model_parallel_rank(engine.mpu) == 0
        )

    def trained(self) -> list[Tensor]:
        """The parameters that the optimizer holds."""
        return [parameter for _, parameters in masters_of(self.engine.optimizer) for parameter in parameters]

    def group_of(self, parameter: Tensor) -> ProcessGroup:
        """The ranks that average this parameter's gradient."""
        if is_moe_param(parameter):
            return self.engine.expert_data_parallel_group[vars(parameter)["group_name"]]
        return self.engine.seq_data_parallel_group

    def counts_in_norm(self, parameter: Tensor) -> bool:
        """False for the copies of a parameter that several stages or model ranks hold, but for one."""
        if getattr(parameter, "ds_pipe_replicated", False):
            return False
        if is_moe_param(parameter):
            spread = self.engine.expert_parallel_group[vars(parameter)["group_name"]].size()
            if spread * self.group_of(parameter).size() > self.engine.seq_dp_world_size:
                return True  # model ranks are just more replicas to such an expert
        return self._is_first_model_rank or is_split(parameter)

    def take_census(
        self, pieces: Iterable[tuple[Tensor, Tensor]], used: Collection[Tensor], places: Mapping[Tensor, int]
    ) -> Totals:
        """`pieces` are this rank's parts of the averaged gradients, each with its parameter."""
        counted = [piece for parameter, piece in pieces if self.counts_in_norm(parameter)]
        weights = self.engine.sharded_weights
        parted = weights is not None and weights.difference is not None
        totals = self.census.take(_sum_of_squares(counted, self.engine.device), used, places, parted)
        if weights is not None:
            if totals.any_failed:
                weights.raise_if_parted_anywhere()
            weights.all_have_met()
        if not used and not self.engine.pipeline_parallelism and not any(map(totals.is_used, self.trained())):
            warn_once("no parameter has a gradient in this step, on any replica, so it trains nothing")
        return totals

    @contextlib.contextmanager
    def backward_pass(self, elsewhere: Collection[Tensor], is_last: bool) -> Iterator[None]:
        """Around each pass of a pipeline. It cannot reach the parameters `elsewhere`, on any replica."""
        yield

    def finish(self) -> None:
        """After a pipeline's last pass: sum the tied gradients over the stages, and average all."""
        for _, parameter, group, _ in self.ties:
            if parameter.requires_grad:
                self._ensure_gradient(parameter, sparse=False)
                assert parameter.grad is not None
                parameter.grad = parameter.grad.to_dense()
                dist.all_reduce(parameter.grad, group=group)
        if self.engine.dp_world_size > 1 or self.engine.has_moe_layers:
            self.engine.allreduce_gradients()

    def before_averaging(self) -> list[Tensor]:
        """Give every parameter a gradient. Returns those of the trained ones that lie outside the model."""
        model: nn.Module = self.engine.module
        inside = dict.fromkeys(model.parameters())
        outside = [parameter for parameter in self.trained() if parameter not in inside]
        if missing := [one for one in (*inside, *outside) if one.requires_grad and one.grad is None]:
            embeddings = (one for one in model.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag))
            sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
            for parameter in missing:
                self._ensure_gradient(parameter, parameter in sparse)
        return [parameter.grad for parameter in outside if parameter.grad is not None]

    def _ensure_gradient(self, parameter: Tensor, sparse: bool) -> None:
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if sparse else zeros
            self._unmark(parameter)
            self._made_up[parameter] = parameter.register_post_accumulate_grad_hook(self._unmark)

    def _unmark(self, parameter: Tensor) -> None:
        if (hook := self._made_up.pop(parameter, None)) is not None:
            hook.remove()

    def settle(self) -> Tensor:
        """Before the update: drop the gradients that no replica has made, and return the norm of all."""
        gradients = {parameter: parameter.grad for parameter in self.trained() if parameter.grad is not None}
        pieces = (
            (parameter, gradient.coalesce().values() if gradient.is_sparse else gradient)
            for parameter, gradient in gradients.items()
            if self.group_of(parameter).rank() == 0
        )
        totals = self.take_census(pieces, gradients.keys() - self._made_up.keys(), {})
        for parameter in list(self._made_up):  # so a rank that has used everything does not wait
            if not totals.is_used(parameter):
                parameter.grad = None
            self._unmark(parameter)
        return totals.norm

    def has_taken_some(self) -> bool:
        """Whether gradients of this step lie elsewhere than in `.grad`."""
        return False

    def discard(self) -> None:
        """Forget all that has added up since the last step."""
        for parameter in (*self.engine.module.parameters(), *self.trained()):
            parameter.grad = None
            self._unmark(parameter)


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    # A GPU adds in a tree, where fp32 is enough; a CPU's long running sums are not.
    dtype = torch.float32 if tensors[0].is_cuda else torch.float64
    norms = torch._foreach_norm(list(tensors), 2, dtype=dtype)
    return torch.stack(norms).double().square().sum().to(device)
