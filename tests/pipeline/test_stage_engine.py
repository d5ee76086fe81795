"""Saving and loading a pipeline."""

import pytest
import torch

from tests.own_layers import BASIC, TIED, Block, freeze, model_of
from tests.pipeline.decoders import whole_weights
from tests.ranks import run_ranks
from tests.runs import build, start, train_step
from tests.sgd import PlainPipeline

pytestmark = pytest.mark.distributed

ADAMW = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 10}},
    "fp16": {"loss_scale": 0, "initial_scale_power": 6, "loss_scale_window": 2},
}


def scrambled(run):
    model = build(run)
    for parameter in model.parameters():
        parameter.data.neg_()
    return model


def resume(run, folder):
    first = start(run)
    for step in range(2):
        train_step(run, first, step)
    first.save_checkpoint(folder, client_state={"place": 7})
    losses = [train_step(run, first, step) for step in (2, 3)]

    second = start(run, scrambled(run))
    _, state = second.load_checkpoint(folder)
    assert (state["place"], second.global_steps) == (7, 2)
    assert [train_step(run, second, step) for step in (2, 3)] == losses
    torch.testing.assert_close(whole_weights(second.module), whole_weights(first.module), rtol=0, atol=0)


@pytest.mark.parametrize(
    "modes",
    [
        {"zero": 0, "precision": "bf16", "replicas": 2},
        {"zero": 0, "model_ranks": 2},
        {"zero": 1, "precision": "bf16"},
        {"zero": 2, "precision": "fp16", "replicas": 2, "offload": True},
        {"zero": 3, "precision": "bf16", "replicas": 2},
        {"zero": 3, "offload": True, "stages": 3, "before": freeze("2.", "3.")},
    ],
    ids=lambda modes: "-".join(f"{key} {value}" for key, value in modes.items() if key != "before"),
)
def test_a_resumed_run_continues_bit_for_bit(modes, tmp_path):
    run = TIED.but(**{"clip": 0.1, "config": ADAMW, "before": freeze("1.up."), **modes})
    run_ranks(run.world_size, resume, run, tmp_path)


SEVEN_LAYERS = BASIC.but(specs=model_of(*[Block] * 5), config=ADAMW, accumulation=1)


def save(run, folder):
    engine = start(run)
    train_step(run, engine, 0)
    engine.save_checkpoint(folder, tag="saved", client_state={"place": 7})
    return train_step(run, engine, 1)


def load(run, folder):
    engine = start(run, scrambled(run))
    with pytest.raises(
        ValueError, match=r"stage boundaries \[0, 3, 5, 7\], not.*load_optimizer_states=False"
    ):
        engine.load_checkpoint(folder)
    _, state = engine.load_checkpoint(folder, load_optimizer_states=False)
    assert (state["place"], engine.global_steps) == (7, 1)
    losses = [float(engine.train_batch(iter([run.batch(1)]))) for _ in range(2)]
    assert losses[1] == pytest.approx(losses[0], rel=0.1), "the optimizer started from other weights"
    return losses[0]


def test_seven_layers_saved_on_three_stages_load_on_two_and_on_none(tmp_path):
    loss, *_ = run_ranks(3, save, SEVEN_LAYERS.but(stages=3, zero=3), tmp_path)
    for run in (SEVEN_LAYERS.but(stages=2, zero=1, replicas=2), SEVEN_LAYERS.but(stages=1, zero=3)):
        assert run_ranks(run.world_size, load, run, tmp_path) == pytest.approx(
            [loss] * run.world_size, rel=1e-6
        )
    model = PlainPipeline(SEVEN_LAYERS.specs())
    for index, layer in enumerate(model.calls):
        layer.load_state_dict(torch.load(tmp_path / "saved" / f"layer_{index:02d}-model_states.pt"))
    inputs, labels = SEVEN_LAYERS.batch(1)
    assert SEVEN_LAYERS.loss(model(inputs), labels).item() == pytest.approx(loss, rel=1e-6)


def load_stock_checkpoint(run, folder):
    stock = start(run.but(stock=True))
    train_step(run.but(stock=True), stock, 0)
    stock.save_checkpoint(str(folder))
    ours = start(run, scrambled(run))
    ours.load_checkpoint(folder)
    torch.testing.assert_close(whole_weights(ours.module), whole_weights(stock.module), rtol=0, atol=0)


def test_a_checkpoint_of_the_stock_engine_loads(tmp_path):
    run_ranks(2, load_stock_checkpoint, TIED.but(zero=1, precision="bf16"), tmp_path)
