import json
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from ds_attn.checkpoints.folder import Checkpoint, Position, list_checkpoints, new_staging_folder, step_folder
from ds_attn.data.prepare import LABELLING_VERSION
from ds_attn.errors import UsageError
from ds_attn.train.arguments import LATEST
from ds_attn.train.output import OutputFolder
from ds_attn.train.settings import check_resumable

SETTINGS = {"objective": "sft", "model_name": "base", "data": "digest", "labelling": LABELLING_VERSION}


def save(output, step):
    checkpoint = Checkpoint(step_folder(output.checkpoints, step), Position(step), None, SETTINGS)
    (staging := new_staging_folder(checkpoint.folder)).mkdir(parents=True)
    (staging / "weights").write_text("12345")
    checkpoint.publish(staging, {})
    return checkpoint


def test_a_folder_with_files_is_refused_and_left_as_it_was(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    output = OutputFolder(tmp_path)
    for resume in (None, LATEST):
        with pytest.raises(UsageError, match=r"holds thesis\.tex.*--overwrite"), output.locked():
            output.starting_point(resume, overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_run_that_never_began_leaves_no_folder(out):
    with OutputFolder(out).locked():
        assert out.is_dir()
    assert not out.exists()


def test_a_second_job_is_kept_out(out):
    with OutputFolder(out).locked():
        with pytest.raises(UsageError, match="Another job"), OutputFolder(out).locked():
            pass
        assert out.is_dir()


def test_runs_without_an_output_folder_never_share_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({OutputFolder.create_unused().path for _ in range(3)}) == 3


def test_going_back_to_an_earlier_checkpoint_needs_overwrite_and_drops_the_later(out):
    output = OutputFolder(out)
    first, second, _ = (save(output, step) for step in (9, 10, 1_000_000))
    with output.locked():
        assert output.starting_point(LATEST, overwrite=False).position.step == 1_000_000
        with pytest.raises(UsageError, match="--overwrite"):
            output.starting_point(second.folder, overwrite=False)
        output.begin(output.starting_point(second.folder, overwrite=True))
    assert list_checkpoints(output.checkpoints) == [first.folder, second.folder]


@pytest.mark.parametrize("name", [".", "config.json", "checkpoints/step-000001/model"])
def test_inputs_are_never_replaced(tmp_path, name):
    (tmp_path / "config.json").touch()
    OutputFolder(tmp_path).check_spares([tmp_path / "data.jsonl"])
    with pytest.raises(UsageError, match="would replace the input"):
        OutputFolder(tmp_path).check_spares([tmp_path / name])


def test_a_new_model_leaves_no_part_of_the_old(tmp_path):
    for name in ("adapter_config.json", "model-00001-of-00002.safetensors", "chat_template.jinja", "notes"):
        (tmp_path / name).touch()
    output = OutputFolder(tmp_path)
    with output.locked():
        output.staged_model.mkdir()
        (output.staged_model / "config.json").touch()
        output.publish_model()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "notes"]


def test_a_checkpoint_of_another_run_is_refused(out):
    checkpoint = save(OutputFolder(out), 5)
    renamed = SETTINGS | {"model_name": "instruct"}
    check_resumable(checkpoint, renamed, 5, Namespace(resume=LATEST, no_decay_on_norms=False))
    for settings, steps, message in [
        (renamed, 5, "its model_name is base, not instruct"),
        (SETTINGS | {"data": "other"}, 5, "its tokens differ"),
        (SETTINGS, 4, "is past step 4"),
    ]:
        with pytest.raises(UsageError, match=message):
            check_resumable(checkpoint, settings, steps, Namespace(resume=None, no_decay_on_norms=False))


def test_damage_and_a_newer_format_are_named(out):
    folder = save(OutputFolder(out), 1).folder
    (folder / "weights").write_text("123")
    with pytest.raises(UsageError, match="weights is missing, or no longer has 5 bytes"):
        Checkpoint.find(out).check_files()
    for manifest, message in [(json.dumps({"format_version": 3}), "format version 3"), ("{", "is damaged")]:
        (folder / "checkpoint.json").write_text(manifest)
        with pytest.raises(UsageError, match=message):
            Checkpoint.find(out)


def test_a_damaged_checkpoint_is_passed_over_until_it_is_mended(out):
    output = OutputFolder(out)
    first, second = (save(output, step).folder for step in (1, 2))
    (second / "weights").write_text("54321")
    assert (output.pass_over(first / "weights"), output.pass_over(second / "weights")) == (None, first)
    assert output.starting_point(LATEST, overwrite=False).folder == first
    assert output.starting_point(first, overwrite=False).folder == first
    (second / "weights").write_text("12345")
    assert output.starting_point(LATEST, overwrite=False).folder == second


def test_no_two_saves_share_a_staging_folder(out):
    assert len({new_staging_folder(step_folder(out, step)) for step in (1, 1, 2)}) == 3


def test_a_kill_between_the_renames_that_replace_a_checkpoint_loses_nothing(out, monkeypatch):
    folder, rename = save(OutputFolder(out), 1).folder, Path.rename
    (folder.parent / "latest").write_text(folder.name)
    monkeypatch.setattr(Path, "rename", lambda old, new: rename(old, new) if old == folder else sys.exit())
    with pytest.raises(SystemExit):
        save(OutputFolder(out), 1)
    assert not folder.exists()
    Checkpoint.find(folder.parent).check_files()
