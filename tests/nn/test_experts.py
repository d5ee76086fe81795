import pytest
import torch
import torch.nn.functional as F

from ds_attn.nn.experts import mix_experts
from tests.sgd import update_error

TOKENS, EXPERTS, WIDTH, INNER = 37, 6, 32, 16


def token_by_token(hidden, chosen, shares, gate_up, down):
    gate, up = torch.einsum("tcow,tw->tco", gate_up[chosen], hidden).chunk(2, -1)
    return torch.einsum("tcwi,tci,tc->tw", down[chosen], F.silu(gate) * up, shares)


def results(mix, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (TOKENS, WIDTH), (TOKENS, 2), (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    drawn = (torch.randn(shape, generator=generator).bfloat16() / 4 for shape in shapes)
    hidden, *others = tensors = [tensor.to(device, dtype).requires_grad_() for tensor in drawn]
    used = torch.tensor([1, 2, 4])  # the first, the last and one between get no token
    chosen = used[torch.rand(TOKENS, len(used), generator=generator).argsort()[:, :2]].to(device)
    out = mix(hidden, chosen, *others)
    found = out.detach(), *torch.autograd.grad(out.sin().sum(), tensors)
    return {index: tensor.double().cpu() for index, tensor in enumerate(found)}


def test_output_and_gradients_are_those_of_each_token_s_own_experts():
    assert update_error(results(mix_experts, torch.float32), results(token_by_token, torch.float64)) < 1e-5


@pytest.mark.gpu
def test_half_precision_is_as_accurate_as_token_by_token():
    want = results(token_by_token, torch.float64)
    got, plain = (results(mix, torch.bfloat16, "cuda") for mix in (mix_experts, token_by_token))
    assert update_error(got, want) <= 2 * update_error(plain, want)
