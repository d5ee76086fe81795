"""Compare a distributed run with one plain process, by the weight update under SGD.

Losses and Adam both hide a gradient that is wrong by a factor; this update does not.

    want = plain_update(seed_weights(PlainPipeline(specs)), steps, loss_fn, lr=0.1)
    got = run_ranks(...)                                # each rank returns {name: update}
    assert update_error(got, want) <= 1e-5
"""

import functools
import zlib

import torch
from deepspeed.pipe import LayerSpec, TiedLayerSpec


class PlainPipeline(torch.nn.Module):
    """The layers of a PipelineModule in one process, under the same parameter names."""

    def __init__(self, specs):
        super().__init__()
        self.tied_modules = torch.nn.ModuleDict()
        self.calls = []
        for index, spec in enumerate(specs):
            if isinstance(spec, TiedLayerSpec):
                if spec.key not in self.tied_modules:
                    self.tied_modules[spec.key] = spec.build()
                layer = self.tied_modules[spec.key]
                self.calls.append(functools.partial(spec.forward_fn, layer) if spec.forward_fn else layer)
                continue
            layer = spec.build() if isinstance(spec, LayerSpec) else spec
            if isinstance(layer, torch.nn.Module):
                self.add_module(str(index), layer)
            self.calls.append(layer)

    def forward(self, inputs):
        for call in self.calls:
            inputs = call(inputs)
        return inputs


@torch.no_grad()
def seed_weights(module, prefix=""):
    """Give each parameter a value that depends on its name alone, and that bf16 and fp16 hold exactly."""
    for name, parameter in module.named_parameters(prefix):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(parameter.shape, generator=generator)
        value = noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.5 + noise / 8
        parameter.copy_((value * 256).round().bfloat16() / 256)
    return module


def weights_of(module):
    return {name: parameter.detach().float().cpu().clone() for name, parameter in module.named_parameters()}


def difference(after, before):
    return {name: after[name] - before[name] for name in after}


def plain_update(model, steps, loss_fn, *, lr, clip=0.0, weigh=None, norms=None):
    """Train `model` with SGD and return {name: update}.

    A step is the list of every replica's `(inputs, labels)` micro-batches. Its loss is the mean of
    theirs, weighted by `weigh(labels)` if given. Each step's gradient norm is appended to `norms`.
    """
    before = weights_of(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=lr)
    for micro_batches in steps:
        weights = [float(weigh(labels)) if weigh else 1.0 for _, labels in micro_batches]
        for weight, (inputs, labels) in zip(weights, micro_batches, strict=True):
            if weight:
                (loss_fn(model(inputs), labels) * (weight / sum(weights))).backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, clip or float("inf"))
        if norms is not None:
            norms.append(float(norm))
        optimizer.step()
        optimizer.zero_grad()
    return difference(weights_of(model), before)


def update_error(got, want):
    """The worst relative error of any parameter on any rank. `got` is one {name: update} or a list of them.

    Every parameter must be on some rank. One that barely moves is judged against 1% of the typical
    update, because its own is mostly rounding.
    """
    ranks = [got] if isinstance(got, dict) else got
    seen = {name for updates in ranks for name in updates}
    assert seen == set(want), f"parameters differ: {sorted(seen ^ set(want))}"
    typical = _root_mean_square(torch.cat([update.flatten() for update in want.values()]))
    assert typical > 0, "the plain process did not move"
    errors = [
        _root_mean_square(update - want[name]) / max(_root_mean_square(want[name]), typical / 100)
        for updates in ranks
        for name, update in updates.items()
    ]
    return float(torch.tensor(errors).nan_to_num(float("inf")).max())


def _root_mean_square(tensor):
    return float(tensor.double().square().mean().sqrt())
