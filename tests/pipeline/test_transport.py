"""What crosses between stages, with users' own layers: exact on our engine, and wrong on DeepSpeed's."""

import functools
import threading

import pytest
import torch
from torch import nn

from ds_attn.pipeline.transport import Parcel
from tests.own_layers import BASIC, WIDTH, Block, freeze, model_of, tokens
from tests.ranks import RankFailure, run_ranks
from tests.runs import assert_exact, on_rank, start, stock_error, train

pytestmark = pytest.mark.distributed

WRONG = 0.05


def add_constant_mask(hidden):
    return hidden, torch.ones(hidden.shape[:2])


class AddLearnedScale(Block):
    def forward(self, hidden):
        return super().forward(hidden), self.update(hidden)


class CompareOnly(Block):
    def forward(self, inputs):
        hidden, scale = inputs
        return hidden + self.update(hidden) * (scale > 0)


class UseBoth(Block):
    def forward(self, inputs):
        return inputs[0] + self.update(inputs[0] * inputs[-1])


@pytest.mark.parametrize(
    "run",
    [
        BASIC.but(specs=model_of(AddLearnedScale, Block, Block, Block), stages=3),
        BASIC.but(specs=model_of(Block, AddLearnedScale, CompareOnly, Block)),
        BASIC.but(specs=model_of(add_constant_mask, Block, Block, Block), stages=3),
        BASIC.but(before=freeze("0.", "1.", "2.")),
    ],
    ids=["passed on and unused", "only compared", "constant", "frozen first stage"],
)
def test_floats_without_a_gradient_or_a_graph(run):
    assert_exact(run)


def clamp_gradients(model):
    model.hook_calls = 0

    def clamp(gradient):
        model.hook_calls += 1
        return gradient.clamp(-0.003, 0.003)

    for parameter in model.parameters():
        parameter.register_hook(clamp)


def count_hook_calls(run):
    engine = start(run)
    result = train(run, engine)
    assert engine.module.hook_calls == len(result[0]) * run.steps * run.accumulation
    return result


SEVERAL_FLOATS = BASIC.but(
    specs=model_of(Block, AddLearnedScale, UseBoth, Block), before=clamp_gradients, lr=8
)


@pytest.mark.parametrize("interval", [0, 1])
def test_several_floats_take_one_backward_pass(interval):
    assert_exact(SEVERAL_FLOATS.but(interval=interval), count_hook_calls)


def test_stock_engine_runs_hooks_once_for_each_float():
    assert stock_error(SEVERAL_FLOATS) > WRONG


class PutIntegersBetween(AddLearnedScale):
    def forward(self, hidden):
        hidden, scale = super().forward(hidden)
        return hidden, torch.arange(hidden.numel(), dtype=torch.int32).view(hidden.shape), scale


INTEGERS_BETWEEN = BASIC.but(specs=model_of(PutIntegersBetween, Block, Block, UseBoth), stages=3)


def test_integers_between_floats_cross_three_stages():
    assert_exact(INTEGERS_BETWEEN)


def test_stock_engine_receives_a_gradient_into_integers():
    assert stock_error(INTEGERS_BETWEEN) > WRONG


def tokens_with_cu_seqlens(index):
    ids, labels = tokens(index, rows=1)
    return (ids, torch.tensor([[0, 1, 2, 4, 6], [0, 3, 6], [0, 6], [0, 5, 6]][index % 4])), labels


class ScaleByDocuments(Block):
    def forward(self, inputs):
        hidden, cu_seqlens = inputs
        return hidden + self.update(hidden) * len(cu_seqlens)


SHRINKING = BASIC.but(specs=model_of(Block, Block, ScaleByDocuments, Block), batch=tokens_with_cu_seqlens)


def test_shapes_change_without_dynamic_shape():
    assert_exact(SHRINKING)
    assert_exact(
        BASIC.but(batch=functools.partial(tokens, lengths=(17, 64, 33, 128)), stages=3, accumulation=4)
    )


def test_stock_engine_misreads_a_shrinking_tensor():
    assert stock_error(SHRINKING) > WRONG


class Scatter(Block):
    def forward(self, hidden):
        summary = self.update(hidden).mean(1, keepdim=True).expand_as(hidden)
        nested = {"scalar": hidden.square().mean(), "nothing": hidden[:0], "text": "x" * 3000}
        flags = torch.arange(hidden.size(1)) % 2 == 0
        return [
            hidden.transpose(0, 1),
            None,
            3,
            (summary, summary),
            nested,
            flags,
            hidden[0, 0, ::8].double(),
        ]


class Gather(Block):
    def forward(self, inputs):
        assert isinstance(inputs, list)
        turned, none, three, (summary, again), nested, flags, single = inputs
        assert (none, three, len(nested["text"]), len(nested["nothing"])) == (None, 3, 3000, 0)
        assert again is summary
        assert (flags.dtype, single.dtype) == (torch.bool, torch.float64)
        hidden = turned.transpose(0, 1) + summary * flags[:, None] + nested["scalar"] + single.float()
        return hidden + self.update(hidden)


def identity(value):
    return value


def test_any_strides_and_plain_values_cross():
    assert_exact(BASIC.but(specs=model_of(Scatter, identity, identity, Gather), stages=3))


def test_a_value_that_cannot_cross_is_named():
    with pytest.raises(TypeError, match=r"entry 1 of the output of layer 4 \(Block\), a lock"):
        Parcel.of((torch.ones(1), threading.Lock()), "layer 4 (Block)")
    with pytest.raises(TypeError, match=r"entry 0 .*sparse"):
        Parcel.of(torch.eye(2).to_sparse(), "layer 0")


def add_lock(hidden):
    return hidden, threading.Lock()


def test_the_engine_names_the_layer():
    with pytest.raises(RankFailure, match=r"entry 1 of the output of layer 2 \(add_lock\)"):
        run_ranks(2, on_rank, BASIC.but(specs=model_of(Block, add_lock, Block, Block)))


def add_flags_and_positions(hidden):
    positions = torch.arange(hidden.size(1))
    return hidden, positions % 2 == 0, positions


class UsePositions(Block):
    def forward(self, inputs):
        hidden, flags, positions = inputs
        return hidden + self.update(hidden) * (flags + positions.float())[:, None]


def with_bool_tensors(run):
    engine = start(run)
    engine.has_bool_tensors = True
    return train(run, engine)


INTEGERS_LAST = BASIC.but(specs=model_of(Block, add_flags_and_positions, UsePositions, Block), lr=0.05)


def test_has_bool_tensors_changes_nothing():
    assert_exact(INTEGERS_LAST, with_bool_tensors)


def test_stock_engine_casts_the_last_tensor_to_bool():
    assert stock_error(INTEGERS_LAST, with_bool_tensors) > WRONG


def test_a_stage_may_begin_in_place():
    linear = functools.partial(nn.Linear, WIDTH, WIDTH)
    assert_exact(BASIC.but(specs=functools.partial(in_place_specs, linear)))


def in_place_specs(linear):
    return model_of(Block, linear(), nn.ReLU(inplace=True), Block)()


@pytest.mark.parametrize("split", [True, False])
def test_model_ranks_carry_a_slice_each(split):
    keys = {"pipe_partitioned": split, "grad_partitioned": True}
    odd = functools.partial(tokens, lengths=(5, 3), rows=1)
    assert_exact(SEVERAL_FLOATS.but(model_ranks=2, batch=odd, config={"pipeline": keys}))
