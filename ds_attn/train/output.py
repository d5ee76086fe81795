"""The output folder: whose it is, and how results get into it without loss."""

import contextlib
import fcntl
import itertools
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ds_attn.checkpoints.folder import (
    CHECKPOINTS,
    Checkpoint,
    DamagedFile,
    flush_to_disk,
    list_checkpoints,
    remove_checkpoint,
    remove_staging_folders,
)
from ds_attn.errors import UsageError
from ds_attn.train.arguments import LATEST

_WORK = ".ds_attn"
_DAMAGE_NOTE = "damaged.txt"  # in a checkpoint, with the name of the file
# What a loader would take for part of the model. Without one of the first two, it loads nothing.
_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "loss.png"
        self.work = path / _WORK
        self.staged_model = self.work / "model"
        self._unfinished = self.work / "unfinished"

    @classmethod
    def create_unused(cls) -> "OutputFolder":
        name = time.strftime("%Y%m%d-%H%M%S")
        for number in itertools.count(1):
            path = Path("runs", name if number == 1 else f"{name}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. Working files outlive the block only for a run that can be resumed."""
        existed = self.path.exists()
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            lock = (self.work / "lock").open("w")
        except OSError as error:
            raise UsageError(f"Cannot write in {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another job is writing in {self.path}") from None
            except OSError:
                pass  # some cluster file systems have no locks
            try:
                yield
            finally:
                if not self._unfinished.exists():
                    shutil.rmtree(self.work, ignore_errors=True)
                if not existed and not any(self.path.iterdir()):
                    self.path.rmdir()

    def starting_point(self, resume: Path | None, overwrite: bool) -> Checkpoint | None:
        """The checkpoint to go on from, if any. Refuses a folder whose files the run would replace."""
        saved = list_checkpoints(self.checkpoints)
        while len(saved) > 1 and _is_still_damaged(saved[-1]):
            saved.pop()
        if resume not in (None, LATEST):
            checkpoint = Checkpoint.find(resume)
            if not (saved and saved[-1].samefile(checkpoint.folder)):
                self.check_unused(overwrite or (self._unfinished.exists() and not saved))
            return checkpoint
        if saved and (resume or self._unfinished.exists()) and not overwrite:
            return Checkpoint.find(saved[-1])
        self.check_unused(overwrite or self._unfinished.exists())
        return None

    def pass_over(self, damaged: Path) -> Path | None:
        """Notes a damaged file, so that the next start skips its checkpoint. Returns the one before that."""
        for folder in damaged.parents:
            if folder in (saved := list_checkpoints(folder.parent))[1:]:
                if folder.parent.resolve() == self.checkpoints.resolve():
                    (folder / _DAMAGE_NOTE).write_text(damaged.relative_to(folder).as_posix())
                return saved[saved.index(folder) - 1]
        return None

    def check_unused(self, overwrite: bool) -> None:
        names = sorted(path.name for path in self.path.iterdir() if path.name != _WORK)
        if names and not overwrite:
            resume = (
                "--resume to go on from its last checkpoint, " if list_checkpoints(self.checkpoints) else ""
            )
            raise UsageError(
                f"{self.path} is not empty: it holds {', '.join(names[:4])}{' and more' * (len(names) > 4)}. "
                f"Pass {resume}--overwrite to replace the results there, or another --output"
            )

    def check_spares(self, inputs: Iterable[Path]) -> None:
        """Refuses to write over what the run reads, even with --overwrite."""
        replaced = {path.resolve() for path in (self.path, self.metrics, *self._model_files())}
        for path in inputs:
            if path.resolve() in replaced or path.resolve().is_relative_to(self.checkpoints.resolve()):
                raise UsageError(
                    f"Writing in {self.path} would replace the input {path}: choose another --output"
                )

    def begin(self, start: Checkpoint | None) -> None:
        """Removes other runs' checkpoints. An earlier model stays until there is a new one."""
        remove_staging_folders(self.checkpoints)
        saved = list_checkpoints(self.checkpoints)
        ours = next((i + 1 for i, path in enumerate(saved) if start and path.samefile(start.folder)), 0)
        for path in saved[ours:]:
            remove_checkpoint(path)
        if not ours:
            self.metrics.unlink(missing_ok=True)
        self._unfinished.touch()

    def publish_model(self) -> None:
        """Moves the staged model in. At no moment would a mix of an old and a new model load."""
        flush_to_disk(self.staged_model)
        for path in self._model_files():
            path.unlink()
        for path in sorted(self.staged_model.iterdir(), key=lambda path: path.name in _MODEL_FILES[:2]):
            if path.is_dir():
                shutil.rmtree(self.path / path.name, ignore_errors=True)
            path.replace(self.path / path.name)

    def finish(self) -> None:
        self._unfinished.unlink()

    def _model_files(self) -> list[Path]:
        return [path for pattern in _MODEL_FILES for path in self.path.glob(pattern)]


def _is_still_damaged(checkpoint: Path) -> bool:
    """Whether an earlier start has found damage there, which nobody has mended since."""
    try:
        if (note := checkpoint / _DAMAGE_NOTE).exists():
            Checkpoint.find(checkpoint).check_files(note.read_text())
    except DamagedFile:
        return True
    return False
