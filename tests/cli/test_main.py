import subprocess
import sys

import pytest

from ds_attn.cli import main


def test_help_loads_no_slow_library():
    script = """
import contextlib, sys
from ds_attn.cli import main
for command in ([], ["train"], ["export"], ["bench"], ["report"], ["precompile"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "deepspeed", "transformers"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: ds-attn") == 6


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["export", "nowhere", "out"], "nowhere is not a checkpoint"),
        (["train", "--deepspeed_config", "nowhere.json"], "'nowhere.json' does not exist"),
        (["precompile", "--hidden-size", "30", "--heads", "4"], "does not split into 4 --heads"),
    ],
)
def test_a_fault_is_one_line(argv, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("ds_attn.cli.train.choose_device", lambda: 0)
    monkeypatch.chdir(tmp_path)
    assert main(argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_misspelt_flag_is_answered_with_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--lora_rank", "4"])
    assert "Did you mean --lora-rank?" in capsys.readouterr().err
