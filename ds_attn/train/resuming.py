"""Finds the checkpoint that a run starts from, and restores it. All ranks call these."""

import warnings
from argparse import Namespace

import numpy as np
import torch

from ds_attn._deepspeed import engine_state
from ds_attn.checkpoints.folder import Checkpoint, DamagedFile
from ds_attn.checkpoints.loading import Loader, check_together
from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.train import format_1
from ds_attn.train.job import Job
from ds_attn.train.output import OutputFolder
from ds_attn.train.saving import topology_of, trained_entries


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
