"""The optimizers and schedulers under an engine: torch's own Adam, and half precision without ZeRO."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from ds_attn._deepspeed.internals import replaced
from ds_attn._deepspeed.parameters import Fragment, master_fragment, masters_of
from ds_attn.advice import nearest

logger = logging.getLogger("ds_attn")

# Each element's update depends on that element alone, so ZeRO may flatten and cut the parameters.
ELEMENTWISE = (
    torch.optim.SGD,
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.Adamax,
    torch.optim.Adadelta,
    torch.optim.Adagrad,
    torch.optim.ASGD,
    torch.optim.Rprop,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
)
_ADAM_KEYS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}


def optimizer_type(name: str) -> str:
    """A config's "optimizer.type" as DeepSpeed wants it spelt. It knows torch's only in their own case."""
    in_torch = (kind for kind, value in vars(torch.optim).items() if isinstance(value, type))
    known = {kind.lower(): kind for kind in (*DEEPSPEED_OPTIMIZERS, *in_torch) if kind != "Optimizer"}
    if name.strip().lower() not in known:
        raise ValueError(
            f'config: "optimizer.type" is {name!r}, but must be one of {", ".join(known.values())}'
        )
    return known[name.strip().lower()]


def torch_adam(name: str, settings: Mapping[str, Any], parameters: Iterable[Any]) -> Any:
    """Torch's fused optimizer for a config's Adam or AdamW, which DeepSpeed would compile first.

    None if the config asks for something that only DeepSpeed's has.
    """
    options = dict(settings)
    decoupled = options.pop("adam_w_mode", True) or name == "adamw"
    corrected = options.pop("bias_correction", True)
    if name not in ("adam", "adamw") or not corrected or not options.keys() <= _ADAM_KEYS:
        return None
    options.setdefault("weight_decay", 0.0)  # DeepSpeed's default, not torch's
    if "betas" in options:
        options["betas"] = tuple(map(float, options["betas"]))
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(parameters, fused=True, **options)


def inner_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The torch optimizer inside an engine's, which holds `.state` and `.param_groups`."""
    return optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer.optimizer


@contextlib.contextmanager
def announcing_builds() -> Iterator[None]:
    build = OpBuilder.jit_load

    def announce(builder: OpBuilder, *args: Any, **kwargs: Any) -> Any:
        logger.warning(
            "DeepSpeed compiles %s for this optimizer, which the first time takes a minute", builder.name
        )
        return build(builder, *args, **kwargs)

    with replaced(OpBuilder, "jit_load", announce):
        yield


@contextlib.contextmanager
def keeping_groups(optimizer: Any) -> Iterator[None]:
    """Around the start of ZeRO, which builds Adagrad anew. DeepSpeed 0.19 gives it one group for all."""

    def start(zero: Any, stock: Callable[[Any], None]) -> None:
        stock(zero)
        zero.optimizer.param_groups = optimizer.param_groups

    with contextlib.ExitStack() as stack:
        if isinstance(optimizer, torch.optim.Adagrad):
            for kind in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
                method = functools.partialmethod(start, kind.initialize_optimizer_states)
                stack.enter_context(replaced(kind, "initialize_optimizer_states", method))
        yield


