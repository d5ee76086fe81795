"""Loads a checkpoint of format 2 into an engine of any topology. Each rank reads only what it holds."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ds_attn._deepspeed import engine_state
from ds_attn._deepspeed.parameters import master_fragment
from ds_attn._deepspeed.public import DeepSpeedEngine
from ds_attn.checkpoints.folder import Checkpoint
from ds_attn.checkpoints.names import check_names, modules_with_extra_state
from ds_attn.checkpoints.optimizer_state import kind_of, named_masters
from ds_attn.checkpoints.pieces import Entry, Piece
from ds_attn.checkpoints.reading import OPTIMIZER, STATE, WEIGHTS, Contents
from ds_attn.checkpoints.values import from_json
from ds_attn.cluster import waiting

_WORK = "the loading of a checkpoint"


def check_together(checkpoint: Checkpoint, under: str | tuple[str, ...] = "") -> None:
    """The ranks share the reading of the files, and all raise `DamagedFile` if one finds damage."""
    share = dist.get_rank(), dist.get_world_size()
    waiting.on_every_rank(lambda: checkpoint.check_files(under, *share), "the check of a checkpoint's files")


class Loader:
    """All ranks make each call, after `check_together`. `entries` are this rank's."""

    def __init__(self, engine: DeepSpeedEngine, entries: Sequence[Entry], checkpoint: Checkpoint) -> None:
        self._engine, self._folder = engine, checkpoint.folder
        self._source = Contents(checkpoint)
        self._state = json.loads((checkpoint.folder / STATE).read_bytes())
        self._entries = [self._under_saved_name(entry) for entry in entries]
        self._masters = named_masters(engine, self._entries)
        self.progress: dict[str, int] = self._state["progress"]

    def decode(self, value: Any) -> Any:
        return from_json(value, self._source.read)

    @property
    def scheduler_state(self) -> Any:
        return self.decode(self._state["scheduler"])

    @property
    def own_values(self) -> dict[str, Any]:
        """This rank's or, in a job of another size, rank 0's."""
        ranks = self._state["ranks"]
        return self.decode(ranks[dist.get_rank() if len(ranks) == dist.get_world_size() else 0])

    def check_weights(self, strict: bool) -> None:
        """Raises ValueError if a shape differs or, if `strict`, a name."""
        own = (pair for entry in self._entries for pair in entry.whole_shapes.items())
        shapes = _of_all_ranks({name: shape for name, shape in own if all(shape)})
        saved = self._source.names(WEIGHTS)
        for name in shapes.keys() & saved:
            if (shape := self._source.shape(WEIGHTS + name)) != shapes[name]:
                raise ValueError(
                    f"{name} is {list(shape)} in {self._folder}, but {list(shapes[name])} in the model"
                )
        aliases = _of_all_ranks({alias: None for entry in self._entries for alias in entry.aliases})
        if strict:
            check_names(self._folder, shapes.keys() - saved, set(saved).difference(shapes, aliases))

    def optimizer_obstacle(self) -> str | None:
        """Why this engine cannot take the optimizer's state, if it cannot."""
        saved = self._state["optimizer"]
        kinds = _of_all_ranks({master.key: kind_of(master.master.optimizer) for master in self._masters})
        if not kinds:
            return None
        if saved is None:
            return "it was saved without an optimizer"
        if saved["kind"] not in kinds.values():
            return f"its optimizer is {saved['kind']}, not {min(kinds.values())}"
        if saved["bound"].keys() - kinds.keys():
            return f"{saved['kind']} keeps state that fits only the topology that saved it"
        return None

    def load(self, *, optimizer: bool, options: bool = False) -> None:
        """The weights, and if asked the optimizer's state, and its groups' `options`, such as "lr"."""

        def fill() -> None:
            self._source.fill([*self._weight_pieces(), *(self._optimizer_pieces() if optimizer else ())])
            for name, module in modules_with_extra_state(self._engine.module).items():
                if name in self._state["extra_state"]:
                    module.set_extra_state(self.decode(self._state["extra_state"][name]))

        with engine_state.replacing_weights(self._engine):
            waiting.on_every_rank(fill, _WORK)
        if optimizer:
            engine_state.set_loss_scale(self._engine, self._state["loss_scale"])
        for master in self._masters if optimizer else ():
            group = master.master.group
            saved = self.decode(self._state["optimizer"]["options"].get(master.own[0].names[0], {}))
            # Some optimizers count their steps in the group, from the first on.
            group |= {
                name: value for name, value in saved.items() if name == "step" or (options and name in group)
            }

    def _under_saved_name(self, entry: Entry) -> Entry:
        """A tensor that modules share is saved under the first of the names that it has on a rank."""
        names = (self._state["aliases"].get(name, name) for name in (entry.names[0], *entry.aliases))
        saved = next((name for name in names if WEIGHTS + name in self._source.index), entry.names[0])
        return dataclasses.replace(
            entry, names=(saved, *entry.names[1:]), aliases=(entry.names[0], *entry.aliases)
        )

    def _weight_pieces(self) -> Iterator[Piece]:
        for entry in self._entries:
            runs = [engine_state.own_weights(entry.tensor)]
            if (fragment := master_fragment(entry.tensor)) is not None:
                runs.append((fragment.values, fragment.start))
            pieces = (piece for run in runs for piece in entry.pieces(WEIGHTS, *run))
            yield from (piece for piece in pieces if piece.key in self._source.index)

    def _optimizer_pieces(self) -> Iterator[Piece]:
        names = sorted({name.partition("/")[0] for name in self._source.names(OPTIMIZER)})
        for master in self._masters:
            yield from master.prepare_to_load(self._source, names, self._state["optimizer"], self.decode)


def _of_all_ranks(own: dict[str, Any]) -> dict[str, Any]:
    return {key: value for theirs in waiting.gather_patiently(own, _WORK) for key, value in theirs.items()}
