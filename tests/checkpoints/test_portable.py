"""An engine's checkpoints in format 2."""

import json
import socket
import struct
import threading
from unittest import mock

import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn

import ds_attn
import ds_attn.checkpoints.portable
import ds_attn.startup.initialize
from ds_attn.checkpoints import writing
from ds_attn.checkpoints.folder import Checkpoint
from ds_attn.checkpoints.reading import weight_readers
from ds_attn.cli import main
from ds_attn.pipeline import PipelineModule, causal_lm_loss, decoder_specs
from tests.pipeline.decoders import VOCAB, micro_batches, whole_weights
from tests.ranks import run_ranks
from tests.sgd import PlainPipeline

pytestmark = pytest.mark.distributed

# A large eps, or Adam would blow the rounding of a gradient near zero up to a whole step.
ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}}
BATCHES = micro_batches(20, length=30)


def config_of(zero=0, optimizer=ADAMW, precision=None, offload=False, **section):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": optimizer,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": zero, "stage3_param_persistence_threshold": 20, "sub_group_size": 900},
        "ds_attn": {"checkpoint_format": "portable", "backend": "reference", **section},
    }
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    scaling = {"initial_scale_power": 6, "loss_scale_window": 2} if precision == "fp16" else {}
    return config | ({precision: {"enabled": True, **scaling}} if precision else {})


def decoder(stages, seed=0, **modes):
    """A tied decoder on two ranks, which takes two micro-batches a step. Without stages, a plain module."""
    replicas = 2 // (max(stages, 1) * modes.get("tensor_parallel_size", 1))
    config = config_of(**modes) | {"gradient_accumulation_steps": 2 // replicas}
    specs = decoder_specs(VOCAB, 12, num_layers=2, num_heads=2, intermediate_size=14, tie_embeddings=True)
    if stages:
        model = PipelineModule(specs, stages, config=config, loss_fn=causal_lm_loss, seed=seed)
    else:
        model = PlainPipeline(specs)
    return ds_attn.initialize(model=model, config=config)[0]


def step(engine):
    batches = BATCHES[2 * engine.global_steps :][:2][engine.replica_rank :: engine.replica_count]
    if isinstance(engine.module, PlainPipeline):
        for inputs, labels in batches:
            engine.backward(causal_lm_loss(engine(inputs), labels))
            engine.step()
    else:
        engine.train_batch(iter(batches))


def move_through_topologies(folder):
    moves = [
        {"stages": 2, "zero": 1},
        {"stages": 1, "zero": 3},
        {"stages": 1, "tensor_parallel_size": 2, "zero": 1},
        {"stages": 2, "schedule": "zbv"},
        {"stages": 1, "zero": 2, "offload": True},
        {"stages": 1},
        {"stages": 1, "tensor_parallel_size": 2, "zero": 3},
    ]
    unbroken = decoder(stages=1)
    start = whole_weights(unbroken.module)
    for number, modes in enumerate(moves):
        engine = decoder(seed=number, **modes)
        assert engine.load_checkpoint(folder)[1] == ({"place": (number, 0.5)} if number else None)
        step(engine)
        step(unbroken)
        engine.save_checkpoint(folder, "last", {"place": (number + 1, 0.5)}, wait=number % 2 == 0)
        engine.wait_for_checkpoint()
    want, got = whole_weights(unbroken.module), whole_weights(engine.module)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-6)
    assert min(float((want[name] - start[name]).abs().max()) for name in want) > 1e-3

    plain = decoder(stages=0, zero=1)
    plain.load_checkpoint(folder)
    torch.testing.assert_close(whole_weights(plain.module), got, rtol=0, atol=0)
    return got


def test_a_run_that_changes_its_topology_at_every_step_ends_where_an_unbroken_one_does(tmp_path):
    (folder := tmp_path / "saved/last").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    weights, _ = run_ranks(2, move_through_topologies, folder.parent)
    assert sorted(path.name for path in folder.parent.iterdir()) == ["last", "latest"]
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors", ".txt"}
    assert main(["export", str(folder.parent), str(tmp_path / "out")]) == 0
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_same_on_the_gpu(tmp_path):
    run_ranks(2, move_through_topologies, tmp_path, gpu=True)


