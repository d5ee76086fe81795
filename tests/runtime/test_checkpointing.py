"""`ds_attn.checkpoint`, alone and under the engines."""

import contextlib
import copy
import functools
import gc
import time

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

import ds_attn
from ds_attn.backends import reference
from ds_attn.runtime import checkpointing
from tests.own_layers import BASIC, WIDTH, Block, freeze, model_of, tokens
from tests.ranks import run_ranks
from tests.runs import assert_exact, build, start, stock_error, train, train_step

PARTITION = {"partition_activations": True}
CONTIGUOUS = {**PARTITION, "contiguous_memory_optimization": True, "number_checkpoints": 2}
SECTIONS = {
    "default": {},
    "partition": PARTITION,
    "contiguous": CONTIGUOUS,
    "cpu": {"cpu_checkpointing": True},
    "everything": {
        **CONTIGUOUS,
        "cpu_checkpointing": True,
        "synchronize_checkpoint_boundary": True,
        "profile": True,
    },
}


@pytest.fixture
def configure():
    with contextlib.ExitStack() as stack:

        def use(section, keep_attention=False):
            settings = checkpointing.CheckpointSettings(section, None, keep_attention)
            stack.enter_context(settings.in_force())

        yield use


class Awkward(Block):
    """Checkpoints with all that DeepSpeed's partitioning gets wrong, and uses the inputs again afterwards."""

    call = staticmethod(ds_attn.checkpoint)

    def inner(self, turned, nothing, factor, extras, *, mask):
        assert nothing is None
        update = self.update(turned.transpose(0, 1)) * factor * mask + extras["positions"][:, None] / 8
        return update.flatten(1), "text"

    def forward(self, hidden):
        mask = torch.full((1, 1, WIDTH), 0.5).expand_as(hidden)
        extras = {"positions": torch.arange(hidden.size(1))}
        view, _ = self.call(self.inner, hidden.transpose(0, 1), None, 2, extras, mask=mask)
        return view.view_as(hidden) * mask + hidden


def gradients(layer, call, seed=0):
    layer = copy.deepcopy(layer)
    layer.call = call
    torch.manual_seed(seed)
    inputs = [torch.randn(2, length, WIDTH, requires_grad=True) for length in (3, 40, 9, 1)]
    sum(layer(hidden).square().sum() for hidden in inputs).backward()
    return [tensor.grad for tensor in (*inputs, *layer.parameters())]


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize("section", SECTIONS.values(), ids=SECTIONS)
def test_each_section_gives_the_plain_gradients(configure, section):
    configure(section)
    layer = Awkward()
    torch.testing.assert_close(
        gradients(layer, ds_attn.checkpoint), gradients(layer, directly), rtol=0, atol=0
    )


class Attending(Block):
    def inner(self, hidden):
        heads = self.up(nn.functional.dropout(hidden, 0.2)).unflatten(-1, (2, WIDTH))
        mixed = ds_attn.attention(heads, heads, heads, causal=True, dropout_p=0.1, backend="reference")
        return nn.functional.dropout(self.down(mixed.flatten(2)), 0.2)

    def forward(self, hidden):
        return self.call(self.inner, hidden)


@pytest.mark.parametrize("keep", [False, True])
def test_dropout_repeats_and_kept_attention_is_not_computed_again(configure, monkeypatch, keep):
    configure({}, keep_attention=keep)
    layer, calls, forward = Attending(), [], reference.forward
    want = gradients(layer, directly)
    monkeypatch.setattr(
        reference, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    )
    torch.testing.assert_close(gradients(layer, ds_attn.checkpoint), want, rtol=0, atol=0)
    assert len(calls) == (4 if keep else 8)


def test_nested_checkpoints_and_a_second_backward_pass(configure):
    configure(CONTIGUOUS, keep_attention=True)
    layer, hidden = Attending(), torch.randn(1, 5, WIDTH, requires_grad=True)
    results = []
    for call in (directly, ds_attn.checkpoint):
        torch.manual_seed(0)
        layer.call = call
        loss = call(lambda value: layer(layer.inner(value)), hidden).sum()
        results.append([torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(2)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_one_tensor_given_twice_is_stored_and_restored_as_one(configure):
    configure(CONTIGUOUS)
    layer, hidden = nn.MultiheadAttention(4, 2), torch.randn(3, 4, requires_grad=True)
    outputs = (call(layer, hidden, hidden, hidden)[0] for call in (directly, ds_attn.checkpoint))
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), hidden) for output in outputs))


