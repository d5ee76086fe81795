"""Tensor parallelism from a model's `tp_plan`.

A module whose projections the plan cuts by columns and by rows is a *region*. Each rank runs it on its share
of the weights, and the results are added up. Before that is trusted, it is tried on the dummy.
"""

import contextlib
import fnmatch
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from ds_attn._deepspeed.parameters import mark_split
from ds_attn.compat.transformers.configure import attention_modules
from ds_attn.models.transformers.adapters import plain_name
from ds_attn.models.transformers.dummy import Shortcuts
from ds_attn.models.transformers.outline import Outline
from ds_attn.nn.sharding import Split
from ds_attn.parallel.collectives import sum_gradient, sum_value

_AXES = {
    "colwise": {"weight": 0, "bias": 0, "lora_B.weight": 0},
    "rowwise": {"weight": 1, "lora_A.weight": 1},
}


@dataclass(frozen=True)
class TensorPlan:
    regions: list[str]
    axes: dict[str, int]  # along which each parameter is cut, by name
    summed: set[str]  # the projections whose results are added, so that each rank adds a share of the bias

    def apply(self, tree: nn.Module, group: ProcessGroup) -> dict[Tensor, Split]:
        """Cut the regions that are in `tree`, and return how each parameter was cut."""
        splits = {}
        for path, region in tree.named_modules():
            if path not in self.regions:
                continue
            region.register_forward_pre_hook(functools.partial(_sum_input_gradients, group), with_kwargs=True)
            region.register_forward_hook(functools.partial(_sum_output, group))
            for name, parameter in region.named_parameters(path):
                if (axis := self.axes.get(plain_name(name))) is not None:
                    splits[parameter] = Split(axis, (parameter.shape[axis],))
                    parameter.data = splits[parameter].share(parameter.data, group)
                    mark_split(parameter)
                elif parameter.requires_grad:
                    parameter.register_hook(functools.partial(_summed, group))
            for name, module in region.named_modules(prefix=path):
                is_summed = plain_name(name) in self.summed
                if is_summed and isinstance(module, nn.Linear) and module.bias is not None:
                    module.forward = functools.partial(_with_share_of_bias, module, group.size())  # type: ignore[method-assign]
        return splits


def _sum_input_gradients(group: ProcessGroup, region: nn.Module, args: Any, kwargs: Any) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda x: sum_gradient(x, group) if x.requires_grad else x, (args, kwargs)
    )


def _sum_output(group: ProcessGroup, region: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return sum_value(output, group)
    return sum_value(output[0], group), *output[1:]


def _summed(group: ProcessGroup, gradient: Tensor) -> Tensor:
    dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format), group=group)
    return total


def _with_share_of_bias(linear: nn.Linear, ranks: int, inputs: Tensor) -> Tensor:
    return F.linear(inputs, linear.weight, linear.bias / ranks)


def read_tensor_plan(
    skeleton: PreTrainedModel, dummy: PreTrainedModel, outline: Outline, ranks: int
) -> TensorPlan:
    """Raises a ValueError with the reason if the model's plan would not give its results."""
    patterns = {key: style for key, style in (skeleton.tp_plan or {}).items() if style in _AXES}

    def style_of(name: str) -> str | None:
        in_part = any(name.startswith(f"{part}.") for part in outline.parts)
        return next((patterns[key] for key in patterns if in_part and fnmatch.fnmatchcase(name, key)), None)

    linears = (path for path, module in dummy.named_modules() if isinstance(module, nn.Linear))
    styles = {path: style for path in linears if (style := style_of(path))}
    summed = {path for path, style in styles.items() if style == "rowwise"}
    regions = sorted({path.rpartition(".")[0] for path in summed})
    axes = {
        f"{path}.{name}": axis
        for path, style in styles.items()
        if path.rpartition(".")[0] in regions
        for name, axis in _AXES[style].items()
    }
    for name, parameter in dummy.named_parameters():  # such as a sink for each head
        if name.rpartition(".")[0] in regions and parameter.ndim == 1 and style_of(name):
            axes[name] = 0
    if not regions:
        raise ValueError("its tp_plan cuts no module by columns and then by rows")
    attentions = attention_modules(skeleton)
    for path, module in skeleton.named_modules():
        if module in attentions and path not in regions:
            raise ValueError(f"its tp_plan does not divide the heads of {path}")
    plan = TensorPlan(regions, axes, summed)
    _try_regions(plan, dummy, ranks)
    return plan


def _try_regions(plan: TensorPlan, dummy: PreTrainedModel, ranks: int) -> None:
    calls: dict[str, tuple[str, Any, Any]] = {}  # of one region of each kind

    def note(path: str, region: nn.Module, args: Any, kwargs: Any) -> None:
        if any(isinstance(value, Mapping) and value for value in (*args, *kwargs.values())):
            raise ValueError(f"{path} is handed other layers' results, which its tp_plan does not divide")
        calls.setdefault(
            str([(name, p.shape) for name, p in region.named_parameters()]), (path, args, kwargs)
        )

    with contextlib.ExitStack() as stack:
        for path in plan.regions:
            hook = functools.partial(note, path)
            stack.enter_context(dummy.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True))
        stack.enter_context(Shortcuts(dummy))
        dummy(input_ids=torch.arange(3, 10)[None], use_cache=False)
    for path, args, kwargs in calls.values():
        run = functools.partial(_run_share, plan, dummy.get_submodule(path), path, args, kwargs)
        try:
            whole, total = run(0, 1), sum(run(rank, ranks) for rank in range(ranks))
            agree = bool((total - whole).norm() <= 1e-4 * whole.norm())
        except RuntimeError:
            agree = False
        if not agree:
            raise ValueError(
                f"{ranks} shares of {path} by its tp_plan do not add up to the whole. The size must "
                "divide its key-value heads and its width"
            )


def _run_share(
    plan: TensorPlan, region: nn.Module, path: str, args: Any, kwargs: Any, rank: int, ranks: int
) -> Tensor:
    shares: dict[str, Tensor] = {}
    for name, parameter in region.named_parameters():
        if (axis := plan.axes.get(f"{path}.{name}")) is not None:
            shares[name] = parameter.unflatten(axis, (ranks, -1)).select(axis, rank)
        elif f"{path}.{name}".removesuffix(".bias") in plan.summed:
            shares[name] = parameter / ranks
    return pytree.tree_leaves(torch.func.functional_call(region, shares, args, kwargs))[0]
