"""Layers that run as CUDA graphs give the plain update: on the GPU, and on a CPU with graphs emulated."""

import functools
from unittest import mock

import pytest
import torch

from ds_attn.nn.fast.gradient_sums import GradientSums
from ds_attn.nn.fast.recording import Recording
from ds_attn.nn.linear import AdaptableLinear
from ds_attn.pipeline import AttentionLayer, MlpLayer, recorder
from tests.decoder_runs import DECODER, decoder, one_row
from tests.nn.graphs import graphs_anywhere
from tests.nn.test_fast import DEVICE, block, gradients, hook_some_weights, path
from tests.ranks import run_ranks
from tests.runs import bound, plain, start, train
from tests.sgd import update_error

ON_GPU = DEVICE == "cuda"
pytestmark = [pytest.mark.gpu] * ON_GPU


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(recorder, "_LEAST_STREAK", 1)


class Stage:
    """Runs a block as a stage does, with a step for each micro-batch."""

    def __init__(self, layers):
        self.recorder = recorder.Recorder([dict(enumerate(layers))], ())
        (self.run,) = self.recorder.runs.values()
        self.usual = mock.Mock(side_effect=layers)

    def __call__(self, layers, inputs):
        self.recorder.start_step()
        return self.run(inputs, self.usual)


def warm_stage(layers):
    gradients(layers, run=(stage := Stage(layers)), micro_batches=1)
    layers.zero_grad()
    stage.usual.reset_mock()
    return stage


def assert_as_plain(scenario, kind="llama", usual_calls=0, **options):
    with path(False):
        want = scenario(block(kind, **options), lambda layers, inputs: layers(inputs))
    with path(True):
        stage = warm_stage(layers := block(kind, **options))
        assert update_error(scenario(layers, stage), want) < 1e-5
    assert stage.usual.call_count == usual_calls
    return stage


@pytest.mark.parametrize(("kind", "tile_tokens"), [("qwen", None), ("lora", None), ("llama", 4)])
def test_outputs_and_accumulated_gradients_are_the_plain_path_s(kind, tile_tokens):
    stage = assert_as_plain(lambda layers, run: gradients(layers, run=run), kind, tile_tokens=tile_tokens)
    (recording,) = stage.run.recordings
    assert [one.grad.data_ptr() for one in recording.sums.parameters] == recording.sums._addresses


@pytest.mark.parametrize("most_waiting", [1, 10**6])
def test_a_weight_that_two_layers_share_gets_both_gradients(monkeypatch, most_waiting):
    def with_one_norm():
        layers = block("llama")
        layers[1].norm.weight = layers[0].norm.weight
        return layers

    monkeypatch.setattr("ds_attn.nn.fast.recording._MOST_WAITING", most_waiting)
    with path(False):
        want = gradients(with_one_norm())
    with path(True):
        stage = warm_stage(layers := with_one_norm())
        assert update_error(gradients(layers, run=stage), want) < 1e-5
    assert not stage.usual.called


@pytest.mark.gpu
@pytest.mark.parametrize("length", [100, 1501])  # dK and dV are whole, or summed from parts
def test_the_cuda_backend_writes_the_same_bits_into_a_recording(length):
    layers = block("qwen", 640, 64, backend="cuda", deterministic=True).bfloat16()
    gradients(layers, length, stage := Stage(layers), micro_batches=1)
    padded = torch.arange(length, device=DEVICE).masked_fill(torch.arange(length, device=DEVICE) > 70, -1)
    for change in (lambda positions: positions, lambda positions: torch.stack([positions[0], padded])):
        found = []
        for run in (stage, torch.nn.Module.__call__):
            layers.zero_grad()
            changed = lambda layers, inputs: run(layers, (inputs[0], change(inputs[1])))  # noqa: B023, E731
            found.append(gradients(layers, length, changed, micro_batches=1))
        torch.testing.assert_close(found[0]["hidden 0"], found[1]["hidden 0"], rtol=0, atol=0)
        assert update_error(*found) < 2**-8  # a weight's gradient is added to zeros, by another kernel
    assert stage.usual.call_count == 1


def inputs_of(seed, *positions):
    hidden = torch.randn(2, 3, 24, generator=torch.Generator().manual_seed(seed))
    return hidden.to(DEVICE).requires_grad_(), torch.tensor([positions, positions], device=DEVICE)


def parameter_gradients(layers):
    return {name: p.grad.cpu().clone() for name, p in layers.named_parameters() if p.grad is not None}


def test_micro_batches_in_flight_keep_their_own_activations_and_documents():
    def scenario(layers, run):
        first, second = run(layers, inputs_of(0, 0, 1, 2))[0], run(layers, inputs_of(1, 7, 0, 1))[0]
        first.sin().sum().backward()
        third = run(layers, inputs_of(2, 4, 5, 0))[0]
        (loss := second.cos().sum()).backward(retain_graph=True)
        third.sin().sum().backward()
        loss.backward()
        return parameter_gradients(layers) | {"first": first.detach().cpu()}

    assert len(assert_as_plain(scenario).run.recordings) == 2