def resume_in_each_mode(folder):
    for modes in [
        {"stages": 0, "precision": "bf16"},
        {"stages": 2, "precision": "fp16", "zero": 1},
        {"stages": 1, "precision": "fp16"},
        {"stages": 0, "precision": "bf16", "zero": 3, "offload": True},
        {"stages": 1, "zero": 2, "optimizer": {"type": "NAdam", "params": {}}},
        {"stages": 1, "zero": 1, "optimizer": {"type": "Muon", "params": {"lr": 0.01}}},
        {"stages": 1, "tensor_parallel_size": 2, "optimizer": {"type": "Adafactor", "params": {}}},
    ]:
        engine, other = decoder(**modes), decoder(seed=1, **modes)
        step(engine)
        engine.save_checkpoint(folder, wait=False)
        step(engine)  # while the files are written
        step(engine)
        engine.wait_for_checkpoint()
        for resumed in (other, engine):  # one that has taken no step, and one that has
            want = whole_weights(engine.module), getattr(engine.optimizer, "loss_scale", 1)
            resumed.load_checkpoint(folder)
            step(resumed)
            step(resumed)
            got = whole_weights(resumed.module), getattr(resumed.optimizer, "loss_scale", 1)
            torch.testing.assert_close(got, want, rtol=0, atol=0, msg=str(modes))

    for other_modes, obstacle in [
        (
            {"optimizer": modes["optimizer"]},
            "Adafactor keeps state that fits only the topology that saved it",
        ),
        ({}, "its optimizer is Adafactor, not Adam. Pass load_optimizer_states=False"),
    ]:
        with pytest.raises(ValueError, match=obstacle):
            (engine := decoder(stages=2, **other_modes)).load_checkpoint(folder)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    assert engine.global_steps == 1 and not engine.optimizer.state


def test_on_the_same_topology_every_bit_comes_back(tmp_path):
    run_ranks(2, resume_in_each_mode, tmp_path)


def convert_deepspeed_s_files(folder):
    first = decoder(stages=2, zero=1, checkpoint_format="deepspeed")
    step(first)
    with pytest.raises(ValueError, match=r'wait=False needs "ds_attn\.checkpoint_format"'):
        first.save_checkpoint(folder, wait=False)
    first.save_checkpoint(folder, "theirs")
    assert not list(folder.rglob("*.py")), "DeepSpeed's converters crash on a pipeline's files"
    second = decoder(stages=2, seed=1, zero=1)
    second.load_checkpoint(folder)
    second.save_checkpoint(folder, "ours")
    step(first)
    want = whole_weights(first.module)
    assert first.load_checkpoint(folder)[0] == str(folder / "ours")
    step(first)
    torch.testing.assert_close(whole_weights(first.module), want, rtol=0, atol=0)

    for saver, loader, steps in ((first, second, 3), (second, first, 4)):  # each over the other's files
        step(saver)
        saver.save_checkpoint(folder, "ours")
        loader.load_checkpoint(folder)
        assert loader.global_steps == steps


def test_an_engine_loads_either_format_whichever_it_writes(tmp_path):
    run_ranks(2, convert_deepspeed_s_files, tmp_path)


class Odd(nn.Module):
    """A buffer, extra state, a scalar, a parameter with two names, a frozen one, and experts."""

    def __init__(self, expert_ranks, width=4):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.again, self.scale = self.linear, nn.Parameter(torch.ones(()))
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.experts = MoE(4, nn.Linear(4, 4), 2, expert_ranks, drop_tokens=False, use_rts=False)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return self.experts(self.again(self.norm(self.linear(inputs))) * self.scale)[0].square().mean()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def odd_engine(expert_ranks, zero, **options):
    model = Odd(expert_ranks, **options)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    return ds_attn.initialize(model=model, model_parameters=groups, config=config_of(zero))[0]


