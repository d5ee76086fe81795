"""Checkpointed inputs on their way to the host and back."""

import pytest
import torch

import ds_attn
from ds_attn.runtime.checkpointing import CheckpointSettings

pytestmark = pytest.mark.gpu
LAYERS, SIZE = 12, 2**24


def step(section, change):
    """The input's gradient over two micro-batches in flight, and the peak of memory in inputs."""
    settings = CheckpointSettings(section, None, False)
    start = torch.linspace(-1, 1, SIZE, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before, losses = torch.cuda.memory_allocated(), []
    with settings.in_force():
        for factor in (1, 2):
            hidden = start * factor
            for _ in range(LAYERS):
                hidden = ds_attn.checkpoint(lambda x: change(x).sin(), hidden)
            losses.append(hidden.sum())
    for loss in losses:
        loss.backward()
    settings.store.end_step()
    return start.grad, (torch.cuda.max_memory_allocated() - before) / (4 * SIZE)


@pytest.mark.parametrize("change", [lambda x: x * 1.1, lambda x: x.mul_(1.1)], ids=["plain", "in place"])
def test_offloaded_inputs_give_the_same_bits_in_bounded_memory(change):
    want, kept = step({}, change)
    got, offloaded = step({"cpu_checkpointing": True}, change)
    assert torch.equal(got, want)
    assert offloaded < LAYERS < 2 * LAYERS <= kept
