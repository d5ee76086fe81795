"""Our kernel for Adam under ZeRO against torch's own: on the GPU, or through Triton's interpreter."""

from unittest import mock

import pytest
import torch

import ds_attn
from ds_attn._deepspeed import adam_kernel, flat_update
from tests.decoder_runs import DECODER, decoder
from tests.ranks import run_ranks
from tests.runs import build, train
from tests.sgd import update_error

ON_GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] * ON_GPU
RUN = DECODER.but(specs=decoder(16, 2, 1, 1), stages=1, replicas=2, zero=1, steps=3, accumulation=1)
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}  # a large eps shows the scale


@pytest.mark.parametrize("sizes", [(8, 40000, 16), (3, 17000, 1, 64)])
def test_the_kernel_takes_pieces_wherever_they_lie(sizes):
    torch.manual_seed(0)
    device = "cuda" if ON_GPU else "cpu"
    pieces = [torch.randn(size, device=device).half() for size in sizes][::-1]
    weights = torch.randn(sum(sizes) + 5, device=device)
    want = torch.nn.Parameter(weights[:-5].clone())
    want.grad = torch.cat(pieces).float() / 4
    torch.optim.AdamW([want], **SETTINGS).step()
    state, padding = [weights, torch.zeros_like(weights), torch.zeros_like(weights)], weights[-5:].clone()
    adam_kernel.update(*state, pieces, adam_kernel.Rates(1 / 4, 0, 0.001, 0.2, 0.1, 0.1**-0.5, 1e-3, 0.05))
    torch.testing.assert_close(weights, torch.cat([want.detach(), padding]), rtol=1e-6, atol=1e-7)


def both_ways(run, kind, hooked):
    results = []
    for is_direct in (False, True):
        model, seen = build(run), []
        groups = [[p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False)]
        optimizer = kind([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], **SETTINGS, fused=True)
        if hooked:
            optimizer.register_step_pre_hook(
                lambda own, *_, to=seen: to.append(own.param_groups[0]["params"][0].grad)
            )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        config = {key: value for key, value in run.json().items() if key != "optimizer"}
        engine = ds_attn.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
        with (
            mock.patch.object(flat_update, "runs_kernels", lambda _, answer=is_direct: answer),
            mock.patch.object(adam_kernel, "update", side_effect=adam_kernel.update) as launches,
        ):
            updates = train(run, engine)[0]
        assert launches.call_count == 2 * (run.steps - 1) * (is_direct and not hooked)
        assert all(gradient is not None for gradient in seen)
        assert [int(state["step"]) for state in optimizer.state.values()] == [run.steps] * 2
        results.append(updates)
    return update_error(*results)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("run", "kind", "hooked"),
    [
        (RUN.but(clip=0.1), torch.optim.AdamW, False),
        (RUN.but(zero=2), torch.optim.Adam, False),
        (RUN.but(replicas=1, precision="fp16", steps=2), torch.optim.AdamW, False),
        (RUN.but(replicas=1), torch.optim.AdamW, True),
    ],
)
def test_steps_are_those_of_torch_s_adam(run, kind, hooked):
    errors = run_ranks(run.world_size, both_ways, run, kind, hooked, gpu=ON_GPU)
    assert max(errors) < (1e-5 if run.precision == "fp32" else 2**-10)
