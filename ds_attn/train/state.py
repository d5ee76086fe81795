"""Checkpoints: finding the one to start from, restoring it, and saving more. All ranks call these."""

import contextlib
import dataclasses
import shutil
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_attn._deepspeed import engine_state
from ds_attn._deepspeed.parameters import master_fragment
from ds_attn.checkpoints.folder import (
    MODEL,
    Checkpoint,
    DamagedFile,
    Position,
    list_checkpoints,
    remove_checkpoint,
    step_folder,
)
from ds_attn.checkpoints.loading import Loader, check_together
from ds_attn.checkpoints.saving import save_engine
from ds_attn.checkpoints.writing import Saving
from ds_attn.data.tokens import Tokenizer
from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.models import save_description, save_pretrained
from ds_attn.parallel.collectives import size_of
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.train import format_1
from ds_attn.train.entries import trained_entries
from ds_attn.train.job import Job
from ds_attn.train.output import OutputFolder


def find_start(job: Job, output: OutputFolder, args: Namespace) -> Checkpoint | None:
    """The checkpoint to go on from, if any, with every file checked."""
    try:
        start = job.on_first_rank(lambda: output.starting_point(args.resume, args.overwrite))
        if start and not start.settings:
            raise UsageError(f"{start.folder} is not the trainer's: load it with engine.load_checkpoint")
        if start:
            check_together(start)
        return start
    except DamagedFile as error:
        damage = error
    earlier = job.on_first_rank(lambda: output.pass_over(damage.path))
    cure = f"To go on from the one before, pass --resume {earlier}" if earlier else "There is no earlier one"
    raise UsageError(f"A checkpoint cannot be resumed: {damage}. {cure}")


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


def restore(
    job: Job, engine: PipelineEngine, checkpoint: Checkpoint, rows_per_step: int, was_asked_for: bool
) -> str:
    """Returns what to tell the user. Unless the user has asked to resume, it refuses to lose any state."""
    topology, saved = topology_of(engine), dict(checkpoint.topology)
    if "chunk_stages" not in saved:
        saved["chunk_stages"] = list(range(len(saved["stage_boundaries"]) - 1))
    changes = ", ".join(
        f"{name} {was} -> {topology[name]}" for name, was in saved.items() if was != topology[name]
    )
    if checkpoint.format_version == 1:
        loader = None
        obstacle = changes and f"its format, 1, holds it for one topology only ({changes})"
    elif engine_state.keeps_state_on_nvme(engine):
        raise UsageError(
            f'{checkpoint.folder} cannot be loaded with offload to "nvme": export it, and start anew'
        )
    else:
        with as_usage_errors():
            loader = Loader(engine, trained_entries(engine), checkpoint)
            loader.check_weights(strict=True)
        obstacle = loader.optimizer_obstacle() or ""
    if obstacle and not was_asked_for:
        raise UsageError(
            f"The optimizer's state of {checkpoint.folder} would be lost: {obstacle}. "
            "Pass --resume to accept that"
        )

    generators = None
    if loader:
        with as_usage_errors():
            loader.load(optimizer=not obstacle)
        engine_state.set_progress(engine, loader.progress)
        generators = None if changes else loader.own_values["random"]
    elif obstacle:
        format_1.load_weights_alone(engine, checkpoint)
    else:
        generators = format_1.load_everything(job, engine, checkpoint)
    if generators:
        torch.set_rng_state(generators["cpu"])
        if engine.device.type == "cuda":
            torch.cuda.set_rng_state(generators["cuda"])
    _advance_schedule(engine, checkpoint)

    lines = [f"Resumed from {checkpoint.folder}"]
    if obstacle:
        lines.append(
            f"The weights and the schedule carry over, but the optimizer's state starts anew: {obstacle}."
        )
    elif changes:
        lines.append(f"The topology differs ({changes}), so the random generators start anew.")
    if checkpoint.rows_per_step not in (None, rows_per_step):
        lines.append(f"A step had {checkpoint.rows_per_step:,} rows, and now has {rows_per_step:,}.")
    return "\n".join(lines)


def seed_generators(engine: PipelineEngine, seed: int, step: int) -> None:
    """The ranks that share a layer draw alike; stages and replicas do not."""
    entropy = np.random.SeedSequence([seed, step, engine.stage_id, engine.replica_rank])
    torch.manual_seed(int(entropy.generate_state(1)[0]))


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


def _advance_schedule(engine: PipelineEngine, checkpoint: Checkpoint) -> None:
    """The schedule is the new command's. Only the place in it comes from the checkpoint."""
    scheduler, saved = engine.lr_scheduler, checkpoint.schedule_step
    step = checkpoint.position.step - 1 if saved is None else saved
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step")
            for _ in range(step + 1):  # each rate follows from the one before
                scheduler.step()
    elif scheduler and step >= 0:
        scheduler.step(step)
