"""A checkpoint's folder, which gets its name only once it is whole. docs/checkpoints.md gives the formats."""

import contextlib
import dataclasses
import glob
import hashlib
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ds_attn.errors import UsageError

FORMAT_VERSION = 2
MANIFEST, MODEL = "checkpoint.json", "model"
CHECKPOINTS = "checkpoints"
LATEST_FILE = "latest"  # DeepSpeed's, beside an engine's checkpoints
_STAGING = ".partial"
_NAME = re.compile(r"step-(\d+)")


class DamagedFile(UsageError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


class FileRecord(NamedTuple):
    bytes: int
    sha256: str | None = None  # format 1 has none

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    rows: int = 0
    tokens: int = 0


@dataclass
class Checkpoint:
    folder: Path
    position: Position
    schedule_step: int | None = None  # behind `position.step` when fp16 has skipped steps
    settings: dict[str, Any] = field(default_factory=dict)  # a run that differs in one is another run
    topology: dict[str, Any] = field(default_factory=dict)
    rows_per_step: int | None = None  # the trainer's
    files: dict[str, FileRecord] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """The checkpoint at `path`, or the latest in that output folder or that engine's folder."""
        if (path / LATEST_FILE).is_file():
            path = surviving(path / (path / LATEST_FILE).read_text().strip())
        found = [path] if (path / MANIFEST).exists() else list_checkpoints(path / CHECKPOINTS)
        if not (found := found or list_checkpoints(path)):
            raise UsageError(f"{path} is not a checkpoint, and holds none")
        return cls._read(found[-1])

    @classmethod
    def _read(cls, folder: Path) -> "Checkpoint":
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            version = fields["format_version"]
            if version == 1:
                fields["topology"] = fields.pop("layout")
                fields["files"] = {name: {"bytes": size} for name, size in fields.pop("sizes").items()}
            elif version == 2 and fields.pop("sha256") != _digest(fields):
                raise ValueError("its checksum differs")
            if version in (1, 2):
                files = {name: FileRecord(**record) for name, record in fields["files"].items()}
                return cls(folder, **fields | {"position": Position(**fields["position"]), "files": files})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedFile(folder / MANIFEST, f"is damaged ({error})") from None
        raise UsageError(
            f"{folder} has format version {version}, and this ds_attn reads up to {FORMAT_VERSION}: "
            "upgrade ds_attn"
        )

    def check_files(self, under: str | tuple[str, ...] = "", rank: int = 0, ranks: int = 1) -> None:
        """Reads the files whose names start so, or this rank's share of them, and raises `DamagedFile`."""
        by_size = sorted(self.files, key=lambda name: (self.files[name].bytes, name))
        for name in [name for name in by_size if name.startswith(under)][rank::ranks]:
            path, record = self.folder / name, self.files[name]
            if not (path.is_file() and path.stat().st_size == record.bytes):
                raise DamagedFile(path, f"is missing, or no longer has {record.bytes} bytes")
            if not (FileRecord.of(path) == record if record.sha256 else _passes_own_checksums(path)):
                raise DamagedFile(path, "is damaged: its checksum differs")

    def publish(self, staging: Path, reported: Mapping[str, FileRecord]) -> None:
        """Adds the manifest to the files in `staging`, and moves them to `self.folder`.

        `reported` are those that the ranks have written and flushed. The others are the caller's.
        """
        for name, record in reported.items():
            if _fresh_size(staging / name) != record.bytes:
                raise OSError(f"rank 0 does not see {staging / name} whole. Do all hosts share that folder?")
        names = (path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        self.files = {name: reported.get(name) or FileRecord.of(staging / name) for name in sorted(names)}
        fields = dataclasses.asdict(self) | {"files": {k: v._asdict() for k, v in self.files.items()}}
        del fields["folder"]
        if self.format_version == 1:
            del fields["rows_per_step"]
            fields["layout"] = fields.pop("topology")
            fields["sizes"] = {name: record["bytes"] for name, record in fields.pop("files").items()}
        else:
            fields["sha256"] = _digest(json.loads(json.dumps(fields)))
        (staging / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        flush_to_disk(staging)
        _replace(self.folder, staging)


def step_folder(parent: Path, step: int) -> Path:
    return parent / f"step-{step:06d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """The trainer's, oldest first."""
    steps = {
        manifest.parent: int(match[1])
        for manifest in parent.glob(f"step-*/{MANIFEST}")
        if (match := _NAME.fullmatch(manifest.parent.name))
    }
    return sorted(steps, key=steps.__getitem__)


def new_staging_folder(folder: Path) -> Path:
    """Where a checkpoint lies while it is written or removed.

    The name is never used twice: an NFS client may remember it for a folder that has since been renamed.
    """
    return folder.with_name(f"{_STAGING}-{folder.name}-{uuid.uuid4().hex[:8]}")


def remove_staging_folders(parent: Path, of: str | None = None) -> None:
    """What killed jobs have left, of one checkpoint or of any."""
    for path in parent.glob(f"{_STAGING}*" if of is None else f"{_STAGING}-{glob.escape(of)}-{'?' * 8}"):
        shutil.rmtree(path, ignore_errors=True)


def remove_checkpoint(folder: Path) -> None:
    # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
    shutil.rmtree(folder.rename(new_staging_folder(folder)), ignore_errors=True)


def surviving(folder: Path) -> Path:
    """`folder`, or its former self if a job was killed between the two renames that replace it."""
    return _aside(folder) if not folder.exists() and _aside(folder).exists() else folder


def write_latest(parent: Path, name: str) -> None:
    (draft := parent / f"{_STAGING}-{LATEST_FILE}").write_text(name)
    _flush(draft)
    draft.replace(parent / LATEST_FILE)


def flush_to_disk(folder: Path) -> None:
    """Without this, a power cut could keep a later rename and lose the files' contents."""
    for path in [*folder.rglob("*"), folder]:
        _flush(path)


def _replace(folder: Path, new: Path) -> None:
    aside = _aside(folder)
    if folder.exists():
        _clear_aside(folder)
        folder.rename(aside)
    new.rename(folder)
    _flush(folder.parent)
    _clear_aside(folder)


def _clear_aside(folder: Path) -> None:
    """Removes the checkpoint that `folder` has replaced, but for files that the user has put in it."""
    if not (aside := _aside(folder)).exists():
        return
    own = {}
    with contextlib.suppress(UsageError):
        own = Checkpoint.find(aside).files
    for path in aside.iterdir():
        if path.name not in own and not (folder / path.name).exists():
            path.rename(folder / path.name)
    remove_checkpoint(aside)


def _aside(folder: Path) -> Path:
    return folder.with_name(f".replaced-{folder.name}")


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _passes_own_checksums(path: Path) -> bool:
    """torch's files are zip archives, with a CRC for each tensor."""
    if path.suffix != ".pt":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def _fresh_size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:  # NFS asks its server again on `open`, but not on `stat`
            return os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
