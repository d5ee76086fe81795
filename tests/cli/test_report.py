import argparse
from pathlib import Path

import torch

from ds_attn.cli import report


def printed(capsys):
    assert report.run(argparse.Namespace()) == 0
    return capsys.readouterr().out


def test_it_names_the_versions_the_backend_and_the_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("DS_ATTN_CACHE", str(tmp_path))
    (tmp_path / "forward.cubin").touch()
    text = printed(capsys)
    assert torch.__version__ in text
    assert f"{tmp_path} (1 kernels, writable)" in text
    assert (Path(text.rpartition(" folder ")[2].strip()) / "pipeline.json").is_file()
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name() in text
    else:
        assert "reference: the tensors are on cpu" in text


def test_a_missing_extra_and_an_unusable_cache_are_explained(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DS_ATTN_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(report, "versions", lambda: {"python": "3.11"})
    text = printed(capsys)
    assert "pip install matplotlib" in text
    assert "not writable" in text
