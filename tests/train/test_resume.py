"""Runs that are interrupted end where unbroken runs do."""

import functools
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ds_attn._deepspeed import engine_state
from ds_attn.checkpoints import writing
from ds_attn.checkpoints.folder import Checkpoint, list_checkpoints
from ds_attn.cli import main
from ds_attn.data.tokens import ByteTokenizer
from ds_attn.train.config import settle_batch
from ds_attn.train.loop import Run
from tests.models.tiny import save_tiny
from tests.ranks import RankFailure
from tests.train.runs import (
    SMALL_BATCH,
    TINY,
    assert_same_weights,
    checkpoint_names,
    metric,
    parse,
    train_on,
    weights,
    write_config,
    write_data,
)

pytestmark = pytest.mark.distributed

STEPS = 12
SCHEDULE = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": "auto"}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Flags under which every part of the state matters, and the output of a run with them."""
    folder = tmp_path_factory.mktemp("unbroken")
    config = write_config(
        folder / "config.json",
        bf16={"enabled": True},
        zero_optimization={"stage": 1},
        scheduler=SCHEDULE,
        ds_attn={"dropout": 0.1},
    )
    data = write_data(folder / "data.jsonl", documents=20, characters=40)  # two epochs
    flags = [*TINY, "--data", data, "--deepspeed_config", config, "--steps", STEPS]
    train_on(2, *flags, "--output", folder / "out", "--keep-checkpoints", 0, "--eval-every", 0)
    return [*flags, "--save-every", 2, "--eval-every", 3], folder / "out"


def assert_same_run(out, reference):
    assert_same_weights(out, reference)
    assert metric(out, "loss") == metric(reference, "loss")
    assert (out / "metrics.jsonl").read_text().count('"loss"') == STEPS


def kill_in_a_save(rank, count, delay):
    """SIGKILL `delay` seconds after the `count`th operation on a file by one rank's saving thread."""
    kill = functools.partial(os.kill, os.getpid(), signal.SIGKILL)

    def watch(event, details):
        nonlocal count
        if event.startswith(("open", "os.", "shutil.")) and "checkpoint" in threading.current_thread().name:
            count -= 1
            if count == 0:
                threading.Timer(delay, kill).start() if delay else kill()

    if dist.get_rank() == rank:
        sys.addaudithook(watch)


def test_sigkill_at_seeded_moments_of_a_background_save(unbroken, out):
    flags, reference = unbroken
    draws = random.Random(0)
    during_saves = resumable = 0
    for rank, most in [(0, 30), (0, 90), (1, 8), (0, 60), (0, 90)]:
        moment = draws.randint(most // 3, most), draws.choice([0, 0, 0.005])
        with pytest.raises(RankFailure, match=f"rank {rank} ended with status -9"):
            train_on(2, *flags, "--output", out, fault=functools.partial(kill_in_a_save, rank, *moment))
        during_saves += any(out.glob("checkpoints/.partial*"))
        for path in list_checkpoints(out / "checkpoints"):
            Checkpoint.find(path).check_files()
            resumable += 1
    assert during_saves and resumable
    assert "Resumed from" in train_on(2, *flags, "--output", out)
    assert_same_run(out, reference)
    assert checkpoint_names(out) == ["step-000010", "step-000012"]


def after_step(step, rank, action):
    take_step = Run._step

    def take_step_and_act(run, batch):
        take_step(run, batch)
        if (run.position.step, dist.get_rank()) == (step, rank):
            action(run)

    Run._step = take_step_and_act


def terminate(run):
    signal.raise_signal(signal.SIGTERM)


def fill_disk(run):
    writing._thread.submit(lambda: None).result()  # queues behind the earlier save, if that still runs
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # writes past this size fail


def poison(run):
    for parameter in run.engine.module.parameters():
        parameter.data.fill_(torch.nan)


def test_sigterm_on_one_rank_saves_and_stops_all_and_damage_is_named(unbroken, out):
    flags, reference = unbroken
    fault = functools.partial(after_step, 5, 1, terminate)
    assert "after step 5" in train_on(2, *flags, "--output", out, fault=fault, status=143)
    assert checkpoint_names(out) == ["step-000004", "step-000005"]
    assert "its seed is 0, not 1" in train_on(2, *flags, "--output", out, "--seed", 1, status=1)

    damaged = out / "checkpoints/step-000005/optimizer-00001.safetensors"
    with damaged.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(4096))
    said = train_on(2, *flags, "--output", out, status=1)
    assert f"{damaged} is damaged" in said and f"--resume {out}/checkpoints/step-000004" in said
    assert "step-000004" in train_on(2, *flags, "--output", out).partition("Resumed from")[2].splitlines()[0]
    assert_same_run(out, reference)


