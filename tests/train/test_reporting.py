import json
import math
from types import SimpleNamespace

from ds_attn.train.display import Display
from ds_attn.train.metrics import Metrics, plot_losses, read_metrics


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    display = Display(enabled=True)
    display.step(3, 63, loss=1.25, tokens_per_second=12345, seconds=2)
    display.close()
    shown = capsys.readouterr().out
    assert "3/63" in shown and "loss 1.2500  12,345 tokens/s  0:02:00 left" in shown and "━" in shown


def test_metrics_stay_valid_json_across_a_kill_and_an_overflow(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1, "loss": 3}\n{"step": 2, "loss": 2}\n{"step": 3, "lo')
    Metrics(path, SimpleNamespace(enabled=False), resumed_step=1).add(2, loss=2.5, grad_norm=math.inf)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert records == read_metrics(path) == [{"step": 1, "loss": 3}, {"step": 2, "loss": 2.5}]


def test_without_matplotlib_the_plot_gives_way_to_advice(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install matplotlib" in plot_losses(tmp_path / "metrics.jsonl", tmp_path / "loss.png")
