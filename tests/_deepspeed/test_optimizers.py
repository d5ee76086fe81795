"""Optimizers and schedulers from the config: the update of one plain process, and resuming."""

import logging

import pytest
import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.runtime.zero.muon.original_muon import adam_update, muon_update

from tests.own_layers import BASIC, TIED
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.runs import build, start, train, train_step
from tests.sgd import PlainPipeline, difference, seed_weights, update_error, weights_of

pytestmark = pytest.mark.distributed

RUN = TIED.but(stages=1, replicas=2, accumulation=1, clip=0.1, steps=3)
TORCHS = {
    "Adamax": {"eps": 0.01},
    "Adadelta": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "NAdam": {"eps": 0.01},
    "RAdam": {},
    "RMSprop": {"eps": 0.01, "momentum": 0.5},
    "Rprop": {},
    "ASGD": {},
    "Adafactor": {},
}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.02, "weight_decay": 0.1, "eps": 0.001}}}


def plain_steps(run, make_step):
    model = seed_weights(PlainPipeline(run.specs()))
    before, step = weights_of(model), make_step(model)
    for index in range(run.steps):
        batches = [batch for replica in range(run.replicas) for batch in run.micro_batches(index, replica)]
        (sum(run.loss(model(inputs), labels) for inputs, labels in batches) / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), run.clip)
        step()
        model.zero_grad()
    return difference(weights_of(model), before)


def refuse_to_compile(builder, *_):
    raise AssertionError(f"DeepSpeed compiles {builder.name}")


def resumed_updates(runs, folder):
    """Each run is saved after its first step, and goes on in a new engine."""
    OpBuilder.load = refuse_to_compile
    updates = []
    for index, run in enumerate(runs):
        engine = start(run)
        before = whole_weights(engine.module)
        train_step(run, engine, 0)
        engine.save_checkpoint(folder / str(index))
        engine = start(run)
        engine.load_checkpoint(folder / str(index))
        for step in range(1, run.steps):
            train_step(run, engine, step)
        updates.append(difference(whole_weights(engine.module), before))
    return updates


def test_torchs_optimizers_and_schedulers_train_and_resume(tmp_path):
    cosine = {"type": "CosineAnnealingLR", "params": {"T_max": 3}}
    runs = [
        RUN.but(
            zero=(index + 1) % 4 if name != "Adafactor" else 0,
            stages=index % 2,
            config={"optimizer": {"type": name, "params": {"lr": 0.05, **options}}, "scheduler": cosine},
        )
        for index, (name, options) in enumerate(TORCHS.items())
    ]
    for (name, options), *got in zip(
        TORCHS.items(), *run_ranks(2, resumed_updates, runs, tmp_path), strict=True
    ):

        def make_step(model, name=name, options=options):
            optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, **options)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
            return lambda: (optimizer.step(), scheduler.step())

        assert update_error(got, plain_steps(RUN, make_step)) < 1e-3, name


def two_groups(model):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "lr": 0.01, "weight_decay": 0.5}]


def trained_in_two_groups(run):
    model = build(run)
    return train(run, start(run, model, model_parameters=two_groups(model)))[0]


@pytest.mark.parametrize("zero", [1, 3])
def test_adagrad_keeps_each_group_s_settings(zero):
    """ZeRO builds this optimizer anew."""
    options = {"lr": 0.05, **TORCHS["Adagrad"]}
    run = RUN.but(zero=zero, config={"optimizer": {"type": "Adagrad", "params": options}})
    want = plain_steps(run, lambda model: torch.optim.Adagrad(two_groups(model), **options).step)
    assert update_error(run_ranks(2, trained_in_two_groups, run), want) < 1e-3


def plain_muon(model):
    states = {parameter: torch.zeros(2, *parameter.shape) for parameter in model.parameters()}
    counts = iter(range(1, 100))

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def step():
        count = next(counts)
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and "embed" not in name:
                update = muon_update(parameter.grad, states[parameter][0], beta=0.95)
            else:
                update = adam_update(parameter.grad, *states[parameter], count, (0.9, 0.95), 0.001)
            parameter.mul_(1 - 0.02 * 0.1).sub_(update, alpha=0.02)

    return step


