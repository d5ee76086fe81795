"""A float mask that rides between the stages of a user's own attention layers, and that nothing uses."""

import pytest
import torch
from torch import nn

import ds_attn
from ds_attn.pipeline import keep_grads
from tests.own_layers import BASIC, WIDTH, freeze, model_of, tokens
from tests.ranks import RankFailure
from tests.runs import EXACT, assert_exact, stock_error


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * 16, bias=False)
        self.out = nn.Linear(16, WIDTH)

    def forward(self, inputs):
        hidden, mask, position_ids = inputs
        q, k, v = self.qkv(hidden).unflatten(-1, (3, 2, 8)).unbind(2)
        mixed = ds_attn.attention(
            q, k, v, causal=True, packing=ds_attn.Packing.from_position_ids(position_ids)
        )
        return hidden + self.out(mixed.flatten(2)), mask, position_ids


class KeptAttention(OwnAttention):
    def forward(self, inputs):
        return keep_grads(super().forward(keep_grads(inputs)))


def masked_batch(index):
    ids, labels = tokens(index)
    return (ids, torch.zeros(2, 1, 6, 6), torch.tensor([[0, 1, 2, 0, 1, 2], [0, 0, 1, 2, 3, 4]])), labels


OWN = BASIC.but(specs=model_of(*[OwnAttention] * 4), batch=masked_batch)
KEPT = OWN.but(specs=model_of(*[KeptAttention] * 4))


@pytest.mark.distributed
@pytest.mark.parametrize("run", [OWN, OWN.but(stages=3), KEPT.but(clip=0.1)])
def test_our_engine_needs_nothing_from_the_layers(run):
    assert_exact(run)


@pytest.mark.distributed
@pytest.mark.parametrize("run", [KEPT, KEPT.but(stages=3), KEPT.but(before=freeze("0.", "1.", "2."))])
def test_keep_grads_is_enough_on_the_stock_engine(run):
    assert stock_error(run) <= EXACT


@pytest.mark.distributed
def test_stock_engine_fails_without_it():
    with pytest.raises(RankFailure, match=r"assert buffer\.grad is not None"):
        stock_error(OWN)


@pytest.mark.parametrize("container", [tuple, list])
def test_every_float_gets_a_graph_and_a_gradient(container):
    used, unused = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)
    integers = torch.arange(2)
    kept = keep_grads(container([used, unused, torch.ones(1), integers, None]))
    assert type(kept) is container
    assert kept[2].requires_grad
    assert kept[3] is integers
    assert kept[4] is None
    (2 * kept[0]).sum().backward()
    assert used.grad.tolist() == [2, 2]
    assert unused.grad.tolist() == [0, 0, 0]


def test_a_lone_tensor_stays_alone_and_evaluation_gets_no_graph():
    assert keep_grads(torch.ones(2)).requires_grad
    with torch.no_grad():
        assert not keep_grads((torch.ones(2), torch.ones(2)))[0].requires_grad
