import json

import pytest
import torch

from ds_attn.cli import main
from ds_attn.cli.bench.training_cases import TRAINING_CASES
from ds_attn.config.deepspeed_json import load_config
from ds_attn.config.section import parse_section
from ds_attn.models import Lora, read_architecture
from ds_attn.pipeline.schedules import Schedule
from ds_attn.planning import search
from ds_attn.planning.footprints import Model
from ds_attn.planning.memory import memory_of_stages
from ds_attn.planning.settings import GIB, Cards, Recompute, Setting, Work
from ds_attn.planning.speed import speed_of
from ds_attn.train import config as configs
from ds_attn.train import fitting
from ds_attn.train.loop import Run
from tests.train.runs import TINY, metric, parse, train_on

LLAMA_8B = TRAINING_CASES["8b-lora"].model
H100 = Cards(1, 80 * GIB, 128 * GIB)


def model_of(config, lora=None):
    return Model.of(read_architecture(config), lora)


def test_a_stage_s_state_is_what_zero_leaves_of_it():
    model = model_of(LLAMA_8B)
    assert model.elements() == 8_030_261_248
    work, cards = Work(model, row_length=2, rows_per_step=128), Cards(64, 80 * GIB, 0)
    for zero, bytes_a_parameter in {1: 4 + 12 / 64, 2: 2 + 16 / 64, 3: 16 / 64}.items():
        (stage,) = memory_of_stages(Setting(work, cards, Schedule("1f1b", 1, 1), zero=zero))
        buffers = stage.card - bytes_a_parameter * model.elements()  # a bucket, and copies of the head
        assert 1e9 < buffers < 6e9


def test_earlier_stages_hold_more_micro_batches_and_1f1b_idles_as_its_formula_says():
    even = LLAMA_8B | {"vocab_size": 8}
    setting = Setting(Work(model_of(even, Lora()), 4096, 8), Cards(4, 80 * GIB, 0), Schedule("1f1b", 4, 1))
    peaks = torch.tensor([stage.card for stage in memory_of_stages(setting)])
    one_micro_batch = 8 * 4096 * 2 * (4 * 4096 + 6144 + 4096 + 2 * 14336)
    assert (-peaks.diff()).tolist() == pytest.approx([one_micro_batch] * 3, rel=0.03)
    assert speed_of(setting).idle == pytest.approx(3 / (8 + 3), abs=0.01)


def test_longer_rows_turn_on_more_of_the_keys_for_long_documents():
    model = model_of(LLAMA_8B, Lora())

    def keys(length):
        config = search.plans_for(Work(model, length, 8), H100)[0].setting.applied_to({})
        return {key for section in config.values() if isinstance(section, dict) for key in section}

    assert keys(4096) == {"stage", "stages", "schedule"}
    assert keys(32768) - keys(4096) == {"activation_checkpoint_interval", "keep_attention", "tile_tokens"}
    assert "cpu_checkpointing" in keys(262144)


def test_inputs_on_the_host_take_what_torch_pins_for_them():
    def host_gib(length):
        work = Work(model_of(LLAMA_8B, Lora()), length, 1)
        setting = Setting(work, H100, Schedule("1f1b", 1, 1), recompute=Recompute.ALL_FROM_HOST)
        return memory_of_stages(setting)[0].host / GIB

    assert [host_gib(length) for length in (2**18, 2**18 + 1)] == [64, 128]


def plan(tmp_path, model, *flags):
    (tmp_path / "config.json").write_text(json.dumps(model))
    return main(["plan", "--model", str(tmp_path), "--output", str(tmp_path / "plan.json"), *map(str, flags)])


def test_the_command_writes_a_config_for_that_many_cards_and_replaces_no_other(tmp_path, capsys):
    assert plan(tmp_path, LLAMA_8B, "--num_gpus", 4, "--gpu-memory", 48) == 0
    assert "GiB of each stage" in capsys.readouterr().out
    config = load_config(tmp_path / "plan.json")
    parse_section(config["ds_attn"])
    assert configs.choose_ranks(config, parse(), gpus=4) == 4 and config["train_batch_size"] == 16

    assert plan(tmp_path, LLAMA_8B, "--num_gpus", 2, "--lora-rank", 8) == 1
    assert "--overwrite" in capsys.readouterr().err and load_config(tmp_path / "plan.json") == config


def test_if_nothing_fits_each_change_that_it_names_does(tmp_path, capsys):
    small = ["--gpu-memory", 40, "--host-memory", 32, "--overwrite"]
    assert plan(tmp_path, LLAMA_8B, *small) == 1 and not (tmp_path / "plan.json").exists()
    assert "would: 8 such cards; LoRA; 136 GiB of host memory for each card." in capsys.readouterr().err
    for change in (["--num_gpus", 8], ["--lora-rank", 16], ["--host-memory", 136]):
        assert plan(tmp_path, LLAMA_8B, *small, *change) == 0
    assert plan(tmp_path, LLAMA_8B, "--num_gpus", 4, "--stages", 3) == 1
    assert "4 cards cannot be divided into 3 stages" in capsys.readouterr().err


def pretend_cards():
    """With room for the workspaces and a megabyte: the default's activations do not fit."""
    fitting.cards_of = lambda job: Cards(job.size, 1.5 * GIB + (2**27 + 2**20) / 0.94, GIB)


def run_out_of_memory():
    def step(run, batch):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    Run._step = step


@pytest.mark.distributed
def test_the_trainer_takes_a_plan_only_where_it_must_and_points_to_it_when_out_of_memory(tmp_path):
    flags = [*TINY, "--layers", 8, "--steps", 2, "--held-out", 0, "--keep-checkpoints", 0, "--output"]
    said = train_on(2, *flags, tmp_path / "short", fault=pretend_cards)
    assert "would not fit" not in said
    said = train_on(2, *flags, tmp_path / "planned", "--seq-len", 256, fault=pretend_cards)
    assert "would not fit" in said and "recomputation" in said
    train_on(2, *flags, tmp_path / "plain", "--seq-len", 256)
    assert metric(tmp_path / "planned", "loss") == pytest.approx(metric(tmp_path / "plain", "loss"), rel=1e-5)

    said = train_on(1, *flags, tmp_path / "full", "--stages", 1, fault=run_out_of_memory, status=1)
    command = "plan --layers 8 --hidden-size 16 --heads 2 --seq-len 32 --num_gpus 1"
    assert f"CUDA out of memory.\n`ds-attn {command}` finds settings" in said
    assert main([*command.split(), "--output", str(tmp_path / "plan.json")]) == 0
