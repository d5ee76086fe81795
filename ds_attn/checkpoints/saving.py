"""Saves an engine in format 2: chooses which rank writes what, and gathers all that is not a tensor."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ds_attn._deepspeed import engine_state
from ds_attn._deepspeed.parameters import master_fragment
from ds_attn._deepspeed.public import DeepSpeedEngine
from ds_attn.checkpoints.folder import Checkpoint
from ds_attn.checkpoints.names import modules_with_extra_state
from ds_attn.checkpoints.optimizer_state import NamedMaster, kind_of, named_masters
from ds_attn.checkpoints.pieces import Entry, Piece
from ds_attn.checkpoints.reading import STATE, VALUES, WEIGHTS
from ds_attn.checkpoints.values import to_json
from ds_attn.checkpoints.writing import Saving, write_checkpoint
from ds_attn.cluster import waiting
from ds_attn.parallel.collectives import rank_in
from ds_attn.parallel.mesh import Mesh

_WORK = "the start of a checkpoint"


def save_engine(
    engine: DeepSpeedEngine,
    mesh: Mesh,
    entries: Sequence[Entry],
    checkpoint: Checkpoint,
    *,
    own_values: Mapping[str, Any],
    scheduler_state: Any = None,
    add_files: Callable[[Path], None] = lambda folder: None,
    then: Callable[[], None] = lambda: None,
    in_background: bool = False,
) -> Saving:
    """All ranks call it, each with its own entries and values. See `write_checkpoint` for the rest."""
    chosen, masters = _chosen(entries, mesh), named_masters(engine, entries)
    loose: dict[str, Tensor] = {}  # the tensors within the values

    def encode(value: Any, path: str) -> Any:
        return to_json(value, VALUES + path, loose)

    def describe() -> dict[str, Any]:
        is_first = dist.get_rank() == 0
        extra = modules_with_extra_state(engine.module) if mesh.replica == 0 else {}
        return {
            "progress": engine_state.progress_of(engine),
            "loss_scale": engine_state.loss_scale_of(engine),
            "scheduler": encode(scheduler_state, "scheduler") if is_first else None,
            "aliases": {alias: entry.names[0] for entry in entries for alias in entry.aliases},
            "extra_state": {name: encode(module.get_extra_state(), name) for name, module in extra.items()},
            "optimizer": _describe_optimizer(masters, chosen, encode),
            "own": encode(own_values, f"rank {dist.get_rank()}"),
        }

    everyone = waiting.gather_patiently(waiting.on_every_rank(describe, _WORK), _WORK)

    def add_state(folder: Path) -> None:
        (folder / STATE).write_text(json.dumps(_merged(everyone)), encoding="utf-8")
        add_files(folder)

    pieces = [*_pieces(chosen, masters), *(Piece.whole(key, t) for key, t in loose.items() if t.numel())]
    return write_checkpoint(checkpoint, pieces, add_files=add_state, then=then, in_background=in_background)


def _chosen(entries: Sequence[Entry], mesh: Mesh) -> dict[Tensor, Entry]:
    """Those of which this rank offers its part. Replicas may offer the same, and then share the writing."""

    def order(entry: Entry) -> tuple[int, ...]:
        return (
            master_fragment(entry.tensor) is None,  # fp32 masters in place of the weights that they round to
            rank_in(mesh.pipeline),  # the stages of a tied weight cut it in different places
            0 if entry.split else rank_in(mesh.tensor),
            0 if isinstance(entry.tensor, nn.Parameter) else dist.get_rank(),  # replicas' buffers may differ
        )

    own = {entry.names[0]: order(entry) for entry in entries}
    everyone = waiting.gather_patiently(own, _WORK)
    first = {name: min(theirs[name] for theirs in everyone if name in theirs) for name in own}
    return {entry.tensor: entry for entry in entries if order(entry) == first[entry.names[0]]}


def _pieces(chosen: Mapping[Tensor, Entry], masters: Sequence[NamedMaster]) -> Iterator[Piece]:
    for entry in chosen.values():
        fragment = master_fragment(entry.tensor)
        run = (fragment.values, fragment.start) if fragment else engine_state.own_weights(entry.tensor)
        yield from entry.pieces(WEIGHTS, *run)
    for master in masters:
        for name, values in master.sorted_state()[0].items():
            for entry in master.own:
                yield from master.pieces(entry, name, values) if entry.tensor in chosen else ()


def _describe_optimizer(
    masters: Sequence[NamedMaster], chosen: Mapping[Tensor, Entry], encode: Callable[[Any, str], Any]
) -> dict[str, Any] | None:
    if not masters:
        return None
    optimizer = masters[0].master.optimizer
    numbers, bound, options = (dict[str, Any]() for _ in range(3))
    for master in masters:
        _, own_numbers, rest = master.sorted_state()
        names = [name for entry in master.own if entry.tensor in chosen for name in entry.names]
        numbers |= dict.fromkeys(names, encode(own_numbers, master.key)) if own_numbers else {}
        options |= dict.fromkeys(names, encode(master.options(), f"options of {master.key}"))
        if rest:
            bound[master.key] = encode(rest, f"state of {master.key}")
    kinds = {"kind": kind_of(optimizer), "class": type(optimizer).__name__}
    return kinds | {"numbers": numbers, "options": options, "bound": bound}


def _merged(everyone: list[dict[str, Any]]) -> dict[str, Any]:
    def union(tables: list[dict[str, Any]], key: str) -> dict[str, Any]:
        return {name: value for table in reversed(tables) for name, value in table[key].items()}

    state = everyone[0] | {key: union(everyone, key) for key in ("aliases", "extra_state")}
    if optimizers := [own["optimizer"] for own in everyone if own["optimizer"]]:
        state["optimizer"] = optimizers[0] | {
            key: union(optimizers, key) for key in ("numbers", "options", "bound")
        }
    del state["own"]
    return state | {"ranks": [own["own"] for own in everyone]}
