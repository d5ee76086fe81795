"""The figures of each step, in a file and as a plot."""

import json
import math
from pathlib import Path

from ds_attn._deepspeed.public import MonitorMaster
from ds_attn.errors import UsageError, require


class Metrics:
    """A JSON object a line, which also goes to the monitors of the DeepSpeed config."""

    def __init__(self, path: Path, monitor: MonitorMaster, resumed_step: int) -> None:
        self._path = path
        self._monitor = monitor
        # Steps after the checkpoint are about to be taken again, and a killed job may leave half a line.
        kept = [record for record in read_metrics(path) if 0 < resumed_step >= record["step"]]
        replacement = path.with_name(f".{path.name}")
        replacement.write_text("".join(json.dumps(record) + "\n" for record in kept))
        replacement.replace(path)

    def add(self, step: int, **values: float | None) -> None:
        # JSON has no infinity, which is the gradient norm of a step that fp16 skips.
        finite = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")
        if self._monitor.enabled:
            self._monitor.write_events([(f"Train/{name}", value, step) for name, value in finite.items()])


def read_metrics(path: Path) -> list[dict[str, float]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def plot_losses(metrics: Path, picture: Path) -> str:
    """Draws the loss curves, and returns a line for the user."""
    try:
        figure = require("matplotlib.figure", "The loss plot").Figure(figsize=(7, 4), layout="constrained")
    except UsageError as error:
        return str(error)
    axes = figure.subplots()
    records = read_metrics(metrics)
    for name, label, style in (("loss", "training", "-"), ("held_out_loss", "held out", "o--")):
        if points := [(record["step"], record[name]) for record in records if name in record]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1, markersize=4)
    of_pairs = any("accuracy" in record for record in records)
    axes.set(xlabel="step", ylabel="loss per pair" if of_pairs else "loss per labelled token")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=130)
    return f"Loss plot: {picture}"
