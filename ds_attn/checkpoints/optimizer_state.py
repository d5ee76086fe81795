"""An optimizer's state by the parameters' names, whichever tensors ZeRO has it update.

State with an element for each of a parameter's is cut like the parameter. Numbers, such as Adam's step, are
kept for each parameter. Anything else fits only the master that it came from.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_attn._deepspeed.engine_state import Master, masters
from ds_attn._deepspeed.parameters import full_shape, master_fragment
from ds_attn._deepspeed.public import DeepSpeedEngine
from ds_attn.checkpoints.pieces import Entry, Piece
from ds_attn.checkpoints.reading import OPTIMIZER, Contents

_ADAMS = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")  # they keep the same state
# torch's numbers, which have the same shape as the elementwise state of a scalar parameter.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# These say how a group is computed or sharded on this job, and not what is computed.
_JOB_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable", "name", "moe")


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    """Optimizers of one kind can take each other's state."""
    name = type(optimizer).__name__
    return ("AMSGrad" if optimizer.defaults.get("amsgrad") else "Adam") if name in _ADAMS else name


class NamedMaster:
    """A master, and the entries of which it has elements on this rank."""

    def __init__(self, master: Master, entries: Mapping[Tensor, Entry]) -> None:
        self.master = master
        self.all = [entries[parameter] for parameter in master.parameters if parameter in entries]
        self.own = [
            entry for entry in self.all if entry.tensor is master.tensor or master_fragment(entry.tensor)
        ]

    @property
    def key(self) -> str:
        """Of the state that fits this master alone."""
        first = self.own[0]
        is_whole = (
            len(self.all) == 1 and not first.split and self.master.tensor.shape == full_shape(first.tensor)
        )
        return first.names[0] + ("" if is_whole else f"#{dist.get_rank()}of{dist.get_world_size()}")

    def sorted_state(self) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
        """What is elementwise, what is a number, and the rest."""
        tensor = self.master.tensor
        elementwise, numbers, rest = {}, {}, {}
        for name, value in self.master.optimizer.state.get(tensor, {}).items():
            if isinstance(value, Tensor) and value.shape == tensor.shape and name not in _COUNTERS:
                elementwise[name] = value
            elif value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0:
                numbers[name] = value
            else:
                rest[name] = value
        return elementwise, numbers, rest

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.master.group.items() if name not in _JOB_OPTIONS}

    def pieces(self, entry: Entry, name: str, values: Tensor) -> Iterator[Piece]:
        """One parameter's, in `values`, which is laid out like the master."""
        fragment = None if entry.tensor is self.master.tensor else master_fragment(entry.tensor)
        run = (values.detach(),) if fragment is None else (fragment.within(values), fragment.start)
        return entry.pieces(f"{OPTIMIZER}{name}/", *run)

    def prepare_to_load(
        self, source: Contents, names: Sequence[str], saved: Mapping[str, Any], decode: Callable[[Any], Any]
    ) -> Iterator[Piece]:
        """Replaces this master's state, and yields the pieces of it that are left to fill.

        `names` are those of the elementwise state. A parameter that had taken no step gets zeros.
        """
        tensor, optimizer = self.master.tensor, self.master.optimizer
        old = optimizer.state.pop(tensor, {})
        numbers = [decode(saved["numbers"].get(entry.names[0], {})) for entry in self.own]
        # ZeRO has one count of steps for a whole group.
        state = max(numbers, key=lambda own: float(own.get("step", 0)) + bool(own))
        state |= decode(saved["bound"].get(self.key, {}))
        state = {name: self._placed(name, value, saved["class"]) for name, value in state.items()}
        for name in names:
            held = [entry for entry in self.own if f"{OPTIMIZER}{name}/{entry.names[0]}" in source.index]
            if held:
                dtype = source.dtype(f"{OPTIMIZER}{name}/{held[0].names[0]}")
                # In place where it exists: it may be pinned, and DeepSpeed keeps views of it.
                exists = isinstance(old.get(name), Tensor) and old[name].shape == tensor.shape
                state[name] = old[name].zero_() if exists else torch.zeros_like(tensor.detach(), dtype=dtype)
                for entry in held:
                    yield from self.pieces(entry, name, state[name])
        if state:
            optimizer.state[tensor] = state
        elif "step" in old and not float(old["step"]):  # Adagrad makes its state before the first step
            optimizer.state[tensor] = old

    def _placed(self, name: str, value: Any, saved_class: str) -> Any:
        optimizer, group = self.master.optimizer, self.master.group
        if name == "step" and saved_class != type(optimizer).__name__:  # torch's Adam counts in a tensor
            is_from_torch = type(optimizer).__module__.startswith("torch.")
            value = torch.tensor(float(value)) if is_from_torch else int(value)
        if isinstance(value, Tensor) and (value.ndim or group.get("fused") or group.get("capturable")):
            return value.to(self.master.tensor.device)
        return value


def named_masters(engine: DeepSpeedEngine, entries: Sequence[Entry]) -> list[NamedMaster]:
    """The engine's masters that have elements of these entries on this rank."""
    by_tensor = {entry.tensor: entry for entry in entries}
    return [named for master in masters(engine) if (named := NamedMaster(master, by_tensor)).own]
