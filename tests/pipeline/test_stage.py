"""How a stage runs its layers: checkpoint intervals, subclasses and seeds."""

import deepspeed
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from tests.own_layers import BASIC, TIED, Block, freeze, model_of
from tests.ranks import run_ranks
from tests.runs import assert_exact, on_rank, start, stock_error, train
from tests.sgd import seed_weights

pytestmark = pytest.mark.distributed

NON_REENTRANT = {"pipeline": {"use_reentrant": False}}


def count_forward_passes(run):
    engine, calls = start(run), []
    for layer in engine.module.modules():
        if isinstance(layer, Block):
            layer.up.register_forward_pre_hook(lambda *_: calls.append(1))
    result = train(run, engine)
    assert len(calls) == 2 * 2 * run.steps * run.accumulation  # two blocks, each computed twice
    return result


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("interval", [1, 2])
def test_the_embedding_trains_under_each_interval(interval, reentrant):
    assert_exact(
        TIED.but(interval=interval, config={"pipeline": {"use_reentrant": reentrant}}), count_forward_passes
    )


def reentrant(function, *args):
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=True)


@pytest.mark.parametrize(
    "function", [{}, {"activation_checkpoint_func": reentrant}], ids=["default", "the user's"]
)
def test_layers_after_a_frozen_embedding_train(function):
    options = {"activation_checkpoint_interval": 1, **function}
    assert_exact(BASIC.but(module_options=options, before=freeze("0.")), count_forward_passes)


def test_stock_engine_leaves_layers_untrained():
    blocks_only = {"checkpointable_layers": ["Block"]}
    assert stock_error(BASIC.but(stages=1, interval=1, before=freeze("0."), module_options=blocks_only)) > 0.1


class Wrap(Block):
    def forward(self, hidden):
        return (super().forward(hidden),)


class TakeFirst(Block):
    def forward(self, inputs):
        return super().forward(inputs[0]) + torch.zeros(2, 1, 1)  # of a bare tensor, [0] is one sample


ONE_TUPLE = BASIC.but(specs=model_of(Wrap, TakeFirst, Wrap, TakeFirst), interval=1, config=NON_REENTRANT)


def test_a_one_tuple_stays_a_tuple():
    assert_exact(ONE_TUPLE)
    assert_exact(ONE_TUPLE.but(stages=3))


def test_stock_engine_unwraps_a_one_tuple():
    assert stock_error(ONE_TUPLE) > 0.1


class Counting(deepspeed.PipelineModule):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_additional_losses(self):
        return {"constant": torch.tensor(3.0)}


def with_subclass(run):
    model = seed_weights(Counting(run.specs(), run.stages, loss_fn=run.loss, partition_method="uniform"))
    engine = start(run, model)
    result = train(run, engine)
    assert isinstance(engine.module, Counting)
    assert model.calls == run.steps * run.accumulation
    assert engine.get_additional_losses() == {"constant": 3.0}
    return result


def test_a_users_subclass_keeps_its_methods():
    assert_exact(ONE_TUPLE.but(replicas=2), with_subclass)


class Dropping(Block):
    def update(self, hidden):
        return nn.functional.dropout(super().update(hidden), 0.5)


def seeded(run):
    torch.manual_seed(5)
    return on_rank(run)


@pytest.mark.parametrize("seed_layers", [False, True])
def test_checkpointing_keeps_the_dropout_masks(seed_layers):
    run = BASIC.but(
        specs=model_of(*[Dropping] * 4), module_options={"seed_layers": seed_layers}, accumulation=3
    )
    torch.testing.assert_close(*(run_ranks(2, seeded, run.but(interval=interval)) for interval in (0, 2)))