def save_and_load_odd_tensors(folder):
    def train(engine):
        inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(engine(inputs))
        engine.step()

    first, second = odd_engine(2, zero=0), odd_engine(1, zero=1)
    train(first)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    for name, engine in (("first", first), ("second", second)):
        train(engine)
        engine.save_checkpoint(folder, name)
    saved = (weight_readers(Checkpoint.find(folder / name)) for name in ("first", "second"))
    want, got = ({name: read() for name, read in readers.items()} for readers in saved)
    torch.testing.assert_close(got, want)
    assert second.module.calls == 2 and got["norm.num_batches_tracked"] == 2 and "again.weight" not in got
    assert sum("deepspeed_experts" in name for name in got) == 4

    with pytest.raises(ValueError, match=r"frozen is \[4\] in .*, but \[5\] in the model"):
        odd_engine(1, zero=0, width=5).load_checkpoint(folder)
    second.save_checkpoint(folder, exclude_frozen_parameters=True)
    with pytest.raises(ValueError, match="lacks tensors: frozen"):
        first.load_checkpoint(folder)
    first.load_checkpoint(folder, load_module_strict=False)
    with pytest.raises(ValueError, match=r"The checkpoint's folder is .*/0.* on rank 0"):
        first.save_checkpoint(folder, dist.get_rank())
    with pytest.raises(ValueError, match="rank 1/lock is a"):
        first.save_checkpoint(folder, client_state={"lock": threading.Lock() if dist.get_rank() else None})


def test_experts_move_between_ranks_and_odd_tensors_come_back(tmp_path):
    run_ranks(2, save_and_load_odd_tensors, tmp_path)


def damage_each_file(folder):
    engine = decoder(stages=2, zero=1)
    step(engine)
    engine.save_checkpoint(folder, "saved")
    step(engine)
    before = whole_weights(engine.module)
    for path in sorted((folder / "saved").iterdir()):
        whole = path.read_bytes()
        dist.barrier()
        if dist.get_rank() == 0:  # one digit for another, which leaves JSON valid
            at = whole.rindex(b"1")
            path.write_bytes(whole[:at] + b"2" + whole[at + 1 :])
        dist.barrier()
        with pytest.raises(ValueError, match=f"{path} is damaged"):
            engine.load_checkpoint(folder)
        dist.barrier()
        if dist.get_rank() == 0:
            path.write_bytes(whole)
    torch.testing.assert_close(whole_weights(engine.module), before, rtol=0, atol=0)

    places = []

    def write_elsewhere(path, tensors, write=writing._write_safetensors):
        """As an NFS client does that takes the folder's name for an earlier folder's."""
        places.append(path.parent)
        return write(folder / "elsewhere" if dist.get_rank() == 1 else path, tensors)

    with mock.patch.object(writing, "_write_safetensors", write_elsewhere):
        for _ in range(2):
            engine.save_checkpoint(folder, "lost", wait=False)
            with pytest.raises(OSError, match=r"rank 0 does not see .*-00001\.safetensors whole"):
                engine.wait_for_checkpoint()
    assert len(set(places)) == 2, "each save has a staging folder of its own"
    assert engine.load_checkpoint(folder)[0] == str(folder / "saved") and not (folder / "lost").exists()


def test_damage_to_any_file_and_a_missing_shard_are_found(tmp_path):
    run_ranks(2, damage_each_file, tmp_path)


def bytes_received():
    def count(descriptor):
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as link:
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            return struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received

    return sum(count(link.fd) for link in psutil.Process().net_connections("tcp"))


def measure_a_save(folder):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
    engine = ds_attn.initialize(model=model, config=config_of(zero=1))[0]
    received = bytes_received()
    engine.backward(engine(torch.ones(1, 1024)).sum())
    engine.step()
    assert bytes_received() - received > 1 << 20, "the count misses the gradients"
    engine.save_checkpoint(folder, "warm")

    may_write, write = threading.Event(), writing._write_safetensors
    with mock.patch.object(writing, "_write_safetensors", lambda *args: may_write.wait() and write(*args)):
        memory, received = psutil.Process().memory_info().rss, bytes_received()
        engine.save_checkpoint(folder, "measured", wait=False)
        memory = psutil.Process().memory_info().rss - memory
        assert not (folder / "measured").exists()
        dist.barrier()
        may_write.set()
        engine.wait_for_checkpoint()
    return memory, bytes_received() - received


def test_a_rank_copies_and_writes_its_own_share_and_receives_no_tensor(tmp_path):
    share = 4 * 1024**2 * 12 // 2
    for memory, received in run_ranks(2, measure_a_save, tmp_path):
        print(f"of a share of {share} bytes: {memory} more in memory, {received} received")
        assert memory <= share + (1 << 20) and received < 50_000
    files = json.loads((tmp_path / "measured/checkpoint.json").read_text())["files"]
    for rank in range(2):
        assert sum(f["bytes"] for name, f in files.items() if f"-0000{rank}" in name) == pytest.approx(
            share, 1e-3
        )