@contextlib.contextmanager
def holding_still(zero: Any, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Around a step of ZeRO, which updates whole groups: these parameters and their moments stay."""
    fragments: dict[Tensor, list[Fragment]] = {}
    for fragment in filter(None, map(master_fragment, parameters)):
        fragments.setdefault(fragment.master, []).append(fragment)
    kept: list[tuple[Tensor, Tensor]] = []

    def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for master in (master for group in optimizer.param_groups for master in group["params"]):
            state = optimizer.state.get(master, {}).values()
            moments = [value for value in state if isinstance(value, Tensor) and value.shape == master.shape]
            for fragment in fragments.get(master, ()):
                kept.extend((view, view.clone()) for view in map(fragment.within, (master, *moments)))
                fragment.values.zero_()  # or a moment that this step creates would start from the decay

    def restore(*_: Any) -> None:
        while kept:
            Tensor.copy_(*kept.pop())

    with contextlib.ExitStack() as stack:
        if fragments:
            stack.enter_context(without_shortcut(zero))
            for optimizer in filter(None, (zero.optimizer, getattr(zero, "backup_optimizer", None))):
                stack.enter_context(optimizer.register_step_pre_hook(keep))
                stack.enter_context(optimizer.register_step_post_hook(restore))
        yield


def without_shortcut(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """With DeepSpeed's CPU Adam, ZeRO-3 hands out new weights before a hook of the step could change them."""
    name = "_can_copy_back_from_cpu_adam"
    return (
        replaced(optimizer, name, lambda _: False) if hasattr(optimizer, name) else contextlib.nullcontext()
    )


class WarmupCosineLR(lr_schedules.WarmupCosineLR):
    """DeepSpeed's starts at a rate of 0, whatever "warmup_min_ratio" says."""

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < 0:
            return [rate * self.warmup_min_ratio for rate in self.org_lrs]
        return super().get_lr()


def make_scheduler(name: str, settings: Mapping[str, Any], optimizer: Any) -> Any:
    """A config's scheduler: DeepSpeed's or torch's."""
    in_torch = {
        key: kind for key, kind in vars(torch.optim.lr_scheduler).items() if hasattr(kind, "get_last_lr")
    }
    kinds = {**in_torch, **{key: getattr(lr_schedules, key) for key in lr_schedules.VALID_LR_SCHEDULES}}
    kinds["WarmupCosineLR"] = WarmupCosineLR
    if name not in kinds:
        raise ValueError(f'config: "scheduler.type" is {name!r}. The nearest is "{nearest(name, kinds)}".')
    try:
        return kinds[name](inner_optimizer(optimizer), **settings)
    except TypeError as error:
        raise ValueError(f'config: "scheduler.params" do not fit {name}: {error}') from None


def apply_rates(scheduler: Any) -> None:
    """After a scheduler's `load_state_dict`, which leaves the optimizer's rates as they were."""
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        rates = scheduler.get_last_lr()
    elif type(scheduler).__module__ in (lr_schedules.__name__, __name__):
        rates = scheduler.get_lr()
    else:
        return
    lr_schedules.update_lr(scheduler.optimizer.param_groups, rates)


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1.0) if limit > 0 else torch.ones_like(norm)


class HalfPrecisionOptimizer(FP16_UnfusedOptimizer):
    """DeepSpeed's fp32 master weights for ZeRO-0, with the loss scale applied and one norm over all ranks.

    `settle_gradients` returns that norm, from the gradients as they are.
    """

    settle_gradients: Callable[[], Tensor]

    def __init__(self, optimizer: Any, **options: Any) -> None:
        super().__init__(optimizer, **options)
        self._pairs: list[tuple[Any, Tensor]] = [(half, master) for master, (half,) in masters_of(self)]
        for _, master in self._pairs:
            master.data = master.data.contiguous()

    def initialize_optimizer_states(self) -> None:
        """Nothing: DeepSpeed takes a step with zero gradients here, which applies the weight decay."""

    @property
    def loss_scale(self) -> float:
        return self.loss_scale_config.cur_scale

    @torch.no_grad()
    def step(self, closure: None = None) -> bool:
        norm = self.settle_gradients() / self.loss_scale
        self.overflow = not bool(norm.isfinite())
        self._global_grad_norm = float("inf") if self.overflow else norm
        factor = clipping_factor(norm, self.clip_grad) / self.loss_scale
        self._update_scale(self.overflow)
        if self.overflow:
            return True
        moved = [(half, master) for half, master in self._pairs if half.grad is not None]
        for half, master in moved:
            master.grad, half.grad = half.grad.float().mul_(factor), None
        self.optimizer.step()
        for half, master in moved:
            half.data.copy_(master)
            master.grad = None
        return False
