"""ZeRO-3 expects all ranks to run the same modules, one micro-batch at a time. Here they need not."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine, comm
from deepspeed.comm.torch import Noop
from deepspeed.runtime.zero import Init, parameter_offload, partitioned_param_coordinator, stage3
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_attn.parallel.collectives import gather_objects
from ds_attn.parallel.lockstep import Collective, Lockstep

# Torch 2.13 has renamed two of them, and warns at each call by the old name.
_COLLECTIVES = {
    "all_gather": getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
    "reduce_scatter": getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
}
# ZeRO-3's hooks that gather a module's weights, and how a report of parted replicas words each.
_FETCHES = {"pre_sub_module_forward_function": "ran", "pre_sub_module_backward_function": "went back to"}
_in_pass: list["ShardedWeights"] = []  # not by thread: autograd runs a backward pass on its own


class ShardedWeights:
    """ZeRO-3's gathering of one engine's weights, with a check that its replicas gather the same ones."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.module: nn.Module = engine.module
        self._hooks = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        self._device, self._group = engine.device, engine.seq_data_parallel_group
        self._lockstep = Lockstep(self._group, self._issue_empty) if self._group.size() > 1 else None
        self._borrowed = 0
        self._names = {module: name for name, module in self.module.named_modules()}
        for name, verb in _FETCHES.items():
            setattr(self._hooks, name, functools.partial(self._fetch, getattr(self._hooks, name), verb))

    def _fetch(self, fetch: Callable[[nn.Module], None], verb: str, module: nn.Module) -> None:
        self.note(f'{verb} "{self._names.get(module, "")}" ({type(module).__name__})')
        fetch(module)

    def note(self, action: str) -> None:
        if self._lockstep is not None and self in _in_pass:
            self._lockstep.note(action)

    def start_pass(self, kind: str) -> None:
        """Until `end_pass`, every collective of ZeRO-3 is checked."""
        if self not in _in_pass:
            _in_pass.append(self)
            if self._lockstep is not None:
                self._lockstep.start_pass(kind)

    def end_pass(self) -> None:
        if self in _in_pass:
            _in_pass.remove(self)
            if self._lockstep is not None:
                self._lockstep.may_issue(())

    def all_have_met(self) -> None:
        """After a collective of all ranks that no replica entered with a `difference`."""
        if self._lockstep is not None:
            self._lockstep.rest()

    @property
    def difference(self) -> str | None:
        """What replicas have done differently, if so. All that they have computed since is void."""
        return None if self._lockstep is None else self._lockstep.difference

    def raise_if_parted_anywhere(self) -> None:
        """Collective, so that the stages whose replicas agree hear of it too."""
        if self._lockstep is not None:
            for difference in filter(None, gather_objects(self.difference, dist.group.WORLD)):
                raise parted_error(difference)
            self.all_have_met()

    def may_issue(self, name: str, group: ProcessGroup, output: Tensor, size: int) -> bool:
        if self._lockstep is None or group.size() != self._group.size():  # a subgroup of ZeRO++
            return True
        dtype = str(output.dtype).removeprefix("torch.")
        return self._lockstep.may_issue((name, group.group_name, dtype, size, output.numel()))

    def _issue_empty(self, collective: Collective) -> None:
        name, group_name, dtype, *sizes = map(str, collective)
        group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
        source, output = (
            torch.zeros(int(size), dtype=getattr(torch, dtype), device=self._device) for size in sizes
        )
        if name in _COLLECTIVES:
            _COLLECTIVES[name](output, source, group=group)
        else:
            dist.all_reduce(output, group=group)

    def recover(self) -> None:
        """After a pass that raised: release all weights, and forget which modules were running."""
        if self in _in_pass:
            _in_pass.remove(self)
        stack = parameter_offload.FWD_MODULE_STACK
        stack[:] = [*(module for module in stack if module not in self._names), self.module]
        for module in self._names:
            vars(module._parameters)["_in_forward"] = False
        self._hooks.release_backward_leftovers()
        self.forget_trace()
        self._hooks.get_param_coordinator()._clean_inflight_param_registry()
        for parameter in map(vars, self.module.parameters()):
            if parameter["ds_status"] == ZeroParamStatus.INFLIGHT:  # its gather has raised
                parameter["ds_status"] = ZeroParamStatus.NOT_AVAILABLE
        self._hooks.partition_all_parameters()
        if self._lockstep is not None:
            self._lockstep.rejoin()

    def close(self) -> None:
        if self._lockstep is not None:
            self._lockstep.close()

    def after_forward(self) -> dict[nn.Module, int]:
        """For passes that interleave: how many input gradients each module awaits before it is released.

        Each forward pass overwrites the counts, so a backward pass after another would release nothing.
        """
        # ZeRO-3 notes a module's use of another's parameter as it happens, and its trace is then outdated.
        borrowed = sum(len(vars(module).get("_external_params", ())) for module in self._names)
        if borrowed != self._borrowed:
            self._borrowed = borrowed
            self.forget_trace()
        return {module: vars(module).get("ds_grads_remaining", 0) for module in self._names}

    def before_backward(self, awaited: dict[nn.Module, int]) -> None:
        for module, count in awaited.items():
            vars(module)["ds_grads_remaining"] = count

    def forget_trace(self) -> None:
        """Have ZeRO-3 record the order of its gathers again. One that it did not foresee is an error."""
        coordinator = self._hooks.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


