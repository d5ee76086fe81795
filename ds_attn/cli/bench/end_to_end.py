"""Whole training steps: ours against Transformers on stock DeepSpeed, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ds_attn.cli.bench.tables import Row, title
from ds_attn.cli.bench.training_cases import TrainingCase

_TRANSFORMERS_ATTENTION = {
    "flash2": "flash_attention_2",
    "flash3": "flash_attention_3",
    "flex": "flex_attention",
    "sdpa": "sdpa",
}
_LOG_LINES_ON_FAILURE = 40


def measure(
    cases: Mapping[str, TrainingCase], backends: Sequence[str], peers: Sequence[str], settings: dict[str, Any]
) -> list[Row]:
    """`settings` has the fields of `training.TrainingJob` that all cases and contenders share."""
    jobs, rows = [], []
    for name, case in cases.items():
        contenders: list[tuple[str, bool, str | None, bool]] = [
            (backend, True, backend, True) for backend in backends
        ]
        # Without Liger only the smallest case is sure to fit a card.
        unfused = peers[:1] if name == "1b" or settings["device"] == "cpu" else ()
        for peer, liger in [*((peer, True) for peer in peers), *((peer, False) for peer in unfused)]:
            contender = f"Transformers{' + Liger' * liger}, {title(peer)}"
            contenders.append((contender, False, _TRANSFORMERS_ATTENTION.get(peer), liger))
        for contender, ours, attention, liger in contenders:
            job = settings | {"case": asdict(case), "ours": ours, "attention": attention, "liger": liger}
            jobs.append(job)
            rows.append(
                {"case": name, "contender": contender, "ours": ours, "deterministic": False, **_obstacle(job)}
            )

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ds-attn-bench-")))
        # All start up at once, but each trains only when it is sent its job.
        workers = {
            index: _start(folder / str(index), jobs[index], stack)
            for index, row in enumerate(rows)
            if "status" not in row
        }
        for index, worker in workers.items():
            print(f"{rows[index]['case']}: {title(rows[index]['contender'])}", file=sys.stderr, flush=True)
            worker.communicate(json.dumps(jobs[index]))
            rows[index] |= _outcome(folder / str(index), worker.returncode)

    for name in cases:
        _add_ratios([row for row in rows if row["case"] == name and row["status"] == "ok"])
    return rows


def _add_ratios(timed: list[Row]) -> None:
    if baselines := [row for row in timed if not row["ours"]]:
        fastest = max(baselines, key=lambda row: row["tokens_per_second"])
        for row in timed:
            if row["ours"]:
                ratio = row["tokens_per_second"] / fastest["tokens_per_second"]
                row |= {"ratio": ratio, "fastest_peer": fastest["contender"]}


def _obstacle(job: dict[str, Any]) -> Row:
    """The fields of a row that is skipped, or none if the job can run."""
    if job["ours"]:
        return {}
    reason = None
    if job["attention"] is None:
        reason = f"Transformers runs only {', '.join(_TRANSFORMERS_ATTENTION)}"
    elif job["liger"] and job["device"] == "cpu":
        reason = "Liger needs a GPU"
    elif not find_spec("transformers") or (job["liger"] and not find_spec("liger_kernel")):
        reason = "not installed: pip install transformers liger-kernel"
    elif job["case"]["lora_rank"] and not find_spec("peft"):
        reason = "not installed: pip install peft"
    return {"status": "skipped", "reason": reason} if reason else {}


def _start(stem: Path, job: dict[str, Any], stack: ExitStack) -> "subprocess.Popen[str]":
    log = stack.enter_context(stem.with_suffix(".log").open("w"))
    family = job["case"]["model"]["model_type"]
    imports = ["ds_attn.models"] * job["ours"] + [f"transformers.models.{family}.modeling_{family}"]
    if job["case"]["lora_rank"] and not job["ours"]:
        imports.append("peft")
    if job["liger"] and not job["ours"]:
        imports.append("liger_kernel.transformers.monkey_patch")
    result_file = str(stem.with_suffix(".json"))
    command = [sys.executable, "-m", f"{__package__}.training", job["device"], result_file, *imports]
    worker = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)
    )
    stack.callback(worker.kill)
    return worker


def _outcome(stem: Path, exit_code: int) -> Row:
    if stem.with_suffix(".json").exists():
        result = json.loads(stem.with_suffix(".json").read_text())
        if profile := result.pop("profile"):
            print(profile, file=sys.stderr)
        return {"status": "ok", **result}
    log = stem.with_suffix(".log").read_text(errors="replace").splitlines()
    print(*log[-_LOG_LINES_ON_FAILURE:], sep="\n", file=sys.stderr)
    errors = [line for line in log if "Error: " in line]
    return {"status": "failed", "reason": errors[-1] if errors else f"exit code {exit_code}"}