@pytest.mark.parametrize(("rank", "step"), [(0, 10), (1, 12)], ids=["in the background", "at the end"])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(unbroken, out, rank, step):
    flags, reference = unbroken
    flags = [*flags, "--output", out, "--keep-checkpoints", 1, "--save-every", 5]
    said = train_on(2, *flags, fault=functools.partial(after_step, step, rank, fill_disk), status=1)
    earlier = f"step-{(step - 1) // 5 * 5:06d}"
    assert re.search(
        f"step {step} could not be written: rank {rank}.*safetensors.*\n.*{earlier} is whole", said
    )
    assert checkpoint_names(out) == [earlier]
    train_on(2, *flags)
    assert_same_run(out, reference)


@pytest.mark.parametrize(("step", "message"), [(4, "not finite after step 4"), (3, "loss is nan at step 4")])
def test_nan_stops_the_run_and_never_reaches_a_checkpoint(unbroken, out, step, message):
    flags, _ = unbroken
    fp32 = write_config(out.parent / "fp32.json")
    flags = [*flags, "--deepspeed_config", fp32, "--output", out]
    said = train_on(2, *flags, fault=functools.partial(after_step, step, 0, poison), status=1)
    assert message in said and "step-000002 is intact" in said
    assert checkpoint_names(out) == ["step-000002"]
    if step == 3:
        train_on(2, *flags, "--learning-rate", 1e-5, "--steps", 3)
        assert metric(out, "learning_rate") == {1: 3e-3, 2: 3e-3, 3: 1e-5}


LORA = ["--lora-rank", 2, "--new-tokens", "<new>"]


@pytest.mark.parametrize(("kind", "more"), [("llama", []), ("llama", LORA), ("qwen3_moe", [])], ids=str)
def test_a_run_that_moves_to_replicas_and_on_to_tensor_ranks_ends_as_an_unbroken_one(
    tmp_path, data, kind, more
):
    experts = (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if kind != "llama" else {}
    )
    model = save_tiny(tmp_path / "model", kind, vocab_size=256, tie_word_embeddings=True, **experts)
    ByteTokenizer().save(model)
    shared = {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 2,
        # A large eps, or Adam would blow the rounding of a gradient near zero up to a whole step.
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3}},
        "scheduler": {"type": "CosineAnnealingLR", "params": {"T_max": 8}},
    }

    def run(output, steps, **sections):
        config = write_config(tmp_path / "config.json", **shared | sections)
        flags = ["--model", model, "--data", data, "--seq-len", 32, "--held-out", 0, "--steps", steps, *more]
        return train_on(2, *flags, "--deepspeed_config", config, "--output", tmp_path / output, "--resume")

    run("unbroken", 6, zero_optimization={"stage": 1})
    run("moved", 2, zero_optimization={"stage": 1})
    said = run("moved", 4, pipeline={"stages": 1}, zero_optimization={"stage": 3})
    assert "replicas 1 -> 2, zero_stage 1 -> 3" in said and "optimizer's state" not in said
    run("moved", 6, pipeline={"stages": 1}, ds_attn={"tensor_parallel_size": 2})

    name = "adapter_model" if more else "model"
    torch.testing.assert_close(
        weights(tmp_path / "moved", name), weights(tmp_path / "unbroken", name), rtol=0, atol=2e-6
    )
    assert metric(tmp_path / "moved", "learning_rate") == metric(tmp_path / "unbroken", "learning_rate")
    assert (
        main(["export", str(tmp_path / "moved"), str(tmp_path / "export"), *["--adapter"] * bool(more)]) == 0
    )
    assert_same_weights(tmp_path / "export", tmp_path / "moved", name)