def parted_error(difference: str) -> RuntimeError:
    return RuntimeError(
        f"the replicas ran different modules, which ZeRO-3 cannot serve: {difference}. Mark the module that "
        "chooses between them with deepspeed.utils.set_z3_leaf_modules, or use ZeRO-2."
    )


def intercept_collectives() -> None:
    """Once for DeepSpeed's backend. Outside a pass of ours, they all run as they are."""
    backend = comm.comm.cdb
    if "all_reduce" in vars(backend):
        return
    backend.all_gather_function = functools.partial(_exchange, "all_gather")
    backend.reduce_scatter_function = functools.partial(_exchange, "reduce_scatter")
    backend.all_reduce = functools.partial(_sum, backend.all_reduce)
    # ZeRO-3's own check comes too late, and spans all stages.
    for owner in (partitioned_param_coordinator, stage3):
        owner.assert_ints_same_as_other_ranks = _assert_same_outside_passes


def _assert_same_outside_passes(numbers: list[int]) -> None:
    if not _in_pass:
        assert_ints_same_as_other_ranks(numbers)


def _may_issue(name: str, group: Any, output: Tensor, size: int) -> bool:
    group = group or dist.group.WORLD
    return not _in_pass or _in_pass[-1].may_issue(name, group, output, size)


def _exchange(name: str, *tensors: Tensor, group: ProcessGroup | None, **options: Any) -> Any:
    output, source = tensors or (options.pop("output_tensor"), options.pop("input_tensor"))
    if _may_issue(name, group, output, source.numel()):
        # Flat, because DeepSpeed's experts pass shapes that gloo refuses.
        return _COLLECTIVES[name](output.view(-1), source.reshape(-1), group=group, **options)
    output.zero_()
    return Noop()


def _sum(
    stock: Callable[..., Any],
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    allowed = _may_issue("all_reduce", group, tensor, tensor.numel())
    return stock(tensor, op, group, async_op) if allowed else Noop()


def level_id_counters(device: torch.device) -> None:
    """ZeRO-3 numbers each process's parameters and modules. A later engine needs the same on all ranks."""
    (modules,) = parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
    counters = torch.tensor([Init.param_id, modules[0]], device=device)
    dist.all_reduce(counters, dist.ReduceOp.MAX)
    Init.param_id, modules[0] = counters.tolist()
