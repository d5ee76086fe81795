"""Replicas, micro-batches and steps that use different parameters."""

import collections
import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec
from deepspeed.utils import safe_get_full_optimizer_state, set_z3_leaf_modules
from torch import nn

from ds_attn._deepspeed.parameters import read_parameter
from ds_attn.parallel.collectives import _Inbox
from tests.decoder_runs import DECODER
from tests.own_layers import BASIC, TIED, WIDTH, Block, freeze, model_of, tokens
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.routed import ROUTED, SMALL_BUCKETS, Experts, routes
from tests.runs import assert_all_exact, build, start, stock_error, train, train_step
from tests.sgd import difference

pytestmark = pytest.mark.distributed

FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


def zero_keys(**keys):
    return {"zero_optimization": SMALL_BUCKETS["zero_optimization"] | keys}


@pytest.mark.parametrize("stages", [0, 2])
def test_replicas_that_run_different_experts(stages):
    run = ROUTED.but(stages=stages)
    assert_all_exact(
        [
            *(run.but(zero=zero) for zero in range(4)),
            run.but(zero=0, precision="fp16"),
            run.but(zero=1, precision="bf16", config=FP32_SUMS),
            run.but(zero=1, config=zero_keys(overlap_comm=True)),
            run.but(zero=2, offload=True),
            run.but(zero=2, config=zero_keys(contiguous_gradients=False, round_robin_gradients=True)),
            run.but(zero=3, offload=True, interval=1),
            run.but(zero=3, config=zero_keys(reduce_scatter=False, stage3_max_reuse_distance=10**6)),
        ]
    )


def test_stock_engine_mixes_up_the_experts():
    assert stock_error(ROUTED.but(stages=0, zero=2, batch=routes(1, 1, 2, 2), sgd={}, before=None)) > 0.1


def test_one_replica_holds_an_unused_parameter_still():
    assert_all_exact(
        [ROUTED.but(replicas=1, stages=stages, zero=zero) for stages in (0, 1) for zero in range(4)]
    )


def test_a_replica_that_uses_no_trained_parameter():
    run = ROUTED.but(specs=model_of(Experts), stages=0, before=leaves_on_a_frozen_base)
    assert_all_exact([run.but(zero=zero, clip=0.01, lr=0.01) for zero in range(4)])


def leaves_on_a_frozen_base(model):
    ROUTED.before(model)
    freeze("0.", "2.")(model)


def moments_stay(run):
    engine = start(run)
    train_step(run, engine, 0)
    third = engine.module.get_parameter("1.experts.2.up.weight")

    def read():
        keys = ("exp_avg", "exp_avg_sq")
        if run.zero:
            return read_parameter(third), *(safe_get_full_optimizer_state(third, key).clone() for key in keys)
        return read_parameter(third), *(engine.optimizer.state[third][key].clone() for key in keys)

    before = read()
    train_step(run, engine, 1)
    after = read()
    assert before[1].abs().max() > 0
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def moments_stay_under_each_stage(run):
    for zero in range(4):
        moments_stay(run.but(zero=zero))


def test_an_unused_parameters_moments_stay():
    adam = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}}}
    run_ranks(2, moments_stay_under_each_stage, ROUTED.but(stages=0, config=adam))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, WIDTH, sparse=True)

    def forward(self, inputs):
        hidden, route = inputs
        return hidden + self.table(route[:, :1]) if route[0, 0] & 1 else hidden, route


def test_a_sparse_gradient_that_one_replica_lacks():
    run = ROUTED.but(specs=model_of(Sparse), stages=0, sgd={})
    assert_all_exact([run, run.but(zero=2)])


def with_first_layers_only(run):
    model = build(run)
    chosen = [parameter for name, parameter in model.named_parameters() if not name.startswith("5.")]
    return train(run, start(run, model, model_parameters=chosen))


def freeze_head_in_one_process(model):
    if not dist.is_initialized():
        freeze("5.")(model)


def test_the_norm_counts_only_what_the_optimizer_holds():
    run = BASIC.but(stages=0, replicas=2, clip=0.1, before=freeze_head_in_one_process)
    assert_all_exact(
        [run, run.but(precision="bf16"), run.but(zero=1), run.but(stages=2, replicas=1)],
        with_first_layers_only,
    )