def test_the_same_command_keeps_a_step_s_rows_on_other_ranks(tmp_path, data):
    flags = ["--hidden-size", 8, "--layers", 1, "--seq-len", 16, "--stages", 1, "--data", data, "--steps", 4]
    flags += ["--held-out", 0, "--save-every", 2, "--output"]
    train_on(2, *flags, tmp_path / "unbroken")
    resume = "--resume", tmp_path / "unbroken/checkpoints/step-000002"
    assert "A step had" not in train_on(1, *flags, tmp_path / "moved", *resume)
    torch.testing.assert_close(weights(tmp_path / "moved"), weights(tmp_path / "unbroken"), rtol=0, atol=1e-6)
    said = train_on(1, *flags, tmp_path / "changed", *resume, "--accumulation-steps", 1)
    assert "A step had 32 rows, and now has 4." in said


@pytest.mark.parametrize(
    ("replicas", "flags", "sizes"),
    [
        (16, [], (32, 2, 1)),
        (3, [], (33, 1, 11)),
        (64, [], (64, 1, 1)),
        (2, ["--micro-batch-size", 8], (32, 8, 2)),
    ],
)
def test_a_resumed_step_has_as_nearly_its_32_rows_as_the_replicas_allow(replicas, flags, sizes):
    settle_batch(config := {}, parse(*flags), replicas, saved_rows=32)
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    assert tuple(map(config.get, keys)) == sizes


def stored_run(tmp_path, format_version):
    """`format_N/` is a run of these flags on two ranks, stopped after step 2. Never write one anew.

    That of format 2 had `--stages 1 --accumulation-steps 1`, so that ZeRO cut its tensors into boxes.
    """
    stored = Path(__file__).parent / f"format_{format_version}"
    out = shutil.copytree(stored / "run", tmp_path / "out")
    data = stored.with_name("format_1") / "data.jsonl"
    flags = ["--hidden-size", 4, "--layers", 1, *SMALL_BATCH, "--data", data, "--steps", 4, "--output", out]
    return [*flags, "--resume"], out, weights(stored, "after_step_4")


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_stored_checkpoint_still_resumes(tmp_path, format_version):
    flags, out, after_step_4 = stored_run(tmp_path, format_version)
    said = train_on(2, *flags)
    assert "Resumed from" in said and "state starts anew" not in said
    torch.testing.assert_close(weights(out), after_step_4, rtol=0, atol=1e-6)


def test_format_1_gives_its_weights_to_another_topology_and_shows_damage(tmp_path):
    flags, out, _ = stored_run(tmp_path, 1)
    assert "optimizer's state starts anew" in train_on(1, *flags, "--stages", 1)
    shard = out / "checkpoints/step-000002/deepspeed/zero_pp_rank_0_mp_rank_01_optim_states.pt"
    with shard.open("r+b") as file:
        file.seek(8000)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match=f"{shard} is damaged"):
        Checkpoint.find(shard.parents[1]).check_files()


def pretend_nvme():
    engine_state.keeps_state_on_nvme = lambda engine: True


def test_a_run_whose_state_is_on_nvme_keeps_to_format_1(unbroken, out):
    flags, reference = unbroken
    flags = [*flags, "--output", out, "--save-every", 6]
    train_on(2, *flags, fault=pretend_nvme)
    assert Checkpoint.find(out).format_version == 1
    train_on(2, *flags, "--resume", out / "checkpoints/step-000006", "--overwrite", fault=pretend_nvme)
    assert_same_run(out, reference)
