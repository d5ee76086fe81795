import functools

import pytest
import torch
from deepspeed.pipe import LayerSpec

from ds_attn import BlockLayout, backends
from ds_attn.ops import function
from ds_attn.pipeline import (
    AttentionLayer,
    EmbeddingLayer,
    HeadLayer,
    MlpLayer,
    causal_lm_loss,
    decoder_specs,
)
from tests.nn.naive import naive_attention
from tests.pipeline.decoders import VOCAB, config_for, expected_update, micro_batches, pipeline_update
from tests.ranks import run_ranks
from tests.sgd import PlainPipeline, seed_weights, update_error


def with_float_mask(batches):
    mask = torch.full((2, 1, 33, 33), -torch.inf).triu(1)
    return [((*inputs, mask.clone()), labels) for inputs, labels in batches]


@pytest.mark.parametrize("layer", [AttentionLayer(16, 2), MlpLayer(16)], ids=["attention", "mlp"])
def test_a_layer_returns_the_form_that_it_was_given(layer):
    hidden, positions = torch.randn(1, 5, 16), torch.arange(5)[None]
    mask, flags = torch.randn(1, 1, 5, 5, requires_grad=True), torch.tensor([True])
    out, *rest = layer((hidden, positions, mask, flags))
    torch.testing.assert_close(rest, [positions, mask, flags])
    torch.testing.assert_close(layer(hidden), out)
    torch.testing.assert_close(layer((hidden,)), (out,))
    out.sum().backward()
    assert torch.equal(mask.grad, torch.zeros_like(mask))


def test_a_mask_in_the_place_of_the_positions_is_named():
    with pytest.raises(TypeError, match=r"the order is \(hidden, position_ids, \*extras\)"):
        AttentionLayer(16, 2)((torch.randn(1, 5, 16), torch.zeros(1, 1, 5, 5), torch.arange(5)[None]))


def test_documents_do_not_see_each_other():
    model = seed_weights(PlainPipeline(decoder_specs(VOCAB, 16, 2, 4, 2)))
    ids, positions = torch.arange(9)[None], torch.tensor([[0, 1, 2, 3, 0, 1, 2, -1, -1]])
    torch.testing.assert_close(model((ids, positions))[:, 4:7], model(ids[:, 4:7]))


@pytest.mark.distributed
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
@pytest.mark.parametrize(("stages", "tied"), [(2, False), (3, True)])
def test_a_float_mask_crosses_the_stages(stages, tied, stock):
    specs, batches = decoder_specs(VOCAB, 16, 2, 4, 2, tie_embeddings=tied), with_float_mask(micro_batches(3))
    got = run_ranks(stages, pipeline_update, specs, stages, config_for(3), batches, stock)
    # The stock engine averages the micro-batches' losses, however many labels each has.
    want = expected_update(specs, batches, weigh=None) if stock else expected_update(specs, batches)
    assert update_error(got, want) <= 1e-5


@pytest.mark.distributed
def test_positions_alone_cross_three_stages_of_the_stock_engine():
    specs, batches = decoder_specs(VOCAB, 16, 2, 4, 2), micro_batches(3)
    got = run_ranks(3, pipeline_update, specs, 3, config_for(3), batches, stock=True)
    assert update_error(got, expected_update(specs, batches, weigh=None)) <= 1e-5


STRIDED = {"block": 16, "local_blocks": 1, "vertical_stride": 2}
DROPOUT_SEED = 1234567
# A section, and the oracle's options for the attention layers in turn.
SECTIONS = [
    ({"window": 5}, [{"window": 5}]),
    ({"softcap": 0.5}, [{"softcap": 0.5}]),
    ({"dropout": 0.25}, [{"dropout_p": 0.25, "seed": DROPOUT_SEED}]),
    (
        {"sparsity": {"mode": "local_strided", **STRIDED}},
        [{"layout": BlockLayout.local_strided(4, **STRIDED)}],
    ),
    ({"alibi": True}, [{"alibi_slopes": 4.0 ** -torch.arange(1, 5)}]),
    ({"sinks": True}, [{}]),
    ({"layers": [{"window": 3}, {}]}, [{"window": 3}, {}]),
]


def unnumbered_specs():
    """On two stages, the first has one attention layer and the second two."""
    attention, mlp = LayerSpec(AttentionLayer, 16, 4, 2), LayerSpec(MlpLayer, 16)
    return [
        LayerSpec(EmbeddingLayer, VOCAB, 16),
        attention,
        mlp,
        attention,
        attention,
        LayerSpec(HeadLayer, 16, VOCAB),
    ]


def update_for_each_section():
    function.draw_seed = lambda device: torch.tensor([DROPOUT_SEED])
    return [
        pipeline_update(unnumbered_specs(), 2, config_for(**section), micro_batches(2))
        for section, _ in SECTIONS
    ]


@functools.cache
def updates_by_section():
    return list(zip(*run_ranks(2, update_for_each_section), strict=True))


@pytest.mark.distributed
@pytest.mark.parametrize("number", range(len(SECTIONS)), ids=[next(iter(section)) for section, _ in SECTIONS])
def test_each_key_alone_changes_a_two_stage_update_to_the_oracles(number):
    section, options = SECTIONS[number]
    model = seed_weights(PlainPipeline(unnumbered_specs()))
    attentions = [layer.attention for layer in model.calls if isinstance(layer, AttentionLayer)]
    for index, module in enumerate(attentions):
        if "sinks" in section:
            module.sinks = torch.nn.Parameter(torch.zeros(4))
        module.forward = functools.partial(
            naive_attention, module, sinks=module.sinks, **options[index % len(options)]
        )
    want = expected_update(model, micro_batches(2))
    assert update_error(list(updates_by_section()[number]), want) <= 1e-5
    without = expected_update(unnumbered_specs(), micro_batches(2))
    assert update_error({name: want[name] for name in without}, without) > 0.01


def backend_requests():
    requests, choose = set(), backends.choose

    def recorded(name, inputs, options):
        requests.add((name, options.deterministic))
        return choose(name, inputs, options)

    backends.choose = recorded
    config = config_for(backend="reference", deterministic=True)
    return pipeline_update(unnumbered_specs(), 2, config, micro_batches(2)), requests


@pytest.mark.distributed
def test_backend_and_deterministic_reach_every_stage():
    updates, requests = zip(*run_ranks(2, backend_requests), strict=True)
    assert requests == ({("reference", True)},) * 2
    assert update_error(list(updates), expected_update(unnumbered_specs(), micro_batches(2))) <= 1e-5


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: HeadLayer(16, 9, logit_softcap=0.0), "logit_softcap"),
        (lambda: EmbeddingLayer(9, 16, padding_idx=9), "padding_idx"),
        (lambda: MlpLayer(16, norm_eps=-1), "norm_eps"),
        (lambda: decoder_specs(9, 16, 2, 2, layers={"window": 3}), "layers must be a list"),
        (lambda: causal_lm_loss((torch.ones(1, 2, 9),), torch.ones(1, 2).long()), "with a head"),
    ],
)
def test_a_value_that_could_not_train_is_named(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()
