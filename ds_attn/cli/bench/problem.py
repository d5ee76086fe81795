"""The random tensors of a case, and the fp32 result that every contender must match."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ds_attn.cli.bench.cases import Case

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_QUERIES_AT_ONCE = 2048
_TOKENS_PER_ERROR = 64  # Errors are taken over runs of tokens, so that one wrong tile cannot hide in a mean.
_NEGLIGIBLE = 1e-3  # Stands in for the size of a result that is exactly zero.


class WrongResultError(Exception):
    pass


class Problem:
    """`q`, `k`, `v` and `dout` are `[*case.token_shape, heads, dim]`."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(heads: int) -> Tensor:
            shape = (*case.token_shape, heads, case.head_dim)
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        self.case = case
        self.device = device
        self.inputs = tuple(draw(n).requires_grad_() for n in (case.heads, case.kv_heads, case.kv_heads))
        self.dout = draw(case.heads)

    def backward(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, self.inputs, self.dout)

    def check(self, attend: Attend) -> float:
        """Runs `attend` and returns its worst relative error; raises if that is more than rounding."""
        out = attend(*self.inputs)
        results = (out.detach(), *self.backward(out))
        tolerance = max(4 * torch.finfo(out.dtype).eps, 2e-3)
        worst = 0.0
        for index, (name, result) in enumerate(zip(("out", "dq", "dk", "dv"), results, strict=True)):
            if not result.isfinite().all():
                raise WrongResultError(f"{name} is not finite")
            for kv_head, expected in self._expected.items():
                error = _relative_error(self._heads_of(result, kv_head), expected[index])
                if error > tolerance:
                    raise WrongResultError(f"{name} is off by {error:.2g}; rounding explains {tolerance:.2g}")
                worst = max(worst, error)
        return worst

    @cached_property
    def _expected(self) -> dict[int, tuple[Tensor, ...]]:
        """Every token of the first and the last key head, and of their query heads."""
        return {kv_head: self._attend_in_fp32(kv_head) for kv_head in {0, self.case.kv_heads - 1}}

    def _heads_of(self, tensor: Tensor, kv_head: int) -> Tensor:
        """The heads that go with one key head, as fp32 `[heads, tokens, dim]`."""
        heads = tensor.detach().unflatten(-2, (self.case.kv_heads, -1)).select(-3, kv_head)
        return heads.flatten(0, -3).transpose(0, 1).float()

    def _attend_in_fp32(self, kv_head: int) -> tuple[Tensor, ...]:
        case = self.case
        q, k, v, dout = (self._heads_of(tensor, kv_head) for tensor in (*self.inputs, self.dout))
        out, dq, dk, dv = (torch.zeros_like(tensor) for tensor in (q, q, k, v))
        heads = torch.arange(kv_head * len(q), (kv_head + 1) * len(q), device=self.device)[:, None, None]
        positions = torch.arange(max(case.lengths), dtype=torch.int32, device=self.device)
        start = 0
        for length in case.lengths:
            first_key, end_key = case.key_range(length)
            for low in range(0, length, _QUERIES_AT_ONCE):
                high = min(low + _QUERIES_AT_ONCE, length)
                first, end = first_key[low], end_key[high - 1]
                queries, keys = slice(start + low, start + high), slice(start + first, start + end)
                parts = [part.requires_grad_() for part in (q[:, queries], k[:, keys], v[:, keys])]
                visible = case.visible(heads, positions[low:high, None], positions[first:end])
                scores = parts[0] * case.head_dim**-0.5 @ parts[1].mT
                result = torch.where(visible, scores, -torch.inf).softmax(-1) @ parts[2]
                grads = torch.autograd.grad(result, parts, dout[:, queries])
                out[:, queries], dq[:, queries] = result.detach(), grads[0]
                dk[:, keys] += grads[1]
                dv[:, keys] += grads[2]
            start += length
        return out, dq, dk, dv


def _relative_error(result: Tensor, expected: Tensor) -> float:
    def root_mean_squares(tensor: Tensor) -> Tensor:
        per_token = tensor.square().mean(-1)
        return torch.nn.functional.avg_pool1d(per_token, _TOKENS_PER_ERROR, ceil_mode=True).sqrt()

    return (root_mean_squares(result - expected) / (root_mean_squares(expected) + _NEGLIGIBLE)).max().item()
