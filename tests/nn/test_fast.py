"""The written-out layers against the modules' own code: on the GPU, and through Triton's interpreter."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import ds_attn
from ds_attn.nn import Rotary, fast
from ds_attn.nn.fast import node
from ds_attn.nn.fast.products import Products
from ds_attn.nn.linear import AdaptableLinear
from ds_attn.pipeline import AttentionLayer, MlpLayer
from tests.decoder_runs import DECODER, decoder, mask_embedding_rows, one_row
from tests.nn.graphs import graphs_anywhere
from tests.ranks import run_ranks
from tests.runs import bound, plain, start, train
from tests.sgd import seed_weights, update_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = {
    "llama": ({}, {}),
    "qwen": ({"qk_norm": True, "qkv_bias": True, "out_bias": True}, {"bias": True, "activation": "gelu"}),
    "gemma": ({"qk_norm": True, "zero_centered_norm": True, "sinks": True}, {"activation": "gelu_tanh"}),
    "lora": ({"rotary": None, "alibi": True}, {"activation": "silu"}),
    "uneven lora": ({}, {"activation": "relu"}),
}


@contextlib.contextmanager
def path(is_fast):
    """Counts the written-out nodes that it runs."""
    with (
        mock.patch.object(fast, "runs_kernels", lambda hidden: is_fast),
        graphs_anywhere(),
        mock.patch.object(
            node.WrittenOut, "__call__", autospec=True, side_effect=node.WrittenOut.__call__
        ) as nodes,
    ):
        yield nodes


def block(kind, width=24, head_dim=12, tile_tokens=None, **settings):
    attention, mlp = KINDS[kind]
    layers = torch.nn.Sequential(
        AttentionLayer(width, 3, 1, head_dim=head_dim, **{"backend": "reference"} | attention | settings),
        MlpLayer(width, width + 8, **mlp),
    )
    layers[1].mlp.tile_tokens = tile_tokens
    if kind.endswith("lora"):
        layers.requires_grad_(False)
        for linear in (module for module in layers.modules() if isinstance(module, AdaptableLinear)):
            for part in sorted({0, len(linear.parts) - 1}):  # none for the keys
                rank = 8 + 4 * part * (kind == "uneven lora")
                linear.add_adapter(f"part{part}", range(part, part + 1), rank, 0.5, 0.0)
    return seed_weights(layers).to(DEVICE)


def gradients(layers, length=3, run=lambda layers, inputs: layers(inputs), micro_batches=2):
    weight, found = layers[0].norm.weight, {}
    for index in range(micro_batches):
        hidden = torch.randn(2, length, len(weight), generator=torch.Generator().manual_seed(index))
        hidden = hidden.bfloat16().to(weight).requires_grad_()
        positions = torch.stack([torch.arange(length), torch.arange(length) % (length - 1)]).to(DEVICE)
        out = run(layers, (hidden, positions))[0]
        out.float().sin().sum().backward()
        found |= {f"out {index}": out.detach(), f"hidden {index}": hidden.grad}
    found |= {name: p.grad for name, p in layers.named_parameters() if p.requires_grad}
    return {name: tensor.float().cpu() for name, tensor in found.items()}


@pytest.mark.parametrize(
    ("kind", "tile_tokens"), [*((kind, None) for kind in KINDS), ("qwen", 4), ("lora", 4)]
)
def test_outputs_and_accumulated_gradients_are_the_plain_path_s(kind, tile_tokens):
    with path(False):
        want = gradients(block(kind))
        assert update_error(gradients(block(kind, tile_tokens=tile_tokens)), want) < 1e-5
    with path(True) as nodes:
        assert update_error(gradients(block(kind, tile_tokens=tile_tokens)), want) < 1e-5
    assert nodes.call_count == (6 if kind == "gemma" else 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tile_tokens"), [("llama", None), ("qwen", 1000), ("lora", None)])
def test_half_precision_is_as_accurate_as_on_the_plain_path(kind, tile_tokens):
    def found(is_fast, dtype):
        with path(is_fast):
            return gradients(block(kind, 640, 64, tile_tokens).to(dtype), 1501)

    want = found(False, torch.float32)
    assert update_error(found(True, torch.bfloat16), want) <= 2 * update_error(
        found(False, torch.bfloat16), want
    )


def test_adapters_in_the_gate_s_kernel_span_many_tiles(monkeypatch):
    from ds_attn.nn.fast import adapted_gate

    for name in ("_FORWARD", "_BACKWARD"):
        monkeypatch.setattr(adapted_gate, name, adapted_gate._Tiling(16, 16, 2, 1, 4))
    with path(False):
        want = gradients(block("lora", width=32), length=19, micro_batches=1)
    with path(True), mock.patch.object(adapted_gate, "add_up", side_effect=adapted_gate.add_up) as sums:
        assert update_error(gradients(block("lora", width=32), length=19, micro_batches=1), want) < 1e-5
    assert [len(call.args[0]) for call in sums.call_args_list] == [2, 2, 3]


def test_the_norms_gradients_are_whole_when_a_program_takes_many_tokens(monkeypatch):
    for module in ("kernels", "heads"):
        monkeypatch.setattr(f"ds_attn.nn.fast.{module}.SUMMING_PROGRAMS", 2)
    monkeypatch.setattr("ds_attn.nn.fast.kernels._TILE", 32)
    with path(False):
        want = gradients(block("gemma"), micro_batches=1)
    with path(True):
        assert update_error(gradients(block("gemma"), micro_batches=1), want) < 1e-5


@pytest.mark.parametrize("run", [torch.nn.Module.__call__, ds_attn.checkpoint])
def test_dropout_draws_the_plain_path_s_mask(run):
    def found(is_fast):
        torch.manual_seed(0)
        with path(is_fast):
            return gradients(block("llama", dropout=0.5), run=run, micro_batches=1)

    assert update_error(found(True), found(False)) < 1e-5


@pytest.mark.parametrize(
    ("small", "half"),
    [
        ("lora_B_all", torch.float16),
        pytest.param("lora_B_all", torch.bfloat16, marks=pytest.mark.gpu),  # the interpreter multiplies none
        ("bias", torch.float16),
        ("bias", torch.bfloat16),
    ],
)
def test_a_small_term_is_not_rounded_away_against_a_large_residual(small, half):
    torch.manual_seed(0)
    linear = AdaptableLinear(64, (64,), bias=small == "bias")
    if small != "bias":
        linear.add_adapter("all", range(1), 8, 1.0, 0.0)
        torch.nn.init.normal_(linear.lora_A_all, std=0.05)
    inputs, residual = torch.randn(2, 2000, 64).to(DEVICE, half)

    @torch.no_grad()
    def effect(dtype):
        products, outputs = Products(linear.to(DEVICE, dtype)), []
        for value in (0.0, torch.finfo(half).eps / 2):
            getattr(linear, small).fill_(value)
            rows, large = inputs.to(dtype), 16 * residual.to(dtype)
            products.add_to_residual(rows, products.narrow(rows), large, total := torch.empty_like(large))
            outputs.append(total.float())
        return (outputs[1] - outputs[0]).flatten()

    got, want = effect(half), effect(torch.float32)
    assert float(got @ want / (want @ want)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rank", [1, 16, 40])
def test_an_adapter_of_any_rank_is_added_with_the_residual(rank):
    from ds_attn.nn.fast.adapted_sum import add_term_and_residual

    torch.manual_seed(0)
    shapes = (37, 150), (37, 150), (37, rank), (150, rank)
    total, residual, narrow, up = (torch.randn(shape, device=DEVICE) for shape in shapes)
    want = total + residual + 0.5 * narrow @ up.T
    add_term_and_residual(total, residual, narrow, up, 0.5)
    torch.testing.assert_close(total, want)


class NarrowRotary(Rotary):
    def frequencies(self, head_dim, length, device):
        return super().frequencies(head_dim // 3, length, device)


def test_a_rotary_that_turns_part_of_each_head_is_honoured():
    def found(is_fast):
        layers = block("llama")
        layers[0].attention.rotary = NarrowRotary()
        with path(is_fast):
            return gradients(layers, micro_batches=1)

    assert update_error(found(True), found(False)) < 1e-5


def test_hooks_see_what_they_see_on_the_plain_path():
    def observed(is_fast):
        layers, seen = block("llama"), []
        up, down, out = layers[1].mlp.gate_up_proj, layers[1].mlp.down_proj, layers[0].attention.o_proj
        up.weight.register_hook(lambda gradient: gradient.square())
        down.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        accumulator = torch.autograd.graph.get_gradient_edge(out.weight).node
        accumulator.register_prehook(lambda gradients: (gradients[0] * 3,))
        with path(is_fast):
            return gradients(layers) | {f"seen {index}": tensor.cpu() for index, tensor in enumerate(seen)}

    assert update_error(observed(True), observed(False)) < 1e-5


def test_asking_autograd_for_a_gradient_leaves_the_accumulated_one_alone():
    layer, hidden = block("llama")[1], torch.randn(1, 3, 24, device=DEVICE, requires_grad=True)
    weight = layer.mlp.down_proj.weight
    with path(True):
        loss = layer(hidden).sum()
    loss.backward(retain_graph=True)
    once, memory = weight.grad.clone(), weight.grad.data_ptr()
    loss.backward(inputs=[hidden], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True)[0], once)
    torch.testing.assert_close(weight.grad, once)
    loss.backward()
    torch.testing.assert_close(weight.grad, 2 * once)
    assert weight.grad.data_ptr() == memory


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.down_proj.register_forward_hook(lambda *_: None),
        lambda layer: layer.norm.register_full_backward_hook(lambda *_: None),
        lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.mlp.down_proj),
        lambda layer: setattr(layer.mlp, "forward", torch.nn.functional.relu),
        lambda layer: layer.mlp.down_proj.add_adapter("down", range(1), 2, 1.0, dropout=0.5),
    ],
)
def test_a_module_that_must_be_called_gets_the_plain_path(change):
    layer = block("llama")[1]
    change(layer)
    with path(True) as nodes:
        layer(torch.randn(1, 3, 24, device=DEVICE))
    assert not nodes.called


@pytest.mark.parametrize("tile_tokens", [None, 4])
def test_recomputation_skips_the_last_product(tile_tokens):
    with path(False):
        want = gradients(block("llama"), micro_batches=1)
    layers = block("llama", tile_tokens=tile_tokens)

    def watch(name):
        return mock.patch.object(Products, name, autospec=True, side_effect=getattr(Products, name))

    with path(True), watch("forward") as first, watch("add_to_residual") as last:
        assert update_error(gradients(layers, run=ds_attn.checkpoint, micro_batches=1), want) < 1e-5
    weights = [call.args[0].weight for call in first.call_args_list + last.call_args_list]
    counts = [sum(weight is linear.weight for weight in weights) for linear in layers[1].mlp.children()]
    assert counts == ([2, 1] if tile_tokens is None else [4, 2])


def hook_some_weights(model):
    mask_embedding_rows(model)
    for name, parameter in model.named_parameters():
        if name.endswith("o_proj.weight"):
            parameter.register_hook(lambda gradient: gradient * 0.5)


def updates_and_nodes(*runs):
    results = []
    for run in runs:
        with path(True) as nodes:
            results.append((train(run, start(run))[0], nodes.call_count))
        print(
            f"ZeRO-{run.zero} on {run.stages} stages has run {nodes.call_count} written-out nodes", flush=True
        )
    return results


def engine_runs(run, tile_tokens):
    tiled = {
        "ds_attn": {"tile_tokens": tile_tokens, "keep_attention": True},
        "activation_checkpointing": {"cpu_checkpointing": True},
    }
    return [
        run.but(zero=1),
        run.but(zero=2, stages=1, replicas=2, interval=2, config=tiled),
        run.but(zero=3, stages=1, replicas=2, interval=2, config=tiled),
        run.but(zero=1, interval=1, config={"ds_attn": {"schedule": "zero_bubble"}}),
    ]


def assert_engines_are_exact(run, tile_tokens, **options):
    runs = engine_runs(run, tile_tokens)
    for run, results in zip(
        runs, zip(*run_ranks(2, updates_and_nodes, *runs, **options), strict=True), strict=True
    ):
        assert update_error([updates for updates, _ in results], plain(run)) <= bound(run)
        assert all((nodes > 0) == (run.zero < 3) for _, nodes in results)


def uneven_rows(index, unit):
    return one_row(index, [2 * unit, (2 + index // 2 * 3) * unit])


@pytest.mark.distributed
@pytest.mark.skipif(DEVICE == "cuda", reason="CPU ranks need Triton's interpreter")
def test_engines_give_the_plain_update():
    batch = functools.partial(uneven_rows, unit=1)
    assert_engines_are_exact(DECODER.but(batch=batch, steps=1, after=hook_some_weights), 3)


@pytest.mark.gpu
@pytest.mark.distributed
def test_engines_give_the_plain_update_on_the_gpu():
    run = DECODER.but(specs=decoder(256, qk_norm=True), batch=functools.partial(uneven_rows, unit=4))
    assert_engines_are_exact(run.but(precision="bf16", steps=1, after=hook_some_weights), 15, gpu=True)
