"""A run without a config takes a plan's settings where the default would not fit its cards."""

import contextlib
import shlex
from argparse import Namespace
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

from ds_attn.config.deepspeed_json import DeepSpeedJson
from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.models.interface import Architecture
from ds_attn.pipeline.schedules import Schedule, best_schedule
from ds_attn.planning import report, search
from ds_attn.planning.footprints import Model
from ds_attn.planning.settings import GIB, Cards, Setting, Work
from ds_attn.train.arguments import flag_of
from ds_attn.train.inputs import lora_of
from ds_attn.train.job import Job

_FLAGS_OF_PLAN = ("model", "layers", "hidden_size", "heads", "seq_len", "lora_rank")
_HOST_SHARE = 0.8  # the rest is for the processes themselves, and the files' cache


def cards_of(job: Job) -> Cards | None:
    """The smallest of the job's. None on the CPU, or where ranks share a card."""
    seat = job.seats[job.rank]
    if seat.card is None or len({seat.card for seat in job.seats}) < job.size:
        return None
    here = sum(other.host == seat.host for other in job.seats)
    own = torch.cuda.mem_get_info()[1], _HOST_SHARE * psutil.virtual_memory().total / here, here
    memory, host_memory, per_host = map(min, zip(*job.gather(own), strict=True))
    return Cards(job.size, memory, host_memory, per_host)


def fit_to_cards(
    config: DeepSpeedJson, args: Namespace, architecture: Architecture, row_length: int, cards: Cards
) -> str | None:
    """Changes the default config if it must, and returns what to tell the user. A step keeps its rows."""
    with as_usage_errors():
        model = Model.of(architecture, lora_of(args))
    work = Work(model, row_length, config["train_batch_size"], config["train_micro_batch_size_per_gpu"])
    stages, costs = config["pipeline"]["stages"], [layer.cost for layer in model.layers]
    if stages > len(costs):
        return None  # building the model refuses that
    name = best_schedule(
        stages, costs, config["gradient_accumulation_steps"], may_split=True, chunks_per_rank=None
    )
    default = Setting(work, cards, Schedule(name, stages, search.CHUNKS_PER_RANK[name]))
    if search.fits(default):
        return None
    if not (plans := search.plans_for(work, cards, args.stages)):
        misfit = report.describe_misfit(work, cards, architecture, args.stages)
        raise UsageError(f"{misfit} To try all the same, pass --deepspeed_config")
    config |= plans[0].setting.applied_to(config)
    return (
        f"The default config would not fit in {cards.memory / GIB:.0f} GiB a card, so this run has "
        f"{report.describe_setting(plans[0].setting)}. `ds-attn plan` lists the choices."
    )


@contextlib.contextmanager
def pointing_to_plan(args: Namespace) -> Iterator[None]:
    """Adds the command that finds a cure to an out-of-memory error."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        given = ((name, getattr(args, name)) for name in _FLAGS_OF_PLAN)
        words = [word for name, value in given if value for word in (flag_of(name), str(value))]
        command = shlex.join(["ds-attn", "plan", *words, "--num_gpus", str(dist.get_world_size())])
        raise UsageError(
            f"Rank {dist.get_rank()} ran out of memory: {error}\n"
            f"`{command}` finds settings that fit, and writes them for --deepspeed_config."
        ) from error
