"""The schedules on NCCL ranks that share one GPU, and what splitting a backward pass costs there."""

import functools
import os
import statistics
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ds_attn
from ds_attn.parallel.collectives import gather_objects
from ds_attn.pipeline import AttentionLayer, MlpLayer
from ds_attn.pipeline.split_backward import SplitBackward
from tests.decoder_runs import DECODER, decoder, documents
from tests.own_layers import TIED, Block, model_of
from tests.pipeline.test_engine_gpu import reuse_communicators
from tests.pipeline.test_executor import CHANGING, SCHEDULES, started, under
from tests.ranks import run_ranks
from tests.runs import assert_matches, plain, train

pytestmark = pytest.mark.gpu

OWN_LAYERS = TIED.but(
    specs=model_of(*[Block] * 6, tied=True), batch=CHANGING, stages=4, accumulation=5, zero=1, lr=0.1
)
WAITING_FOR_THE_CARD = {"activation_checkpointing": {"synchronize_checkpoint_boundary": True}}
OUR_LAYERS = DECODER.but(
    specs=decoder(256, 4, 2, num_layers=3),
    batch=functools.partial(documents, lengths=(130, 77, 200)),
    stages=4,
    accumulation=5,
    zero=1,
    precision="bf16",
    config={"ds_attn": {"backend": "cuda"}},
)
CASES = [
    *(under(schedule, OWN_LAYERS) for schedule in ("1f1b", *SCHEDULES)),
    under("zbv", OWN_LAYERS.but(interval=1, config=WAITING_FOR_THE_CARD)),
    under("zbv", OUR_LAYERS),
]


def waits_for_the_card(engine, run, count):
    """Where a warm step of `count` micro-batches makes the host wait."""
    engine.set_train_batch_size(count * run.replicas)
    batches = [run.batch(index) for index in range(count)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        engine.train_batch(iter(batches))
        torch.cuda.set_sync_debug_mode("default")
    waits = [item for item in caught if "called a synchronizing" in str(item.message)]
    assert waits, "ZeRO's step reads the gradient norm, so torch must have reported that wait"
    return sorted(f"{item.filename}:{item.lineno}" for item in waits)


def check_cases(runs):
    reuse_communicators()
    start = time.monotonic()
    for run in runs:
        engine = started(run)
        results = gather_objects(train(run, engine), engine._links.hosts)
        # One case is told to wait for the card, to show that this does not stall the transfers.
        waits = [waits_for_the_card(engine, run, count) for count in (3, 6) if not run.interval]
        idle = engine.idle_shares()
        if dist.get_rank() == 0:
            print(
                f"{time.monotonic() - start:.0f} s: {engine.module.schedule}, idle {idle}, waits {waits[:1]}"
            )
            assert_matches(run, results, plain(run, norms := []), norms)
        assert waits[:1] == waits[1:], waits
        assert all(0 < share < 1 for share in idle)


@pytest.mark.distributed
def test_each_schedule_matches_one_plain_process_and_waits_for_no_micro_batch():
    run_ranks(4, check_cases, CASES, gpu=True, timeout=int(os.environ.get("DS_ATTN_SECONDS", 150)), show=True)


@pytest.mark.parametrize("recompute", [False, True])
def test_splitting_a_llama_8b_block_costs_at_most_five_percent(recompute):
    with torch.device("cuda"):
        block = nn.Sequential(AttentionLayer(4096, 32, 8), MlpLayer(4096, 14336)).bfloat16()
        hidden, gradient = torch.randn(2, 1, 4096, 4096, dtype=torch.bfloat16)
        inputs = hidden.requires_grad_(), torch.arange(4096)[None]

    def milliseconds(split, repeats=3):
        """The card's time, and the host's. The card idles first, so that the host has queued all by then."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(100_000_000)
        start.record()
        began = time.perf_counter()
        for _ in range(repeats):
            hidden.grad = None
            outputs, _ = ds_attn.checkpoint(block, inputs) if recompute else block(inputs)
            root = (outputs * gradient).sum()
            if split:
                halves = SplitBackward(root, [hidden])
                halves.input_pass()
                halves.weight_pass()
            else:
                root.backward()
        end.record()
        host = 1000 * (time.perf_counter() - began)
        end.synchronize()
        return start.elapsed_time(end) / repeats, host / repeats

    turns = [(*milliseconds(split=False), *milliseconds(split=True)) for _ in range(12)]
    whole, whole_host, split, split_host = map(statistics.median, zip(*turns[2:], strict=True))
    print(f"recomputed: {recompute}; whole {whole:.2f} ms, split {split:.2f} ms, {split / whole - 1:+.1%}")
    print(f"on the host: whole {whole_host:.2f} ms, split {split_host:.2f} ms")
    assert split <= 1.05 * whole