def one_process_of_muon(run):
    return plain_steps(run, plain_muon)


def test_muon_is_the_same_under_every_zero_stage_and_resumes(tmp_path):
    run = RUN.but(config=MUON)
    runs = [run.but(zero=zero, stages=zero % 2) for zero in range(4)]
    runs += [run.but(zero=2, offload=True), run.but(stages=2, replicas=1, zero=1, accumulation=2)]
    (want,) = run_ranks(1, one_process_of_muon, run)
    for got in zip(*run_ranks(2, resumed_updates, runs, tmp_path), strict=True):
        assert update_error(list(got), want) < 0.02  # it orthogonalises in half precision


def from_deepspeeds_muon(run, folder):
    for zero in range(4):
        config = {"optimizer": {**MUON["optimizer"]}, "zero_optimization": {"reduce_scatter": zero < 3}}
        config["optimizer"]["params"] = MUON["optimizer"]["params"] | {"torch_adam": True}
        theirs = run.but(zero=zero, config=config, stock=True)
        with torch.compiler.set_stance("force_eager"):
            stock = start(theirs)
            train_step(theirs, stock, 0)
            stock.save_checkpoint(str(folder / str(zero)))
            before = whole_weights(stock.module)
            train_step(theirs, stock, 1)
        ours = start(theirs.but(stock=False))
        ours.load_checkpoint(str(folder / str(zero)))
        train_step(run, ours, 1)
        got, want = (difference(whole_weights(engine.module), before) for engine in (ours, stock))
        assert update_error(got, want) < 0.02, zero


def test_the_momentum_of_deepspeeds_muon_loads(tmp_path):
    run_ranks(2, from_deepspeeds_muon, RUN.but(stages=0, clip=0.0), tmp_path)


def rates_and_refusals(folder):
    params = {"total_num_steps": 6, "warmup_num_steps": 2, "warmup_min_ratio": 0.1, "warmup_type": "linear"}
    run = BASIC.but(
        stages=1, zero=1, lr=0.01, config={"scheduler": {"type": "WarmupCosineLR", "params": params}}
    )
    engine, rates = start(run), []
    for step in range(4):
        rates += engine.get_lr()
        train_step(run, engine, step)
    assert rates == pytest.approx([0.001, 0.001, 0.0055, 0.01 * (2 + 2**0.5) / 4], rel=1e-3)
    engine.save_checkpoint(folder)
    for other in (run, run.but(zero=2)):
        second = start(other)
        second.load_checkpoint(folder, load_optimizer_states=False)
        assert second.get_lr() == engine.get_lr()

    for config, message in [
        ({"scheduler": {"type": "WarmupCosine"}}, 'nearest is "WarmupCosineLR"'),
        ({"scheduler": {"type": "StepLR"}}, "do not fit StepLR.*step_size"),
        ({"optimizer": {"type": "Adafactor"}}, 'Adafactor needs whole parameters.*"stage": 0'),
    ]:
        with pytest.raises(ValueError, match=message):
            start(run.but(config=config))

    plateau = run.but(config={"scheduler": {"type": "ReduceLROnPlateau", "params": {"patience": 0}}})
    train(plateau.but(steps=3), engine := start(plateau))
    assert engine.get_lr() == [0.01]


def test_the_cosine_schedule_starts_at_its_least_rate_and_bad_names_are_refused(tmp_path):
    run_ranks(1, rates_and_refusals, tmp_path)


def lines_before_a_build(run):
    lines = []
    OpBuilder.jit_load = refuse_to_compile
    logging.getLogger("ds_attn").addFilter(lambda record: lines.append(record.getMessage()))
    with pytest.raises(AssertionError, match="compiles"):
        start(run)
    return lines


def test_a_build_is_announced():
    run = BASIC.but(stages=1, config={"optimizer": {"type": "Adam", "params": {"bias_correction": False}}})
    ((line,),) = run_ranks(1, lines_before_a_build, run)
    assert line.startswith("DeepSpeed compiles fused_adam")
