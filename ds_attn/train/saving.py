"""Writes a run's checkpoints and its model. All ranks call these."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_attn._deepspeed import engine_state
from ds_attn._deepspeed.parameters import master_fragment
from ds_attn.checkpoints.folder import (
    MODEL,
    Checkpoint,
    Position,
    list_checkpoints,
    remove_checkpoint,
    step_folder,
)
from ds_attn.checkpoints.pieces import Entry
from ds_attn.checkpoints.saving import save_engine
from ds_attn.checkpoints.writing import Saving
from ds_attn.data.tokens import Tokenizer
from ds_attn.errors import UsageError
from ds_attn.models import save_description, save_pretrained
from ds_attn.models.decoder import decoder_of
from ds_attn.parallel.collectives import rank_in, size_of
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.train import format_1
from ds_attn.train.job import Job


def topology_of(engine: PipelineEngine) -> dict[str, Any]:
    """What the random generators, the last bits of a sum, and format 1's shards depend on."""
    return {
        "ranks": torch.distributed.get_world_size(),
        "stage_boundaries": list(engine.module.parts),
        "schedule": engine.module.schedule.name,
        "chunk_stages": list(engine.module.owners),
        "replicas": engine.replica_count,
        "tensor_parallel_size": size_of(engine.mesh.tensor),
        "zero_stage": int(engine.zero_optimization_stage()),
        "precision": "bf16" if engine.bfloat16_enabled() else "fp16" if engine.fp16_enabled() else "fp32",
        "optimizer": engine.config["optimizer"]["type"].lower(),
        "offload": bool(engine.zero_use_cpu_optimizer()),
        "device": engine.device.type,
    }


def trained_entries(engine: PipelineEngine) -> list[Entry]:
    """This rank's tensors that train, under their names in Transformers. --model brings the frozen ones."""
    decoder = decoder_of(engine)
    entries: dict[Tensor, Entry] = {}
    for slot in (slot for slot in decoder.slots() if slot.is_stored(in_adapter=decoder.lora is not None)):
        split, group = slot.split or (None, None)
        entry = Entry(slot.tensor, slot.names, slot.rows, split, rank_in(group), size_of(group))
        entries.setdefault(slot.tensor, entry)
    return list(entries.values())


def has_finite_weights(engine: PipelineEngine) -> bool:
    """Of those that this rank holds, and that train. It gathers none."""
    trained = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    held = [engine_state.own_weights(parameter)[0] for parameter in trained]
    held += [fragment.values for fragment in map(master_fragment, trained) if fragment]
    return all(all(extreme.isfinite() for extreme in values.aminmax()) for values in held if values.numel())


def save_model(
    job: Job, engine: PipelineEngine, tokenizer: Tokenizer, folder: Path, merge: bool = False
) -> None:
    def start() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        tokenizer.save(folder)

    job.on_first_rank(start)
    save_pretrained(engine, folder, merge=merge)
    job.barrier("the export")


@dataclasses.dataclass
class Saver:
    """Writes checkpoints under `parent` while the run goes on, and keeps the latest `keep`."""

    job: Job
    engine: PipelineEngine
    tokenizer: Tokenizer
    parent: Path
    settings: dict[str, Any]
    rows_per_step: int
    keep: int
    say: Callable[[str], None]
    _running: Saving | None = None

    def save(self, position: Position, in_background: bool) -> None:
        self.finish()
        if not self.keep:
            return
        engine, folder = self.engine, step_folder(self.parent, position.step)
        place = dataclasses.replace(position), _schedule_step(engine)
        checkpoint = Checkpoint(folder, *place, self.settings, topology_of(engine), self.rows_per_step)
        generators = _generators(engine)
        with self._explaining_failure(checkpoint):
            if engine_state.keeps_state_on_nvme(engine):
                export = lambda folder: save_model(self.job, engine, self.tokenizer, folder)  # noqa: E731
                format_1.save(self.job, engine, checkpoint, generators, export)
                self.job.on_first_rank(self._remove_old)
                self.say(f"Checkpoint: {folder}")
                return
            self._running = save_engine(
                engine,
                engine.mesh,
                trained_entries(engine),
                checkpoint,
                own_values={"random": generators},
                add_files=self._describe_model,
                then=self._remove_old,
                in_background=in_background,
            )
        if not in_background:
            self.finish()

    def look(self) -> None:
        """Reports the running save if it has ended, on all ranks at the same step."""
        if self._running and all(self.job.gather(self._running.outcome.done(), "the step")):
            self.finish()

    def finish(self) -> None:
        saving, self._running = self._running, None
        if saving:
            with self._explaining_failure(saving.checkpoint):
                saving.wait()
            self.say(f"Checkpoint: {saving.checkpoint.folder}")

    def _describe_model(self, staging: Path) -> None:
        save_description(self.engine, staging / MODEL)
        try:
            self.tokenizer.save(staging / MODEL)
        except Exception as error:  # `tokenizers` has no narrower type for a full disk
            raise OSError(f"{staging / MODEL}: {error}") from error

    def _remove_old(self) -> None:
        for path in list_checkpoints(self.parent)[: -self.keep]:
            remove_checkpoint(path)

    @contextlib.contextmanager
    def _explaining_failure(self, checkpoint: Checkpoint) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            free, whole = shutil.disk_usage(self.parent.parent).free, list_checkpoints(self.parent)
            raise UsageError(
                f"The checkpoint of step {checkpoint.position.step} could not be written: {error}. "
                f"Without it the disk has {free / 2**30:.1f} GiB free."
                + (f"\n{whole[-1]} is whole; run again to resume from it." if whole else "")
            ) from error


def _generators(engine: PipelineEngine) -> dict[str, Tensor]:
    on_card = {"cuda": torch.cuda.get_rng_state()} if engine.device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_card


def _schedule_step(engine: PipelineEngine) -> int | None:
    """As DeepSpeed's schedulers count: 0 after the first step. torch's are one ahead."""
    scheduler = engine.lr_scheduler
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        return scheduler.last_epoch - 1
    return scheduler.last_batch_iteration if scheduler else None
