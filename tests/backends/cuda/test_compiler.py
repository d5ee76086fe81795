"""The kernels compile cleanly without a GPU, into a cache that survives whatever happens to it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ds_attn.backends import cuda
from ds_attn.backends.cuda import compiler
from ds_attn.backends.cuda.variants import Features, Variant, all_variants
from ds_attn.backends.interface import Options

SCORE_CHANGES = {"softcap": True, "alibi": True, "dropout": True}
FEATURES = [
    *(Features(bf16=True, dim=dim) for dim in (64, 96, 128, 192, 256)),
    *(Features(bf16=False, dim=dim, **SCORE_CHANGES) for dim in (64, 128, 256)),
    *(Features(bf16=True, dim=dim, alibi=True) for dim in (64, 128)),
    *(Features(bf16=True, dim=dim, layout=True) for dim in (64, 128)),
    Features(bf16=True, dim=128, layout=True, **SCORE_CHANGES),
]
VARIANTS = list(dict.fromkeys(variant for features in FEATURES for variant in all_variants(features)))
SMALL = Variant("backward_keys", Features(bf16=True, dim=64))


def name_of(variant):
    switches = [name for name, value in variant.features._asdict().items() if value is True]
    return "-".join([variant.kernel, f"d{variant.features.dim}", f"step{variant.step}", *switches])


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_no_register_spills_and_no_wgmma_is_serialised(variant):
    log = compiler.compile_variant(variant).log
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", log) == [("0", "0")], log
    assert not re.search(r"C75\d\d|warning", log), log


def test_a_struct_that_differs_between_the_languages_does_not_compile(monkeypatch):
    monkeypatch.setattr(compiler, "layout_assertions", lambda: "static_assert(sizeof(Tile) == 36);")
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compiler.compile_variant(SMALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_several_writers_leave_one_file_that_spares_the_next_compile(folder, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiler.cubins, [[SMALL]] * 4))
    assert list(folder.iterdir()) == [compiler.cache_file(SMALL)]
    monkeypatch.setattr(compiler, "compile_variant", None)
    assert results == [compiler.cubins([SMALL])] * 4


@pytest.mark.parametrize("kept", [0, 1000, -1])
def test_a_truncated_file_is_compiled_again(folder, kept):
    cubins = compiler.cubins([SMALL])
    file = compiler.cache_file(SMALL)
    whole = file.read_bytes()
    file.write_bytes(whole[:kept])
    assert compiler.cubins([SMALL]) == cubins
    assert file.read_bytes() == whole


def test_a_writer_that_dies_before_the_rename_publishes_nothing(folder, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.replace", die)
        compiler.cubins([SMALL])
    assert not compiler.cache_file(SMALL).exists()
    assert compiler.cubins([SMALL])[0].startswith(b"\x7fELF")


def test_an_unwritable_cache_warns_and_still_compiles(folder, caplog):
    folder.write_text("a file, where the folder should be")
    assert compiler.cubins([SMALL])[0].startswith(b"\x7fELF")
    assert "DS_ATTN_CACHE" in caplog.text


def test_the_key_follows_the_variant_and_the_toolchain(monkeypatch):
    names = {compiler.cache_file(SMALL), compiler.cache_file(SMALL._replace(features=Features(False, 64)))}
    for name, changed in (("_sources", dict), ("nvrtc_version", lambda: "99.0")):
        with monkeypatch.context() as patch:
            patch.setattr(compiler, name, changed)
            patch.setattr(compiler, "_toolchain_digest", compiler._toolchain_digest.__wrapped__)
            names.add(compiler.cache_file(SMALL))
    assert len(names) == 4


def test_precompile_names_what_the_kernels_cannot_do():
    with pytest.raises(ValueError, match="float32"):
        cuda.precompile(torch.float32, 64, Options(scale=1.0))
    with pytest.raises(ValueError, match="head size is 320"):
        cuda.precompile(torch.bfloat16, 320, Options(scale=1.0))