def test_an_input_that_changes_before_the_backward_pass_is_an_error(configure):
    configure({})
    hidden, positions = torch.ones(3, requires_grad=True), torch.arange(3)
    output = ds_attn.checkpoint(lambda value, steps: (value * steps).sin(), hidden, positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_contiguous_inputs_share_blocks(configure):
    configure(CONTIGUOUS)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        for _ in range(4):
            ds_attn.checkpoint(torch.sin, torch.ones(64, requires_grad=True))
    assert len({tensor.untyped_storage().data_ptr() for tensor in saved if tensor.numel()}) == 2


class Checkpointed(Awkward):
    def forward(self, hidden):
        return ds_attn.checkpoint(super().forward, hidden)


def odd_tokens(index):
    return tokens(index, lengths=(5, 9, 3), rows=1)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("stages", "zero", "section"),
    [(2, 0, "partition"), (1, 3, "everything"), (0, 2, "contiguous"), (2, 1, "cpu")],
)
def test_partitioning_over_two_model_ranks(stages, zero, section):
    run = BASIC.but(
        specs=model_of(Awkward, Checkpointed, Awkward, Block), batch=odd_tokens, model_ranks=2, lr=0.05
    )
    config = {"activation_checkpointing": SECTIONS[section]}
    assert_exact(run.but(stages=stages, zero=zero, config=config, clip=0.1, accumulation=3))


def checkpoint_different_data():
    settings = checkpointing.CheckpointSettings(PARTITION, dist.group.WORLD, False)
    settings.become_default()
    for length in (4, 4, 4 + dist.get_rank()):
        hidden = (torch.arange(length) + dist.get_rank() / 2).requires_grad_()
        ds_attn.checkpoint(torch.sin, hidden).sum().backward()
        torch.testing.assert_close(hidden.grad, hidden.detach().cos())
        settings.store.end_step()


@pytest.mark.distributed
def test_data_that_differs_between_model_ranks_is_kept_whole():
    run_ranks(2, checkpoint_different_data)


def live_bytes():
    time.sleep(0.1)  # the watch may be looking at a frame, which holds its tensors for that moment
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_floating_point())
    return sum(
        {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors
        }.values()
    )


def bytes_kept_for_backward(run):
    engine, kept = start(run), []
    # Hooks hold their tensors as Python objects, so the collector sees what autograd saves.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        engine.module.register_forward_pre_hook(lambda *_: kept.append(-live_bytes()))
        engine.module.forward_funcs[-1].register_forward_pre_hook(lambda *_: kept.append(live_bytes()))
        train_step(run, engine, 0)
    return sum(kept[:2])


@pytest.mark.distributed
def test_partitioning_halves_the_saved_activations():
    run = BASIC.but(specs=model_of(*[Block] * 24), batch=functools.partial(tokens, lengths=(256,)), stages=1)
    run = run.but(model_ranks=2, interval=1, accumulation=1)
    whole = run_ranks(2, bytes_kept_for_backward, run)
    split = run_ranks(2, bytes_kept_for_backward, run.but(config={"activation_checkpointing": PARTITION}))
    assert min(whole) >= 24 * 2 * 256 * WIDTH * 4
    assert split == pytest.approx([size / 2 for size in whole], rel=0.1)


class UnusedBranch(Block):
    """Its last saved tensor feeds nothing, so torch's early stop does not save it from ZeRO-3's release."""

    def forward(self, hidden):
        output = super().forward(hidden)
        output.sin()
        return output


class CallsCheckpoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = UnusedBranch()

    def forward(self, hidden):
        return ds_attn.checkpoint(self.block, hidden)


