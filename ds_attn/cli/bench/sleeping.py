"""One rank of the pipeline bench. Its layers sleep as a card would compute, so only the schedule shows."""

import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining

import ds_attn
from ds_attn._deepspeed import public as deepspeed
from ds_attn._deepspeed.initialize import stock_initialize
from ds_attn._deepspeed.internals import replaced
from ds_attn.cli.bench.pipeline import LAYERS_PER_STAGE, PEERS_OF, Trial
from ds_attn.cli.bench.tables import Row
from ds_attn.cluster.joining import init_distributed
from ds_attn.parallel.collectives import gather_objects
from ds_attn.pipeline.module import PipelineModule
from ds_attn.pipeline.schedules import Schedule
from ds_attn.pipeline.timeline import Timeline

_SHAPE = (4, 256)
_RATE = 1e-3
_TORCH_SCHEDULES = {
    "torch 1F1B": (pipelining.Schedule1F1B, "1f1b", 1),
    "torch interleaved 1F1B": (pipelining.ScheduleInterleaved1F1B, "interleaved", 2),
    "torch ZBV": (pipelining.ScheduleZBVZeroBubble, "zbv", 2),
}


class _SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(ctx.seconds)
        return gradient, None


class SleepingLayer(nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.weight = nn.Parameter(torch.ones(_SHAPE[-1]))

    def forward(self, hidden: Tensor) -> Tensor:
        time.sleep(self.seconds)
        return _SlowGradient.apply(hidden, self.seconds) * _SlowGradient.apply(self.weight, self.seconds)


class _Pipeline(NamedTuple):
    step: Callable[[], object]
    timeline: Timeline | None = None


def take_turns(trial: Trial, store: Path) -> list[Row]:
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), rank=int(os.environ["RANK"]), world_size=trial.stages)
    init_distributed()
    contenders, obstacles = {}, {}
    for schedule in trial.schedules:
        contenders[schedule] = _ours(schedule, trial)
        for peer in PEERS_OF[schedule]:
            try:
                contenders[peer] = _stock(trial) if peer == "DeepSpeed" else _torch(peer, trial)
            except ValueError as error:  # torch takes only some numbers of micro-batches
                obstacles[peer] = {"status": "skipped", "reason": str(error)}
    for contender in contenders.values():
        contender.step()

    cases = {"sleeping": 0}
    if trial.latency_ms:
        cases[f"transfers take {trial.latency_ms} ms"] = trial.latency_ms
    results: dict[tuple[str, str], list[tuple[float, Any]]] = {
        (case, name): [] for case in cases for name in contenders
    }
    for _ in range(trial.rounds):
        for (case, name), steps in results.items():
            with _delayed_sends(cases[case] / 1000) if cases[case] else contextlib.nullcontext():
                steps.append(_time(contenders[name]))
    dist.barrier()
    rows = {key: _figures(steps, trial) for key, steps in results.items()}
    rows |= {(case, name): obstacle for case in cases for name, obstacle in obstacles.items()}
    return [
        {"case": case, "contender": name, "ours": name in PEERS_OF, "deterministic": False, **row}
        for (case, name), row in rows.items()
    ]


def _time(contender: _Pipeline) -> tuple[float, Any]:
    """A step's seconds and, of ours, each stage's passes."""
    dist.barrier()
    start = time.perf_counter()
    contender.step()
    seconds = time.perf_counter() - start
    passes = [] if contender.timeline is None else contender.timeline.last_step()
    own = [[*timed.action, round(timed.start, 4), round(timed.end, 4)] for timed in passes]
    times, timeline = zip(*gather_objects((seconds, own), dist.group.WORLD), strict=True)
    return max(times), timeline if own else None


def _figures(steps: list[tuple[float, Any]], trial: Trial) -> Row:
    seconds = statistics.median_low(seconds for seconds, _ in steps)
    return {
        "status": "ok",
        "seconds": seconds,
        "idle": 1 - trial.busy_seconds / seconds,
        "stages": trial.stages,
        "micro_batches": trial.micro_batches,
        "layer_ms": trial.layer_ms,
        "timeline": dict(steps)[seconds],
    }


def _layers(trial: Trial, count: int) -> list[nn.Module]:
    return [SleepingLayer(trial.layer_ms / 1000) for _ in range(count)]


def _deepspeed_arguments(trial: Trial) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the module, and the config."""
    layers = _layers(trial, LAYERS_PER_STAGE * trial.stages)
    config = {
        "train_micro_batch_size_per_gpu": _SHAPE[0],
        "gradient_accumulation_steps": trial.micro_batches,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "SGD", "params": {"lr": _RATE}},
    }
    return {"layers": layers, "num_stages": trial.stages, "loss_fn": F.mse_loss}, config


def _step_of(train_batch: Callable[[Iterator[Any]], object], trial: Trial) -> Callable[[], object]:
    pairs = [(torch.ones(_SHAPE), torch.zeros(_SHAPE))] * trial.micro_batches
    return lambda: train_batch(iter(pairs))


def _ours(schedule: str, trial: Trial) -> _Pipeline:
    arguments, config = _deepspeed_arguments(trial)
    config["ds_attn"] = {"schedule": schedule}
    engine, *_ = ds_attn.initialize(model=PipelineModule(**arguments, config=config), config=config)
    return _Pipeline(_step_of(engine.train_batch, trial), engine.timeline)


def _stock(trial: Trial) -> _Pipeline:
    arguments, config = _deepspeed_arguments(trial)
    engine, *_ = stock_initialize(model=deepspeed.PipelineModule(**arguments), config=config)
    return _Pipeline(_step_of(engine.train_batch, trial))


def _torch(name: str, trial: Trial) -> _Pipeline:
    kind, ours, chunks = _TORCH_SCHEDULES[name]
    owners = Schedule(ours, trial.stages, chunks).owners
    own = {
        chunk: nn.Sequential(*_layers(trial, LAYERS_PER_STAGE // chunks))
        for chunk, stage in enumerate(owners)
        if stage == dist.get_rank()
    }
    stages: Any = [
        pipelining.PipelineStage(own[chunk], chunk, len(owners), torch.device("cpu")) for chunk in own
    ]
    schedule = kind(stages if chunks > 1 else stages[0], trial.micro_batches, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(nn.ModuleList(own.values()).parameters(), lr=_RATE)
    inputs = torch.ones(_SHAPE).repeat(trial.micro_batches, 1)

    def step() -> None:
        schedule.step(*[inputs] * (0 in own), target=inputs * 0 if len(owners) - 1 in own else None)
        optimizer.step()
        optimizer.zero_grad()

    return _Pipeline(step)


class _DelayedWork(NamedTuple):
    started: Future[dist.Work]

    def wait(self) -> bool:
        return self.started.result().wait()


@contextlib.contextmanager
def _delayed_sends(seconds: float) -> Iterator[None]:
    """Every message from one rank to another, of any contender, sets out this much later."""
    send = dist.ProcessGroup.send

    def when_due(due: float, start: Callable[[], dist.Work]) -> dist.Work:
        time.sleep(max(0, due - time.perf_counter()))
        return start()

    def delayed(*arguments: Any) -> _DelayedWork:
        due = time.perf_counter() + seconds
        return _DelayedWork(wire.submit(when_due, due, functools.partial(send, *arguments)))

    with ThreadPoolExecutor(1) as wire, replaced(dist.ProcessGroup, "send", delayed):
        yield