class ExpertsByPosition(Experts):
    """The first sequence rank runs the first expert, and the second never does."""

    def forward(self, inputs):
        hidden, positions = inputs
        for index, expert in enumerate(self.experts):
            if (mask := positions // 3 == index).any():
                hidden = hidden + mask[..., None] * nn.functional.pad(
                    expert.update(hidden[..., :WIDTH]), (0, 25)
                )
        return hidden, positions


def attention_round_experts():
    specs = DECODER.specs()
    return [*specs[:3], LayerSpec(ExpertsByPosition), *specs[3:]]


def one_document(index):
    ids, labels = tokens(index, lengths=(8,))
    return (ids, torch.arange(8).expand(2, 8)), labels


def leaves_by_position(model):
    set_z3_leaf_modules(model, [ExpertsByPosition])


def test_sequence_ranks_that_run_different_experts():
    run = DECODER.but(specs=attention_round_experts, batch=one_document, stages=1, sequence_ranks=2, lr=0.05)
    assert_all_exact([run.but(zero=zero, config=SMALL_BUCKETS, before=leaves_by_position) for zero in (2, 3)])


def with_loop(run):
    """The other ways in which DeepSpeed lets a loop accumulate."""
    way = run.config["loop"]
    engine = start(run)
    before, norms = whole_weights(engine.module), []
    inputs, labels = run.batch(0)
    engine.backward(run.loss(engine(inputs), labels))
    engine.zero_grad()
    for step in range(run.steps):
        batches = run.micro_batches(step, engine.replica_rank)
        with engine.coalesce_grad_reduction() if way == "coalesced" else contextlib.nullcontext():
            for index, (inputs, labels) in enumerate(batches):
                is_last = index == len(batches) - 1
                if way != "unmanaged":
                    engine.set_gradient_accumulation_boundary(is_last)
                with engine.no_sync() if way == "no_sync" and not is_last else contextlib.nullcontext():
                    engine.backward(run.loss(engine(inputs), labels))
        if way == "coalesced":
            engine.set_gradient_accumulation_boundary(True)
        engine.step()
        norms.append(float(engine.get_global_grad_norm()))
    return difference(whole_weights(engine.module), before), norms


def test_loops_that_mark_their_own_boundaries():
    ways = {"no_sync": (0, 1), "marked": (2,), "coalesced": (2, 3), "unmanaged": (1, 2, 3)}
    runs = [
        ROUTED.but(
            stages=0,
            zero=zero,
            config=SMALL_BUCKETS | {"loop": way, "managed_gradient_accumulation": way != "unmanaged"},
        )
        for way, stages in ways.items()
        for zero in stages
    ]
    assert_all_exact(runs, with_loop)


def steps_that_train_nothing(run):
    for zero in (0, 2, 3):
        engine = start(run.but(zero=zero))
        before, (inputs, labels) = whole_weights(engine.module), run.batch(0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                engine.backward(run.loss(engine(inputs), labels))
                engine.zero_grad()
                engine.step()
        torch.testing.assert_close(whole_weights(engine.module), before, rtol=0, atol=0)
        said = " ".join(str(warning.message) for warning in caught)
        assert "trains nothing" in said
        assert ("earlier micro-batches" in said) == (zero > 0)


def test_gradients_that_are_thrown_away_get_a_warning():
    run_ranks(1, steps_that_train_nothing, ROUTED.but(stages=0, replicas=1))


def test_gradients_stream_out_once_an_idle_parameter_is_known():
    run = ROUTED.but(specs=model_of(Block, Block, Experts), stages=0, zero=2, batch=routes(1))
    for first, second in run_ranks(2, gradients_waiting_at_the_embedding, run):
        assert first >= 12
        assert second <= 4


def gradients_waiting_at_the_embedding(run):
    engine, waiting = start(run), []
    outside = list(engine.module.parameters())
    engine.module.get_parameter("0.weight").register_hook(
        lambda _: waiting.append(
            sum(one.grad is not None and one not in engine.gradients.handed for one in outside)
        )
    )
    for step in range(2):
        train_step(run, engine, step)
    return waiting[0], waiting[-1]


def traffic_of_a_later_step(run):
    """The small collectives, and the comparisons of ZeRO-3's paths."""
    engine, calls = start(run), collections.Counter()
    for step in range(3):
        train_step(run, engine, step)

    def counting(owner, name):
        def counted(*args, **kwargs):
            calls["small"] += any(getattr(one, "dtype", None) == torch.float64 for one in args)
            return collective(*args, **kwargs)

        collective = getattr(owner, name)
        return mock.patch.object(owner, name, counted)

    lockstep = engine.sharded_weights and engine.sharded_weights._lockstep
    rounds = lockstep and lockstep._round
    with warnings.catch_warnings(action="error"), counting(dist, "all_reduce"), counting(_Inbox, "exchange"):
        train_step(run, engine, 3)
    return calls["small"], lockstep and lockstep._round - rounds


def traffic_of_each(runs):
    return list(map(traffic_of_a_later_step, runs))


def test_a_model_that_uses_everything_pays_one_small_collective_and_is_quiet():
    runs = [TIED.but(stages=stages, replicas=2, zero=zero) for stages in (0, 1) for zero in (0, 2, 3)]
    assert run_ranks(2, traffic_of_each, runs) == [[(1, None), (1, None), (1, 0)] * 2] * 2