class Lora(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def update(self, hidden):
        return super().update(hidden * self.gain) + self.b(self.a(hidden))


LORA = BASIC.but(specs=model_of(*[Lora] * 4), before=freeze("0.", "5."), interval=1, lr=0.1)


@pytest.mark.distributed
@pytest.mark.parametrize(
    "run",
    [
        BASIC.but(
            specs=model_of(*[UnusedBranch] * 4), interval=2, config={"pipeline": {"use_reentrant": False}}
        ),
        BASIC.but(specs=model_of(*[CallsCheckpoint] * 2), stages=0),
        LORA.but(config={"pipeline": {"use_reentrant": False}}, accumulation=3, steps=3),
    ],
    ids=["pipeline", "no pipeline", "frozen weights"],
)
def test_under_zero3(run):
    assert_exact(run.but(zero=3, replicas=2))


@pytest.mark.distributed
def test_under_zero3_on_the_stock_engine():
    assert (
        stock_error(BASIC.but(specs=model_of(*[CallsCheckpoint] * 2), stages=0, zero=3, replicas=2)) <= 1e-5
    )


@pytest.mark.distributed
def test_after_a_frozen_embedding():
    assert_exact(LORA)


class StockCheckpointed(Block):
    def forward(self, hidden):
        return deepspeed.checkpointing.checkpoint(super().forward, hidden)


class StockView(Block):
    def forward(self, hidden):
        for _ in range(2):
            hidden = deepspeed.checkpointing.checkpoint(
                lambda value: self.update(value).view(2, 6, -1), hidden
            )
        return hidden


class StockReuse(Block):
    def forward(self, hidden):
        hidden = hidden + 0
        return deepspeed.checkpointing.checkpoint(self.update, hidden) + hidden


def turn_on_stock_partitioning(model):
    if dist.is_initialized():
        deepspeed.checkpointing.configure(None, partition_activations=True)


@pytest.mark.distributed
@pytest.mark.parametrize("layer", [StockView, StockReuse])
def test_stock_partitioning_is_wrong(layer, monkeypatch):
    monkeypatch.setattr(deepspeed.checkpointing, "checkpoint", directly)  # for the plain process
    assert stock_error(BASIC.but(specs=model_of(layer), stages=0, before=turn_on_stock_partitioning)) > 0.1


@pytest.mark.distributed
def test_stock_checkpoint_trains_nothing_after_a_frozen_embedding(monkeypatch):
    monkeypatch.setattr(deepspeed.checkpointing, "checkpoint", directly)
    assert stock_error(BASIC.but(specs=model_of(StockCheckpointed), stages=0, before=freeze("0."))) > 0.1


def stock_partitions(run):
    start(run)
    return deepspeed.checkpointing.PARTITION_ACTIVATIONS


@pytest.mark.distributed
def test_stock_engine_ignores_the_section():
    run = BASIC.but(stages=1, stock=True, interval=1, config={"activation_checkpointing": PARTITION})
    assert run_ranks(1, stock_partitions, run) == [False]


def on_own_topology(run):
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
    plain_config = run.but(model_ranks=1, module_options={"topology": topology})
    engine = start(plain_config, build(plain_config))
    assert engine.mesh.tensor.size() == 2
    return train(run, engine)


@pytest.mark.distributed
def test_a_topology_with_a_model_axis_needs_no_key():
    run = BASIC.but(model_ranks=2, interval=1, clip=0.1, config={"activation_checkpointing": PARTITION})
    assert_exact(run, on_own_topology)


class Drifting(torch.nn.Module):
    """Reads a buffer and then changes it, in place and by assignment."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(2**17))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, hidden):
        hidden = hidden * self.gain[:3].clone() * (self.calls + 1)
        self.gain.mul_(1.5)
        self.calls = self.calls + 1
        return hidden.sin()


@pytest.mark.parametrize("section", ["default", "cpu"])
@pytest.mark.parametrize(
    "wrap", [lambda run: run, lambda run: run.forward, lambda run: lambda hidden: run(hidden)]
)
def test_recomputation_leaves_no_trace_in_inputs_or_buffers(wrap, section, configure):
    configure(SECTIONS[section])
    results = []
    for call in (ds_attn.checkpoint, directly):
        torch.manual_seed(0)
        first, nn = torch.nn.Linear(3, 3), torch.nn
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        run = nn.Sequential(nn.ELU(inplace=True), normed, nn.BatchNorm1d(3), Drifting())
        inputs = [first(torch.randn(5, 3)) for _ in range(2)]
        loss = sum(call(wrap(run), hidden).square().sum() for hidden in inputs)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients = [parameter.grad for parameter in (*first.parameters(), *run.parameters())]
        results.append((gradients, inputs, run.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_segment_may_differentiate():
    def force(position):
        return torch.autograd.grad(position.sin().sum(), position, create_graph=True)[0]

    position = torch.randn(3, requires_grad=True)
    ds_attn.checkpoint(force, position).sum().backward()
    torch.testing.assert_close(position.grad, -position.detach().sin())
