"""What the trainer checks across its ranks before it spends any time."""

import contextlib
import importlib.metadata
import time
import uuid
from argparse import Namespace
from pathlib import Path

from ds_attn.cluster import agreement
from ds_attn.cluster.hosts import name_ranks
from ds_attn.cluster.waiting import on_every_rank
from ds_attn.errors import UsageError
from ds_attn.train.arguments import flag_of
from ds_attn.train.config import deepspeed_config
from ds_attn.train.job import Job
from ds_attn.train.output import OutputFolder

# The config is compared by what it holds, and not by its path.
_PER_RANK_FLAGS = ("local_rank", "deepspeed", "deepspeed_config", "share_gpu")
_SECONDS_TO_APPEAR = 5  # a network file system may show another host's new file late


def check_started_alike(args: Namespace) -> None:
    config = on_every_rank(lambda: deepspeed_config(args), "the reading of the config")
    values = agreement.versions() | dict(agreement.config_values(config))
    values |= {flag_of(name): value for name, value in vars(args).items() if name not in _PER_RANK_FLAGS}
    for package in ("transformers", "peft") if args.model else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            values[f"The version of {package}"] = importlib.metadata.version(package)
    agreement.check_same(values, "The ranks were not started alike")


def check_shared(job: Job, output: OutputFolder) -> None:
    """Raises unless every rank sees, and may write, what rank 0 has in the folder."""
    if job.size == 1:
        return

    def leave_mark() -> Path:
        (mark := output.work / f"mark-{uuid.uuid4().hex}").touch()
        return mark

    mark = job.on_first_rank(leave_mark)
    problems = job.gather(_problem_with(mark))
    job.on_first_rank(mark.unlink)
    if ranks := [rank for rank, problem in enumerate(problems) if problem]:
        hosts = ", ".join(dict.fromkeys(job.seats[rank].host for rank in ranks))
        raise UsageError(
            f"The output folder is not shared: {name_ranks(ranks)} on {hosts} {problems[ranks[0]]} the "
            f"{output.path} that rank 0 has on {job.seats[0].host}. Pass an --output on a file system that "
            "all hosts mount at the same path"
        )


def _problem_with(mark: Path) -> str | None:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while True:
        try:
            mark.open("r+").close()
            return None
        except FileNotFoundError:
            if time.monotonic() > deadline:
                return "cannot see"
            time.sleep(0.2)
        except OSError:
            return "cannot write in"
