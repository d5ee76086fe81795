"""Takes the averaged gradients of ZeRO-1 and ZeRO-2 to the optimizer, one group at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ds_attn.backends.cards import runs_kernels


class FlatUpdate:
    """ZeRO flattens a group's gradient, converts that copy to fp32, clips it, and has the optimizer step.

    For torch's fused Adam one kernel does all of that, in half the time and with no copy. ZeRO then gets
    a stand-in, and the optimizer's step finds no gradient.
    """

    def __init__(self, zero: Any) -> None:
        self._zero, self._unscale = zero, zero.unscale_and_clip_grads
        self._updated: Tensor | None = None
        zero._get_preflattened_grad_partition = self._flat_gradient
        zero.unscale_and_clip_grads = self._unscale_or_drop
        self._make_views, zero._update_model_bit16_weights = (
            zero._update_model_bit16_weights,
            self._keep_views,
        )
        self._addresses: dict[int, list[int]] = {}

    def _keep_views(self, index: int) -> None:
        """After each step ZeRO makes the parameters views of its buffer anew, while the card waits."""
        tensors = self._zero.bit16_groups_flat[index], *self._zero.bit16_groups[index]
        if [tensor.data_ptr() for tensor in tensors] != self._addresses.get(index):
            self._make_views(index)
            self._addresses[index] = [tensor.data_ptr() for tensor in tensors]

    def _flat_gradient(self, index: int) -> Tensor:
        master, pieces = (
            self._zero.single_partition_of_fp32_groups[index],
            self._zero.averaged_gradients[index],
        )
        flat = getattr(pieces, "flat_partition", None)
        if self._update_directly(index, master, pieces if flat is None else [flat]):
            self._updated = master
            return master.new_empty(1).expand_as(master)
        if flat is not None:
            return flat.view(-1)
        flat, sizes = torch.empty_like(master, requires_grad=False), [piece.numel() for piece in pieces]
        *views, padding = flat.split([*sizes, len(flat) - sum(sizes)])
        torch._foreach_copy_(views, [piece.detach().reshape(-1) for piece in pieces])
        padding.zero_()
        return flat

    def _unscale_or_drop(self, gradients: list[Tensor], norm: Tensor | None) -> None:
        if self._updated is None:
            self._unscale(gradients, norm)
        else:
            self._updated.grad, self._updated = None, None

    def _update_directly(self, index: int, master: Tensor, pieces: list[Tensor]) -> bool:
        zero, optimizer = self._zero, self._zero.optimizer
        group, state = optimizer.param_groups[index], optimizer.state.get(master)
        norm = zero.scaled_global_norm() if zero.compute_grad_norm else None
        if (
            not runs_kernels(master)
            or not _is_plain_adam(optimizer, group)
            or zero.torch_autocast_gradscaler
            or not state  # the optimizer makes it in its first step
            or {master.dtype, state["exp_avg"].dtype, state["exp_avg_sq"].dtype} != {torch.float32}
            or (norm is not None and not norm.isfinite())
            or not (pieces := [piece for piece in pieces if piece.numel()])
            or not all(piece.dtype == pieces[0].dtype and piece.is_contiguous() for piece in pieces)
        ):
            return False
        from ds_attn._deepspeed import adam_kernel  # it needs Triton

        self._unscale([factor := torch.ones(1, device="cpu")], norm)
        step, rate = float(state["step"]) + 1, float(group["lr"])
        first, second = map(float, group["betas"])
        decay, is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]
        rates = adam_kernel.Rates(
            gradient_factor=float(factor),
            coupled_decay=0.0 if is_decoupled else decay,
            decoupled_decay=rate * decay if is_decoupled else 0.0,
            first_rate=1 - first,
            second_rate=1 - second,
            second_correction=(1 - second**step) ** -0.5,
            eps=group["eps"],
            step_size=rate / (1 - first**step),
        )
        adam_kernel.update(master.detach(), state["exp_avg"], state["exp_avg_sq"], pieces, rates)
        state["step"] += 1
        return True


def _is_plain_adam(optimizer: Any, group: dict[str, Any]) -> bool:
    """With nothing around its step that could look at the gradient or change it."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and bool(group["fused"])
        and not (group["amsgrad"] or group["maximize"])
        and ("step" not in vars(optimizer) or hasattr(optimizer.step, "_wrapped_by_lr_sched"))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )
