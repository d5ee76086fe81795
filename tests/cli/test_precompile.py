import json

import pytest
import torch

from ds_attn.backends import cuda
from ds_attn.cli import main


def precompile(tmp_path, *flags, **config):
    (tmp_path / "c.json").write_text(json.dumps(config))
    return main(["precompile", "--deepspeed_config", str(tmp_path / "c.json"), *flags])


def test_each_distinct_call_of_training_and_evaluation_is_compiled(tmp_path, monkeypatch):
    calls = []

    def record(dtype, head_dim, options, *, alibi):
        calls.append((dtype, head_dim, options.layout and options.layout.block, options.dropout_p, alibi))
        return []

    monkeypatch.setattr(cuda, "precompile", record)
    layers = [
        {"sparsity": {"mode": "fixed", "block": 32}, "dropout": 0.1},
        {"alibi": True},
        {"backend": "triton"},
    ]
    assert precompile(tmp_path, "--heads", "1", fp16={"enabled": True}, ds_attn={"layers": layers}) == 0
    variants = [(32, 0.1, False), (32, 0.0, False), (None, 0.0, True)]
    assert calls == [(torch.float16, 128, *variant) for variant in variants]


def test_the_default_job_s_kernels_land_in_the_cache(capsys):
    assert main(["precompile"]) == 0
    count, *_, folder = capsys.readouterr().out.split()
    assert folder == str(cuda.cache_folder())
    assert 2 <= int(count) <= len(list(cuda.cache_folder().rglob("*.cubin")))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enabled": False}}, "need half precision"),
        ({"bf16": {"enabled": True}, "ds_attn": {"backend": "triton"}}, "nothing to compile"),
    ],
)
def test_a_config_without_cuda_kernels_is_told_so(tmp_path, capsys, config, message):
    assert precompile(tmp_path, **config) == 1
    assert message in capsys.readouterr().err


def test_without_nvrtc_the_cure_is_one_line(monkeypatch, capsys):
    def absent():
        raise RuntimeError("the CUDA kernels need NVRTC")

    monkeypatch.setattr("ds_attn.backends.cuda.compiler.nvrtc_version", absent)
    assert main(["precompile"]) == 1
    assert capsys.readouterr().err == "error: the CUDA kernels need NVRTC\n"
