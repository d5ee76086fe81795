"""Stored results as one bar chart."""

from pathlib import Path

from ds_attn.cli.bench.tables import Report, Row, case_title, title
from ds_attn.errors import require

_OUR_COLOURS = ("#c2410c", "#f59e0b", "#fcd34d", "#7c2d12")
_PEER_COLOURS = ("#1e3a8a", "#3b82f6", "#93c5fd", "#64748b", "#94a3b8", "#0f766e", "#6d28d9")


def check(path: Path, flag: str) -> None:
    require("matplotlib", flag)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{flag} takes a .png, .svg or .pdf file, not {path}")


def _kernel_rate(row: Row) -> float:
    work = row["forward_tflops"] * row["forward_ms"] + row["backward_tflops"] * row["backward_ms"]
    return work / row["total_ms"]


_MEASURES = {
    "kernels": ("TFLOP/s, forward + backward", _kernel_rate),
    "host": ("Host µs, forward + backward", lambda row: row["forward_us"] + row["backward_us"]),
    "training": ("Tokens per second", lambda row: row["tokens_per_second"]),
    "pipeline": ("Seconds a step", lambda row: row["seconds"]),
}


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    label, height = _MEASURES[report["kind"]]
    rows = [row for row in report["results"] if row["status"] == "ok"]
    rows = [row for row in rows if not row["deterministic"]] or rows  # One mode to a chart.
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(case_title(row), []).append(row)
    width = 0.85 / max(map(len, groups.values()), default=1)

    figure = Figure(figsize=(max(6, len(groups) + 1), 4.2), layout="constrained")
    axes = figure.subplots()
    palettes = {True: iter(_OUR_COLOURS * len(rows)), False: iter(_PEER_COLOURS * len(rows))}
    colours: dict[str, str] = {}
    for centre, group in enumerate(groups.values()):
        for place, row in enumerate(group):
            name = title(row["contender"])
            is_new = name not in colours
            if is_new:
                colours[name] = next(palettes[row["ours"]])
            x = centre + (place - (len(group) - 1) / 2) * width
            bars = axes.bar(x, height(row), width, color=colours[name], label=name if is_new else None)
            if "ratio" in row and place == 0:
                axes.bar_label(bars, [f"{row['ratio']:.2f}×"], fontsize=8, padding=2)
    axes.set_xticks(range(len(groups)), list(groups), rotation=20, ha="right")
    axes.set_ylabel(label)
    axes.set_title(f"{report['card']}, {report['dtype']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(groups), 6) or 1, frameon=False)
    figure.savefig(path, dpi=130)
