import pytest
import torch
from torch import nn

import ds_attn
from tests.own_layers import TIED
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.runs import assert_exact, start, train_step

ROWS = [0, 1, 2, 5, 9]  # ZeRO-3 cuts row 5 of 11 in two
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.5}}}


@pytest.mark.parametrize(
    "rows",
    [
        [0, 2],
        (0, -3),
        {0, 2},
        range(0, 3, 2),
        slice(0, 3, 2),
        torch.tensor([2, 0]),
        torch.tensor([1, 0, 1, 0, 0]).bool(),
    ],
)
def test_rows_stay_under_any_torch_optimizer(rows):
    weight = nn.Parameter(torch.randn(5, 3))
    before = weight.detach().clone()
    ds_attn.freeze_rows(weight, rows)
    ds_attn.freeze_rows(weight, [4])
    ds_attn.freeze_rows(weight, [])
    optimizer = torch.optim.AdamW([weight], weight_decay=0.5)
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
    assert (weight == before).all(1).tolist() == [True, False, True, False, True]
    assert weight.grad[:, 0].tolist() == [0, 2, 0, 2, 0]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([5], ValueError, "rows holds 5, but param has 5 rows"),
        (3, TypeError, r"range\(3\)"),
        ([0.5], TypeError, "whole numbers"),
        ([True, False], ValueError, r"mask of shape \[2\]"),
    ],
)
def test_bad_rows_are_named(rows, error, message):
    with pytest.raises(error, match=message):
        ds_attn.freeze_rows(nn.Parameter(torch.ones(5, 3)), rows)


def freeze_some(model):
    for name, parameter in model.named_parameters():
        if "embed" in name or ".up." in name:  # matrices and vectors
            ds_attn.freeze_rows(parameter, ROWS)


def train_and_resume(run, folder):
    engine = start(run)
    before = whole_weights(engine.module)
    train_step(run, engine, 0)
    engine.save_checkpoint(folder)
    engine = start(run)
    engine.load_checkpoint(folder)
    for step in (1, 2):
        train_step(run, engine, step)
    for name, weight in whole_weights(engine.module).items():
        same = (weight == before[name]).reshape(len(weight), -1)
        frozen = ROWS if "embed" in name or ".up." in name else []
        assert (
            same.all(1).nonzero().flatten().tolist() == same.any(1).nonzero().flatten().tolist() == frozen
        ), name


@pytest.mark.distributed
@pytest.mark.parametrize(
    "modes",
    [
        {"zero": 0, "precision": "fp16", "replicas": 1, "before": freeze_some},
        {"zero": 1, "precision": "bf16", "after": freeze_some},
        {"zero": 2, "offload": True, "stages": 1, "before": freeze_some},
        {"zero": 3, "precision": "bf16", "after": freeze_some},
        {"zero": 3, "offload": True, "stages": 0, "before": freeze_some},
    ],
)
def test_rows_keep_their_bits_through_decay_sharding_and_resume(modes, tmp_path):
    tuning = {"zero_optimization": {"round_robin_gradients": modes["zero"] == 2}}
    run = TIED.but(**{"replicas": 2, "config": ADAMW | tuning, **modes})
    run_ranks(run.world_size, train_and_resume, run, tmp_path)


@pytest.mark.distributed
def test_frozen_rows_count_in_no_norm():
    assert_exact(TIED.but(zero=3, replicas=2, clip=0.1, before=freeze_some))
