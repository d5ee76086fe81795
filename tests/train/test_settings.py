"""Flags, the config that they complete, and a rank's environment."""

import pytest

from ds_attn.checkpoints.folder import Position
from ds_attn.errors import UsageError, require
from ds_attn.train import config as configs
from ds_attn.train import inputs
from tests.train.runs import parse

TOTAL, MICRO, ACCUMULATION = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


@pytest.mark.parametrize(
    ("config", "flags", "sizes"),
    [
        ({}, [], (32, 4, 4)),
        ({TOTAL: "auto", MICRO: "auto", ACCUMULATION: "auto"}, ["--model", "m"], (16, 1, 8)),
        ({MICRO: 3}, [], (6, 3, 1)),
        ({TOTAL: 12}, [], (12, 6, 1)),
        ({TOTAL: 12, MICRO: 2}, [], (12, 2, 3)),
        ({TOTAL: 12, ACCUMULATION: 2}, [], (12, 3, 2)),
        ({TOTAL: 12, MICRO: 2}, ["--micro-batch-size", 1], (12, 1, 6)),
        ({TOTAL: 12, MICRO: 2, ACCUMULATION: 3}, ["--accumulation-steps", 5], (20, 2, 5)),
    ],
)
def test_batch_sizes_on_two_replicas(config, flags, sizes):
    configs.settle_batch(config, parse(*flags), ranks=2)
    assert (config[TOTAL], config[MICRO], config[ACCUMULATION]) == sizes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pipeline": {"stages": 3}}, "has 2 ranks, and needs a multiple of 3"),
        ({TOTAL: 7}, '"train_batch_size" is 7'),
        ({MICRO: "4"}, "must be a whole number"),
    ],
)
def test_sizes_that_do_not_fit_are_named(config, message):
    with pytest.raises(UsageError, match=message):
        configs.settle_batch(config, parse(), ranks=2)


def test_steps_and_the_learning_rate():
    def steps(*flags, start=None):
        return configs.count_steps({TOTAL: 8}, parse(*flags), 100, start or Position())

    assert (steps(), steps("--data", "d"), steps("--epochs", 2), steps("--steps", 3)) == (120, 13, 25, 3)
    assert steps("--data", "d", start=Position(step=3, rows=60)) == 8

    config = {"optimizer": {"params": {"lr": 0.5}}, "scheduler": {"params": {"warmup_max_lr": 0.5}}}
    configs.settle_optimizer(config, parse("--learning-rate", 0.1), hidden_size=8, steps=10)
    assert config["optimizer"]["params"]["lr"] == config["scheduler"]["params"]["warmup_max_lr"] == 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-rank", 4], "--lora-rank needs --model"),
        (["--model", "m", "--merge-lora"], "--merge-lora needs --lora-rank"),
        (["--model", "m", "--layers", 2], "cannot go with --model"),
        (["--beta", 0.2], "--beta needs --objective dpo"),
        (["--objective", "dpo"], "needs --data"),
        (["--data", "a", "b", "--weights", 2], "--weights has 1 numbers, and --data has 2"),
        (["--steps", 1, "--epochs", 1], "not both"),
        (["--resume"], "needs --output"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(*flags)


def test_the_default_model_has_heads_of_64():
    model, _ = inputs.read_model(parse())
    assert model["hidden_size"] == 64 * model["num_attention_heads"]


def test_an_unsupported_model_is_named_before_the_data_is_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 8}')
    with pytest.raises(UsageError, match=r"--model: .*gpt2"):
        inputs.read_model(parse("--model", tmp_path))


def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"`pip install pyarrow`, or `pip install '\.\[finetune\]'`"):
        require("pyarrow.parquet", "Reading Parquet")


def test_a_decoupled_checkpoint_writer_is_refused_by_name(tmp_path):
    (file := tmp_path / "config.json").write_text(
        '{"checkpoint": {"writer": {"type": "fast", "decoupled": true}}}'
    )
    with pytest.raises(UsageError, match=r"checkpoint\.writer\.decoupled"):
        configs.deepspeed_config(parse("--deepspeed_config", file))
