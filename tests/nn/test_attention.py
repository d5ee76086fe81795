import copy
import functools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ds_attn import Attention, BlockLayout, Packing
from ds_attn.nn import Rotary
from ds_attn.ops import packing
from tests.nn.naive import naive_attention, packed_positions
from tests.oracle import next_seed
from tests.sgd import seed_weights

POSITIONS = packed_positions([37, 1, 10], [20, 25], length=48)
STRIDED = {"block": 16, "local_blocks": 1, "vertical_stride": 2}
LAYOUT = BlockLayout.local_strided(6, **STRIDED)
SIX_SLOPES = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])  # as the ALiBi paper's code gives


def hidden_states(seed=0):
    return torch.randn(2, 48, 48, generator=torch.Generator().manual_seed(seed))


def with_gradients(function, module):
    hidden = hidden_states().requires_grad_()
    out = function(hidden)
    return out, *torch.autograd.grad(out, [hidden, *module.parameters()], hidden_states(1))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"causal": False}, {"causal": False}),
        ({"scale": 0.1}, {"scale": 0.1}),
        ({"window": 5}, {"window": 5}),
        ({"window": (3, 2), "causal": False}, {"window": (3, 2), "causal": False}),
        ({"softcap": 1}, {"softcap": 1.0}),
        ({"sinks": True}, {}),
        ({"alibi": True}, {"alibi_slopes": SIX_SLOPES}),
        ({"alibi": [0.5] * 6}, {"alibi_slopes": torch.full((6,), 0.5)}),
        ({"dropout": 0.3}, {"dropout_p": 0.3}),
        ({"layout": LAYOUT}, {"layout": LAYOUT}),
        ({"sparsity": {"mode": "local_strided", **STRIDED}}, {"layout": LAYOUT}),
    ],
    ids=lambda value: "-".join(value),
)
def test_each_option_gives_the_oracles_output_and_gradients(arguments, options):
    module = seed_weights(Attention(48, 6, 2, **arguments))
    options = options | {"sinks": module.sinks, "seed": next_seed("cpu")}
    got = with_gradients(lambda hidden: module(hidden, POSITIONS), module)
    want = with_gradients(lambda hidden: naive_attention(module, hidden, POSITIONS, **options), module)
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def test_positions_may_be_absent_or_shared_by_all_rows():
    module, hidden, counted = seed_weights(Attention(48, 6)), hidden_states(), torch.arange(48)
    want = naive_attention(module, hidden, counted.expand(2, -1))
    for position_ids in None, counted, counted[None].int():
        torch.testing.assert_close(module(hidden, position_ids), want)


def test_dropout_is_off_in_evaluation():
    module, hidden = seed_weights(Attention(48, 6, dropout=0.5)).eval(), hidden_states()
    torch.testing.assert_close(module(hidden, POSITIONS), naive_attention(module, hidden, POSITIONS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_positions_are_read_once_for_all_layers_and_their_recomputation(monkeypatch, reentrant):
    reads, read = [], packing.read
    monkeypatch.setattr(packing, "read", lambda *arguments: reads.append(1) or read(*arguments))
    hidden, positions = hidden_states().requires_grad_(), POSITIONS.clone()
    for _ in range(3):
        hidden = checkpoint(Attention(48, 6), hidden, positions, use_reentrant=reentrant)
    hidden.sum().backward()
    assert len(reads) == 1


def test_positions_that_change_in_place_are_read_again():
    module, hidden, positions = seed_weights(Attention(48, 6)), hidden_states(), POSITIONS.clone()
    module(hidden, positions)
    positions.copy_(POSITIONS.flip(0))
    torch.testing.assert_close(module(hidden, positions), naive_attention(module, hidden, positions))


@pytest.mark.parametrize("positions", [None, POSITIONS.clone()], ids=["absent", "packed"])
def test_training_can_follow_inference_mode(positions):
    module = Attention(48, 6, alibi=[0.25] * 6, rotary=Rotary(theta=77))
    with torch.inference_mode():
        want = module(hidden_states(), positions)
    got, *_ = with_gradients(lambda hidden: module(hidden, positions), module)
    assert torch.equal(got, want)


def test_it_compiles_as_one_graph_for_every_packing():
    module, graphs = seed_weights(Attention(48, 6, 2, window=9, sinks=True, alibi=True)), []
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for positions in POSITIONS, POSITIONS.flip(0), packed_positions([48], [2, 2, 2], length=48):
        got = with_gradients(functools.partial(compiled, position_ids=positions), module)
        want = with_gradients(functools.partial(module, position_ids=positions), module)
        torch.testing.assert_close(got, want)
    assert len(graphs) == 1


def test_a_copy_and_autocast_give_the_same_result():
    module = seed_weights(Attention(48, 6, 2, qk_norm=True, sinks=True, layout=LAYOUT))
    want = module(hidden_states(), POSITIONS)
    with torch.autocast("cpu", torch.bfloat16):
        got = copy.deepcopy(module)(hidden_states(), POSITIONS)
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), want, atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_heads": 5}, r"num_heads \(5\) must divide hidden_size \(48\)"),
        ({"num_heads": 0}, "num_heads must be a positive integer, not 0"),
        ({"num_kv_heads": 4}, r"num_kv_heads \(4\) must divide num_heads \(6\)"),
        ({"head_dim": 7}, "rotary needs an even number"),
        ({"windw": 4}, '"windw" is not a known key. The nearest is "window"'),
        ({"dropout": 1.0}, '"dropout" cannot be 1.0'),
        ({"alibi": [1.0]}, "1 slopes for 6 heads"),
        ({"layout": LAYOUT, "sparsity": {}}, "either layout or sparsity"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Attention(**{"hidden_size": 48, "num_heads": 6} | arguments)


@pytest.mark.parametrize(
    ("hidden", "positions", "error", "message"),
    [
        (torch.zeros(2, 48), None, ValueError, r"hidden must be \[batch, seq, 48\]"),
        (hidden_states(), POSITIONS.float(), TypeError, r"\(hidden, position_ids, \*extras\)"),
        (hidden_states(), Packing.from_lengths([96]), TypeError, "not Packing"),
        (hidden_states(), POSITIONS[:, :47], ValueError, r"\[2, 48\], not \[2, 47\]"),
    ],
)
def test_bad_inputs_are_named(hidden, positions, error, message):
    with pytest.raises(error, match=message):
        Attention(48, 6)(hidden, positions)


@pytest.mark.parametrize(("given", "meant"), [("casual", "causal"), ("bias", "(qkv|out)_bias")])
def test_a_misspelt_keyword_is_matched_among_all_keywords(given, meant):
    with pytest.raises(ValueError, match=f'nearest is "{meant}"'):
        Attention(16, 2, **{given: True})


def test_numpy_integers_serve_as_sizes():
    layer = Attention(np.int64(16), np.int64(2), window=np.int64(3), alibi=True)
    assert layer.call_options()["window"] == 3
    assert layer(torch.randn(1, 5, 16)).shape == (1, 5, 16)


def test_a_mask_in_place_of_the_positions_gets_a_warning(recwarn):
    layer, hidden = Attention(16, 2), torch.randn(1, 5, 16)
    layer(hidden, torch.tensor([[0, 1, 0, 0, 1]]))
    assert not [warning for warning in recwarn if "attention mask" in str(warning.message)]
    with pytest.warns(UserWarning, match="looks like an attention mask"):
        layer(hidden, torch.tensor([[1, 1, 1, 0, 0]]))