def test_hooks_that_come_later_see_each_micro_batch_s_gradient():
    def scenario(layers, run):
        seen, mlp = [], layers[1].mlp
        accumulator = torch.autograd.graph.get_gradient_edge(mlp.gate_up_proj.weight).node
        for register in (
            lambda: mlp.down_proj.weight.register_hook(torch.square),
            lambda: mlp.down_proj.weight.register_post_accumulate_grad_hook(
                lambda p: seen.append(p.grad * 1)
            ),
            lambda: accumulator.register_prehook(lambda given: (given[0] * 3,)),
            lambda: accumulator.register_hook(lambda _, given: seen.append(given[0] * 1)),
        ):
            run(layers, inputs_of(0, 0, 1, 2))[0].sin().sum().backward()
            with register():
                run(layers, inputs_of(1, 0, 1, 2))[0].sin().sum().backward()
        return parameter_gradients(layers) | {index: tensor.cpu() for index, tensor in enumerate(seen)}

    assert_as_plain(scenario)


def test_gradients_that_are_asked_for_or_kept_leave_the_accumulated_ones_alone():
    def scenario(layers, run):
        weight, inputs = layers[1].mlp.down_proj.weight, inputs_of(0, 0, 1, 2)
        loss = run(layers, inputs)[0].sin().sum()
        loss.backward(retain_graph=True)
        asked = torch.autograd.grad(loss, [inputs[0], weight], retain_graph=True)
        loss.backward(inputs=[inputs[0]])
        kept = weight.grad
        layers.zero_grad()
        run(layers, inputs_of(1, 0, 1, 2))[0].sin().sum().backward()
        return parameter_gradients(layers) | {index: one.cpu() for index, one in enumerate([kept, *asked])}

    assert_as_plain(scenario)


def test_a_layer_that_is_also_called_by_itself_gets_both_gradients():
    def scenario(layers, run):
        run(layers, inputs_of(0, 0, 1, 2))[0].sin().sum().backward()
        layers[1](run(layers, inputs_of(1, 0, 1, 2)))[0].sin().sum().backward()
        return parameter_gradients(layers)

    assert_as_plain(scenario)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: setattr(layers[1].norm, "eps", 0.5),
        lambda layers: layers[1].mlp.register_forward_hook(lambda module, inputs, out: out * 2),
        lambda layers: layers[0].register_forward_pre_hook(
            lambda _, given: ((given[0][0] * 2, given[0][1]),)
        ),
        lambda layers: setattr(layers[0].norm.weight, "data", layers[0].norm.weight.data * 2),
        lambda layers: layers[0].norm.requires_grad_(False),
    ],
)
def test_a_change_to_the_layers_is_never_missed(change):
    def scenario(layers, run):
        run(layers, inputs_of(0, 0, 1, 2))[0].sin().sum().backward()
        change(layers)
        run(layers, inputs_of(1, 0, 1, 2))[0].sin().sum().backward()
        return parameter_gradients(layers)

    assert_as_plain(scenario, usual_calls=1)


def test_a_shape_that_stops_coming_gives_its_memory_back():
    with path(True):
        stage = warm_stage(layers := block("llama"))
        counts = []
        for length in (3, 2, 2, 2, 2):
            gradients(layers, length, stage, micro_batches=1)
            counts.append([one._input.shape[1] for one in stage.run.recordings])
    assert counts == [[3], [3], [], [], [2]]


@pytest.mark.skipif(ON_GPU, reason="it pretends that the card is full")
def test_nothing_is_recorded_on_a_full_card():
    with path(True), graphs_anywhere(free_bytes=1000):
        stage = warm_stage(layers := block("llama"))
        gradients(layers, run=stage, micro_batches=1)
    assert stage.usual.called and not stage.run.recordings


def add_adapters(model):
    for layer in (one for one in model.modules() if isinstance(one, AttentionLayer | MlpLayer)):
        layer.requires_grad_(False)
        for linear in (one for one in layer.modules() if isinstance(one, AdaptableLinear)):
            for part in range(len(linear.parts)):
                linear.add_adapter(str(part), range(part, part + 1), 16, 2.0, 0.0)
            for matrix in (one for one in linear.parameters() if one.requires_grad):
                matrix.data = torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0)) / 16


def updates_and_plays(*runs):
    recorder._LEAST_STREAK, results = 1, []
    for run in runs:
        with (
            path(True),
            mock.patch.object(Recording, "play_forward", counted(Recording.play_forward, plays := [])),
            mock.patch.object(
                GradientSums, "_become_gradients", counted(GradientSums._become_gradients, own := [])
            ),
        ):
            results.append((train(run, start(run))[0], len(plays), sum(own)))
    return results


def counted(method, results):
    def call(*args):
        results.append((result := method(*args)) is True)
        return result

    return call


def rows_of_one_length(index, unit):
    return one_row(index, [(1 + index % 3) * unit, (3 - index % 3) * unit])


@pytest.mark.distributed
def test_engines_give_the_plain_update():
    run = DECODER.but(batch=functools.partial(rows_of_one_length, unit=16 if ON_GPU else 1), steps=3, zero=1)
    run = (
        run.but(specs=decoder(256, qk_norm=True), precision="bf16")
        if ON_GPU
        else run.but(specs=decoder(16, 2, 1))
    )
    replicas = run.but(stages=1, replicas=2)
    cases = [  # and whether the sums are the gradients themselves
        (run, True),
        (replicas.but(clip=0.1), True),
        (replicas.but(zero=0, steps=2, before=add_adapters), True),
        (replicas.but(zero=2, steps=2), False),
        (run.but(steps=2, after=hook_some_weights), False),
    ]
    found = run_ranks(2, updates_and_plays, *(run for run, _ in cases), gpu=ON_GPU)
    for (run, are_own), *results in zip(cases, *found, strict=True):
        assert update_error([updates for updates, *_ in results], plain(run)) <= bound(run)
        plays = (run.steps - 1) * run.accumulation
        assert [counts for _, *counts in results] == [[plays, plays * are_own]] * 2
