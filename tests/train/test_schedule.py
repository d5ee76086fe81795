"""The trainer's choice of a schedule, and its report of idle time."""

import pytest

from ds_attn.train.inputs import read_model
from ds_attn.train.schedule import settle_schedule
from tests.train.runs import TINY, metric, parse, train_on, write_data

FORMAT_1 = {"stage_boundaries": [0, 3, 18]}
IN_A_V = {"schedule": "zbv", "stage_boundaries": [0, 2, 4, 6, 18], "chunk_stages": [0, 1, 1, 0]}


def settled(saved=None, stages=2, zero=1, interval=0, shares_a_card=False, **section):
    config = {
        "gradient_accumulation_steps": 4,
        "zero_optimization": {"stage": zero},
        "pipeline": {"stages": stages, "activation_checkpoint_interval": interval},
        "ds_attn": {"schedule": "auto"} | section,
    }
    args = parse("--layers", 8)
    settle_schedule(config, read_model(args)[1], saved, shares_a_card)
    return config["ds_attn"]["schedule"], config["ds_attn"].get("boundaries")


@pytest.mark.parametrize(
    ("changes", "want"),
    [
        ({}, ("zbv", None)),
        ({"stages": 1}, ("1f1b", None)),
        ({"shares_a_card": True}, ("1f1b", None)),
        ({"shares_a_card": True, "saved": IN_A_V}, ("zbv", [0, 2, 4, 6, 18])),
        ({"zero": 3}, ("interleaved", None)),
        ({"interval": 2}, ("interleaved", None)),
        ({"schedule": "zero_bubble"}, ("zero_bubble", None)),
        ({"saved": FORMAT_1}, ("1f1b", [0, 3, 18])),
        ({"saved": FORMAT_1, "schedule": "1f1b"}, ("1f1b", [0, 3, 18])),
        ({"saved": FORMAT_1, "schedule": "zbv"}, ("zbv", None)),
        ({"saved": FORMAT_1, "boundaries": [0, 9, 18]}, ("1f1b", [0, 9, 18])),
        ({"saved": IN_A_V, "interval": 2}, ("zbv", [0, 2, 4, 6, 18])),
        ({"saved": IN_A_V, "zero": 3}, ("interleaved", None)),
        ({"saved": IN_A_V, "stages": 1}, ("1f1b", None)),
        ({"boundaries": [0, 9, 18]}, ("zero_bubble", [0, 9, 18])),
    ],
)
def test_auto_takes_the_best_that_fits_or_the_checkpoint_s(changes, want):
    assert settled(**changes) == want


@pytest.mark.distributed
def test_each_stage_s_idle_share_is_shown_and_recorded(tmp_path):
    flags = ["--data", write_data(tmp_path / "data.jsonl"), "--steps", 2, "--keep-checkpoints", 0]
    said = train_on(2, *TINY, *flags, "--output", tmp_path / "run")
    shares = [metric(tmp_path / "run", f"idle_stage_{stage}")[2] for stage in (0, 1)]
    assert all(0 < share < 1 for share in shares)
    assert f"stage 0 {shares[0]:.0%}, stage 1 {shares[1]:.0%}" in said
