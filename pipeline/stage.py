"""How one stage of a PipelineModule runs its layers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from ds_attn._deepspeed import public as deepspeed
from ds_attn._deepspeed.pipeline_module import STOCK_CHECKPOINTS, Borrower, StockModule
from ds_attn.losses.interface import takes_loss
from ds_attn.pipeline.layers import AttentionLayer
from ds_attn.pipeline.recorder import HOOK_TABLES, Recorder
from ds_attn.pipeline.schedules import Schedule
from ds_attn.runtime.checkpointing import checkpoint, checkpoint_modules

_KNOWN_CHECKPOINTS = (checkpoint, torch.utils.checkpoint.checkpoint, *STOCK_CHECKPOINTS)


def is_users_hook(hook: Callable[..., Any]) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not home.startswith(("deepspeed.", "ds_attn."))


class StageModule(StockModule):
    """A PipelineModule that hands each layer exactly what the last returned, and checkpoints with ours."""

    # Set by the engine, since a user's subclass may override `forward` with DeepSpeed's one argument.
    current_chunk: int | None = None
    schedule: Schedule
    recorder: Recorder | None = None

    @classmethod
    def adopt(cls, module: deepspeed.PipelineModule) -> "StageModule":
        """Make a module that is already built one of these, beneath any subclass of the user's."""
        if type(module) is deepspeed.PipelineModule:
            module.__class__ = cls
        elif not isinstance(module, cls):
            module.__class__ = type(type(module).__name__, (type(module), cls), {})
        vars(module).pop("_chunks_parameters", None)  # they may have changed since an earlier engine
        return module

    def parameters_of(self, chunk: int) -> list[nn.Parameter]:
        """Those that the chunk trains."""
        return [parameter for parameter in self._chunks_parameters[chunk] if parameter.requires_grad]

    @functools.cached_property
    def _chunks_parameters(self) -> dict[int, list[nn.Parameter]]:
        """Found once an engine. Walking the modules takes milliseconds, in which the card would wait."""
        return {
            chunk: list(nn.ModuleList(layer for _, layer in self.own_layers(chunk)).parameters())
            for chunk in self.own_chunks
        }

    def describe_last_layer(self, chunk: int) -> str:
        indices = self.layers_of(chunk)
        layer = self.layer(indices[-1]) if indices else None
        return f"layer {indices.stop - 1} ({getattr(layer, '__name__', type(layer).__name__)})"

    def lend_parameters(self) -> None:
        """Before ZeRO-3 starts: it gathers a module's weights only for that module's own forward."""
        for index, owner in self.own_layers():
            if not self.calls_directly(index):
                self.add_module(f"borrower_{index}", Borrower(owner.parameters()))

    def last_layer_takes_loss(self) -> bool:
        """Whether the model's last layer may compute the loss itself, without ever holding all logits."""
        indices = self.layers_of(len(self.owners) - 1)
        last: Any = self.layer(indices[-1]) if indices else None
        if not takes_loss(last) or type(self).forward is not StageModule.forward:
            return False
        # A user's hook on the layer expects to see the logits.
        hooks = (
            hook
            for module in (self, *last.modules())
            for kind in HOOK_TABLES
            for hook in getattr(module, kind).values()
        )
        return not any(map(is_users_hook, hooks))

    def train(self, mode: bool = True) -> "StageModule":
        """DeepSpeed calls it before every step, and the card would wait while each module's flag is set."""
        modules: list[Any] = [*self._modules.values()]
        for module in modules:
            if module is None:
                continue
            if module.training != mode or type(module).train is not nn.Module.train:
                return super().train(mode)
            modules += module._modules.values()
        self.training = mode
        return self

    def point_at(self, chunk: int | None, micro_offset: int) -> None:
        object.__setattr__(self, "current_chunk", chunk)  # a module's own `__setattr__` is slow
        object.__setattr__(self, "micro_offset", micro_offset)

    def forward(self, forward_input: Any, *, loss: Callable[..., Any] | None = None) -> Any:
        """The current chunk's output. `loss` goes to its last layer."""
        self.point_at(self.current_chunk, self.micro_offset + 1)
        layers = self._all_own_layers() if self.current_chunk is None else self.layers_of(self.current_chunk)
        plain = layers if loss is None else layers[:-1]
        interval = self.activation_checkpoint_interval
        value = forward_input
        for indices in self._runs_of(plain, interval):
            run = functools.partial(self._run_layers, indices, self.micro_offset)
            value = (
                self._checkpoint(run, value, indices)
                if interval and self.is_checkpointable(indices)
                else run(value)
            )
        return value if loss is None else self.layer(layers[-1])(value, loss=loss)

    def _all_own_layers(self) -> range:
        """For a call from outside our engine."""
        first, *others = self.own_chunks
        if others and self.num_stages > 1:
            raise RuntimeError(
                f'the schedule "{self.schedule.name}" gives a stage several chunks, which only our engine '
                "runs. Call ds_attn.initialize in place of deepspeed.initialize, and use its train_batch."
            )
        return range(self.parts[first], self.parts[self.own_chunks[-1] + 1])

    def _runs_of(self, layers: range, interval: int) -> list[range]:
        """Runs of `interval` layers. They start with a block, whose MLP is then the last to be recomputed."""
        if not interval:
            return [layers]
        lead = int(
            interval % 2 == 0 and len(layers) > 1 and isinstance(self.layer(layers[1]), AttentionLayer)
        )
        runs = [layers[start : start + interval] for start in range(lead, len(layers), interval)]
        return [layers[:1], *runs] if lead else runs

    def _run_layers(self, indices: range, micro_offset: int, value: Any) -> Any:
        done = indices.start
        for first, run in self.recorder.runs.items() if self.recorder and not self.seed_layers else ():
            if first in indices and (whole := range(first, first + len(run.layers)))[-1] in indices:
                value = self._call_layers(range(done, first), micro_offset, value)
                if all(map(operator.is_, map(self.layer, whole), run.layers)):
                    value = run(value, functools.partial(self._call_layers, whole, micro_offset))
                    first = whole.stop
                done = first
        return self._call_layers(range(done, indices.stop), micro_offset, value)

    def _call_layers(self, indices: range, micro_offset: int, value: Any) -> Any:
        for index in indices:
            self.start_layer(index, micro_offset)
            layer, borrower = self.layer(index), getattr(self, f"borrower_{index}", None)
            value = layer(value) if borrower is None else borrower(value, layer=layer)
        return value

    def _checkpoint(self, run: Callable[[Any], Any], value: Any, indices: range) -> Any:
        chosen = self.activation_checkpoint_func
        layers = [layer for index, layer in self.own_layers(self.current_chunk) if index in indices]
        if getattr(chosen, "func", chosen) in _KNOWN_CHECKPOINTS:
            return checkpoint_modules(layers, run, value)
        # The user's own function may be reentrant, which is right only if some input needs a gradient.
        entries = value if isinstance(value, tuple) else (value,)
        if not any(isinstance(entry, torch.Tensor) and entry.requires_grad for entry in entries):
            return checkpoint_modules(layers, run, value)
        return chosen(lambda *again: run(again), *entries) if entries is value else chosen(run, value)
