"""DeepSpeed's engine, changed where its update is not that of one plain process."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime import engine as stock
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig, LossScaleProfile
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ds_attn._deepspeed import experts, optimizers
from ds_attn._deepspeed.gradients import StepGradients
from ds_attn._deepspeed.grid import GlobalGroups
from ds_attn._deepspeed.internals import replaced
from ds_attn._deepspeed.keys import runs_its_own_way, warn_once
from ds_attn._deepspeed.muon import Orthogonalized
from ds_attn._deepspeed.parameters import forget_masters, link_masters
from ds_attn._deepspeed.ties import Tie
from ds_attn._deepspeed.zero2_gradients import Zero2Gradients
from ds_attn._deepspeed.zero3 import ShardedWeights, intercept_collectives, parted_error
from ds_attn._deepspeed.zero3_gradients import Zero3Gradients
from ds_attn._deepspeed.zero_gradients import Bf16Gradients
from ds_attn.parallel.mesh import Mesh

_GRADIENTS_BY_ZERO_STAGE = (StepGradients, Zero2Gradients, Zero2Gradients, Zero3Gradients)
# With these, DeepSpeed's own CPU Adam does part of the offloading.
_NEEDS_CPU_ADAM = (
    "fp16_master_weights_and_gradients",
    "bf16_master_weights_and_gradients",
    "super_offload",
    "zenflow_config",
)


class ExactEngine(DeepSpeedEngine):
    mesh: Mesh
    ties: Sequence[Tie] = ()
    gradients: StepGradients | None = None  # None without an optimizer, and where DeepSpeed runs its own way
    sharded_weights: ShardedWeights | None = None

    def __init__(self, **arguments: Any) -> None:
        self._destroyed = False
        self._own_hooks: list[tuple[dict[int, Any], list[int]]] = []
        GlobalGroups.prepare_for(arguments["mpu"])
        intercept_collectives()
        super().__init__(**arguments)
        self._groups = GlobalGroups()
        if self.zero_optimization_partition_weights() and not runs_its_own_way(self.config):
            self.sharded_weights = ShardedWeights(self)

    def _broadcast_model(self) -> None:
        with contextlib.ExitStack() as stack:
            for parameter in self.module.parameters():
                if parameter.dim() == 0:  # DeepSpeed 0.19 views each as bytes, which a scalar does not allow
                    stack.enter_context(replaced(parameter, "data", parameter.data.view(1)))
            super()._broadcast_model()

    # Building the optimizer

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        forget_masters(self.module)
        earlier = {key for parameter in self.module.parameters() for key in _accumulate_hooks(parameter)}
        if self.has_moe_layers and not isinstance(client_optimizer, torch.optim.Optimizer):
            model_parameters = experts.with_expert_groups(model_parameters)
        elif (
            self.has_moe_layers and self.zero_optimization() and not hasattr(self.client_lr_scheduler, "step")
        ):
            client_optimizer.param_groups = experts.with_expert_groups(client_optimizer.param_groups)
        super()._configure_optimizer(client_optimizer, model_parameters)
        link_masters(self.optimizer)
        if isinstance(self.basic_optimizer, Orthogonalized):
            self.basic_optimizer.follow(self.optimizer)
        if not runs_its_own_way(self.config):
            is_bf16 = isinstance(self.optimizer, BF16_Optimizer)
            kind = Bf16Gradients if is_bf16 else _GRADIENTS_BY_ZERO_STAGE[self.zero_optimization_stage()]
            self.gradients = kind(self, self.ties)
            if isinstance(self.optimizer, optimizers.HalfPrecisionOptimizer):
                self.optimizer.settle_gradients = self.gradients.settle
        tables = map(_accumulate_hooks, self.module.parameters())
        self._own_hooks = [(hooks, [key for key in hooks if key not in earlier]) for hooks in tables if hooks]

    def _configure_basic_optimizer(self, model_parameters: Any) -> Any:
        name, settings, zero = self.optimizer_name(), self.optimizer_params() or {}, self._config.zero_config
        special = any(getattr(self, method)() for method in _NEEDS_CPU_ADAM) or getattr(zero, "reflow", None)
        if self.zero_use_cpu_optimizer():
            special = special or zero.offload_optimizer.ratio < 1
        if name == "muon" and not special and not runs_its_own_way(self.config):
            with replaced(self, "get_optimizer_configuration", lambda *_, **__: (None, {})):
                groups = super()._configure_basic_optimizer(model_parameters).param_groups
            return Orthogonalized(groups, settings.get("adam_w_mode", True), self.device)
        optimizer = None if special else optimizers.torch_adam(name, settings, model_parameters)
        with optimizers.announcing_builds():
            return optimizer or super()._configure_basic_optimizer(model_parameters)

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> Any:
        is_known = stock.is_zero_supported_optimizer
        is_tested = type(basic_optimizer) in (*optimizers.ELEMENTWISE, Orthogonalized)
        with replaced(stock, "is_zero_supported_optimizer", lambda one: is_tested or is_known(one)):
            return super()._do_optimizer_sanity_check(basic_optimizer)

    def zero_allow_untested_optimizer(self) -> bool:
        kind = type(self.basic_optimizer)
        allowed = super().zero_allow_untested_optimizer()
        if not allowed and kind.__module__.startswith("torch.optim"):
            raise ValueError(
                f"torch's {kind.__name__} needs whole parameters, and ZeRO cuts them. Use "
                '"zero_optimization": {"stage": 0}'
                + (', or the config\'s "Muon".' if kind.__name__ == "Muon" else ".")
            )
        return allowed

    def zero_contiguous_gradients(self) -> bool:
        # Without contiguous gradients, ZeRO averages experts over the wrong ranks.
        return self.has_moe_layers or (super().zero_contiguous_gradients() and not self.needs_no_reduction())

    def zero_reduce_scatter(self) -> bool:
        return self.has_moe_layers or super().zero_reduce_scatter()

    def needs_no_reduction(self) -> bool:
        """Whether ZeRO-1 can step from `.grad` itself. With one replica, its buckets are only copies."""
        model_dtype, accumulation_dtype = self.get_data_types()
        return (
            self.pipeline_parallelism
            and self.zero_optimization_stage() == 1
            and self.dp_world_size == 1
            and model_dtype == accumulation_dtype
            and not (self.zero_use_cpu_optimizer() or self.has_moe_layers)
        )

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        trains_experts = optimizer is None or any("moe" in group for group in optimizer.param_groups)
        is_frozen = not any(map(experts.is_trained_expert, self.module.parameters()))
        with (
            replaced(self, "has_moe_layers", self.has_moe_layers and (trains_experts or not is_frozen)),
            optimizers.keeping_groups(optimizer),
        ):
            return super()._configure_zero_optimizer(optimizer)

    def _configure_fp16_optimizer(self, optimizer: Any, low_precision_dtype: torch.dtype) -> Any:
        if runs_its_own_way(self.config):
            return super()._configure_fp16_optimizer(optimizer, low_precision_dtype)
        scaling = LossScaleConfig(
            low_precision_dtype=low_precision_dtype,
            dynamic_loss_scale=self.dynamic_loss_scale(),
            static_loss_scale=self.loss_scale(),
            dynamic_loss_args=self.dynamic_loss_scale_args(),
            profile=LossScaleProfile.FUSED,  # the profile that obeys "initial_scale_power"
            initial_dynamic_scale=self.initial_dynamic_scale(),
        )
        return optimizers.HalfPrecisionOptimizer(
            optimizer,
            loss_scale_config=scaling,
            low_precision_dtype=low_precision_dtype,
            clip_grad=self.gradient_clipping(),
        )

    def _scheduler_from_config(self, optimizer: Any) -> Any:
        if (name := self.scheduler_name()) is None:
            return None
        return optimizers.make_scheduler(name, self.scheduler_params() or {}, optimizer)

    # Passes

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Around all that the engine does. A process may hold several engines."""
        with self._groups.in_force():
            yield

    @contextlib.contextmanager
    def one_pass(self, kind: str) -> Iterator[None]:
        """Around a forward or a backward pass, in which all replicas must gather the same weights."""
        if self.sharded_weights is not None:
            self.sharded_weights.start_pass(kind)
        yield
        if self.sharded_weights is not None:
            self.sharded_weights.end_pass()

    @contextlib.contextmanager
    def recovering(self, *, discard: bool) -> Iterator[None]:
        """An exception leaves the engine ready for another try. With `discard`, the step starts over."""
        try:
            yield
            if self.sharded_weights is not None and self.sharded_weights.difference is not None:
                raise parted_error(self.sharded_weights.difference)
        except BaseException as error:
            difference = self.sharded_weights.difference if self.sharded_weights is not None else None
            for timer in self.timers.timers.values():
                timer.started_ = False
            if self.sharded_weights is not None:
                self.sharded_weights.recover()
            if discard or difference is not None:
                self.discard_step()
            if difference is not None and difference not in str(error):  # it has computed on empty weights
                raise parted_error(difference) from error
            raise

    def discard_step(self) -> None:
        self._drop_gradients()
        self.micro_steps -= self.micro_steps % self.gradient_accumulation_steps()
        self.losses, self._unmanaged_backward_count = None, 0

    def zero_grad(self) -> None:
        is_mid_step = self.micro_steps % self.gradient_accumulation_steps() and not self._running_engine_step
        if is_mid_step and self.gradients is not None and self.gradients.has_taken_some():
            warn_once(
                "engine.zero_grad() drops the gradients of this step's earlier micro-batches. engine.step() "
                "clears gradients when it is time, so a training loop needs no such call."
            )
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        if self.gradients is None:
            super().zero_grad()
        else:  # DeepSpeed's `zero_grad` would leave what ZeRO has already taken
            self.gradients.discard()

    def run_users_hooks_first(self) -> None:
        """ZeRO's hooks take the gradient away, so a hook that was added after them would find none."""
        for hooks, own in self._own_hooks:
            if len(hooks) > len(own):
                for key in own:
                    if key in hooks:
                        hooks[key] = hooks.pop(key)

    def with_loss_scale(self, loss: Tensor) -> Tensor:
        if isinstance(self.optimizer, optimizers.HalfPrecisionOptimizer):
            return loss.float() * self.optimizer.loss_scale
        with replaced(self, "_manual_backward_expected", False):
            return DeepSpeedEngine.scale(self, loss)

    def scale(self, loss: Tensor) -> Tensor:
        self._manual_backward_expected = True
        return self.with_loss_scale(loss)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        if isinstance(self.optimizer, optimizers.HalfPrecisionOptimizer) and loss.requires_grad:
            # Without ZeRO, DeepSpeed divides the gradients by the loss scale but never multiplies by it.
            scale = self.optimizer.loss_scale
            loss = loss.float().clone()
            loss.register_hook(lambda gradient: gradient * scale)
        return super().backward(loss, retain_graph, scale_wrt_gas)

    def _backward_prologue(self) -> None:
        if self.sharded_weights is not None:  # for `loss.backward()`, which bypasses the engine's
            self.sharded_weights.start_pass("backward")
        super()._backward_prologue()

    def _backward_epilogue(self) -> None:
        with self.in_charge(), self.recovering(discard=True), self.one_pass("backward"):
            super()._backward_epilogue()

    # The step

    def _get_gradients_for_reduction(self) -> tuple[list[Any], dict[str, list[Any]]]:
        outside = [] if self.gradients is None else self.gradients.before_averaging()
        shared, of_experts = super()._get_gradients_for_reduction()
        return shared + outside, of_experts

    def clip_fp32_gradients(self) -> Any:
        if self.gradients is None:
            return super().clip_fp32_gradients()
        self._global_grad_norm = self.gradients.settle()
        if self.gradient_clipping() > 0:
            factor = optimizers.clipping_factor(self._global_grad_norm, self.gradient_clipping())
            for parameter in self.gradients.trained():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        return self._global_grad_norm  # newer versions store what this returns

    def around_update(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _take_model_step(self, lr_kwargs: Any) -> None:
        is_unwrapped = self.optimizer is self.basic_optimizer
        if is_unwrapped and self.gradients is not None and self.gradient_clipping() == 0:
            self.clip_fp32_gradients()  # it also settles the gradients, but DeepSpeed calls it only to clip
        # Given no metric, DeepSpeed would pass this scheduler the batch size. Its owner steps it instead.
        no_metric = isinstance(self.lr_scheduler, ReduceLROnPlateau) and not lr_kwargs
        with self.around_update(), replaced(self, "lr_scheduler", None if no_metric else self.lr_scheduler):
            super()._take_model_step(lr_kwargs)

    # Batch sizes

    def set_train_batch_size(self, train_batch_size: int) -> None:
        before = self.gradient_accumulation_steps()
        after = train_batch_size // (self.train_micro_batch_size_per_gpu() * self.dp_world_size)
        counts = self.managed_gradient_accumulation() and self._is_gradient_accumulation_boundary is None
        if after < 1:
            raise ValueError(f"a batch of {train_batch_size} leaves a replica without a micro-batch")
        if counts and after != before and self.micro_steps % before:
            raise ValueError(
                f"the batch size cannot change after {self.micro_steps % before} of a step's {before} "
                "micro-batches, whose gradients are already divided. Change it after the step."
            )
        super().set_train_batch_size(train_batch_size)
        if counts and after != before:
            self.micro_steps += -self.micro_steps % after  # a step ends whenever this count divides

    def report_batch_size(self, samples: int) -> None:
        """Change what `train_batch_size()` says, and nothing else."""
        self._config.train_batch_size = samples

    def destroy(self) -> None:
        # The model may go on to another engine, whose links to it a second call, from `__del__`, would cut.
        if self._destroyed:
            return
        self._destroyed = True
        for hooks, own in self._own_hooks:
            for key in own:
                hooks.pop(key, None)
        for handle in self.gradients.hooks if self.gradients is not None else ():
            handle.remove()
        if self.sharded_weights is not None:
            self.sharded_weights.close()
        super().destroy()
        # DeepSpeed 0.19 leaves these on the model, which then keeps the engine and its optimizer alive.
        for handle in filter(None, (self.module_forward_pre_hook, self.module_forward_post_hook)):
            handle.remove()
        for parameter in self.module.parameters():
            if hasattr(parameter, "_z3_optimizer") and parameter._z3_optimizer is self.optimizer:
                parameter._z3_optimizer = None
        if hasattr(self.optimizer, "unregister_grad_acc_post_hooks"):
            self.optimizer.unregister_grad_acc_post_hooks()
        forget_masters(self.module)
        experts.forget_groups(self.module)
        GlobalGroups.release(self.mpu)


def _accumulate_hooks(parameter: Tensor) -> dict[int, Any]:
    return parameter._post_accumulate_grad_hooks or {}
