"""What a name after --data stands for: the files or splits that are read, and those that are not."""

import re
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ds_attn.data.corpus import builtin_texts
from ds_attn.data.formats import NAME_RULE, is_data_file, read_file
from ds_attn.data.formats.arrow import ROWS_PER_BATCH, table_records
from ds_attn.data.formats.record import Reading, Record
from ds_attn.errors import UsageError, require

if TYPE_CHECKING:
    import datasets

# The words by which `datasets` knows a split.
_TRAINING = ("train", "training")
_HELD_OUT = ("validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors)([._-].*)?\.(txt|md|text)"
    r"|readme\..*|dataset_infos?\.json|dataset-metadata\.json",
    re.IGNORECASE,
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NAMES_SHOWN = 8


class Part(NamedTuple):
    """A file, or a split of a data set."""

    name: str
    size: int  # in bytes
    stamp: Any  # JSON that changes whenever the records could
    read: Callable[[Reading], Iterator[tuple[Record, float]]]  # with the share that has been read


@dataclass
class Source:
    name: str
    weight: float = 1.0
    parts: list[Part] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)  # names, by the reason

    def skip(self, name: object, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(str(name))

    def describe(self) -> list[str]:
        weight = f", with weight {self.weight:g}" * (self.weight != 1)
        read = f"Reads {_some([part.name for part in self.parts])}{weight}"
        return [read, *(f"Skips {_some(names)}: {reason}" for reason, names in self.skipped.items())]


def builtin_source() -> Source:
    name, texts = "Python's help texts", list(builtin_texts())
    records = [(Record(name, {"text": text}, len(text)), 0.0) for text in texts]
    return Source(name, parts=[Part(name, 1, texts, lambda _: iter(records))])


def find_source(given: Path, *, held_out: bool, weight: float = 1.0, others: Collection[Path] = ()) -> Source:
    """`given` is a file, a folder or a Hub name. A folder's files do not count if they lie in `others`."""
    source = Source(str(given), weight)
    name, *choice = [str(given)] if given.exists() else str(given).split(":")
    path = Path(name)
    if _is_saved_dataset(path) and len(choice) < 2:
        _add_dataset(source, name, _load(name, "load_from_disk"), held_out, *choice)
    elif given.is_dir():
        _add_folder(source, given, held_out, {other.resolve() for other in others})
    elif given.exists():
        if not is_data_file(given):
            raise UsageError(f"{given}: {NAME_RULE}")
        source.parts.append(_file_part(given))
    elif (
        _HUB_NAME.fullmatch(name) and len(choice) < 3 and not is_data_file(path) and not path.parent.exists()
    ):
        splits = _load(name, "load_dataset", *choice[:-1])
        _add_dataset(source, name, splits, held_out, *filter(None, choice[-1:]))
    else:
        raise UsageError(f"{given}: no such file or folder")
    return source


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _file_part(path: Path) -> Part:
    return Part(str(path), path.stat().st_size, _stamp(path), lambda reading: read_file(path, reading))


def _is_held_out(name: object) -> bool | None:
    """What the first word that names a split says, or None if there is none."""
    words = re.split(r"[-._ 0-9/]+", str(name).casefold())
    return next((word in _HELD_OUT for word in words if word in _TRAINING + _HELD_OUT), None)


def _add_folder(source: Source, folder: Path, held_out: bool, others: set[Path]) -> None:
    paths = list(_data_under(folder, source, others, {folder.resolve()}))
    of_tests = {path for path in paths if _is_held_out(path.relative_to(folder))}
    for path in paths:
        if path in of_tests and not held_out:
            source.skip(path, "a test or validation split, which --eval-data would read")
        elif path not in of_tests and held_out and of_tests:
            source.skip(path, "not a test or validation split")
        elif path.is_dir():
            _add_dataset(source, str(path), _load(str(path), "load_from_disk"), held_out)
        else:
            source.parts.append(_file_part(path))
    if not source.parts:
        reason = (
            "To train on a test or validation split, name its files" if paths else f"Note that {NAME_RULE}"
        )
        raise UsageError("\n".join([f"{folder} holds nothing to read. {reason}", *source.describe()[1:]]))


def _data_under(folder: Path, source: Source, others: set[Path], seen: set[Path]) -> Iterator[Path]:
    """Data files and saved data sets, in the order of their names. Links are followed."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            source.skip(path, "hidden")
        elif path.resolve() in others:
            source.skip(path, "the run's own output or held-out data")
        elif path.is_dir():
            # A link to a folder that the walk reaches anyway, or to one that holds it, would repeat rows.
            target = path.resolve()
            if path.is_symlink() and any(target.is_relative_to(s) or s.is_relative_to(target) for s in seen):
                source.skip(path, "a link to files that are read already")
                continue
            seen.update([target] * path.is_symlink())
            yield from [path] if _is_saved_dataset(path) else _data_under(path, source, others, seen)
        elif not path.is_file():
            source.skip(path, "a broken link, or not a plain file")
        elif _ABOUT_THE_DATA.fullmatch(path.name):
            source.skip(path, "about the data")
        elif is_data_file(path):
            yield path
        else:
            source.skip(path, "not of a known format")


def _is_saved_dataset(path: Path) -> bool:
    one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return one_split or (path / "dataset_dict.json").is_file()


def _load(name: str, function: str, *config: str) -> Any:
    on_disk = function == "load_from_disk"
    purpose = f"Reading {name}" if on_disk else f"{name}: no such file or folder. Reading it from the Hub"
    load = getattr(require("datasets", purpose), function)
    try:
        return load(name, *config)
    except Exception as error:  # the Hub's errors share no base class
        raise UsageError(f"{purpose} failed: {error}") from error


def _add_dataset(source: Source, name: str, loaded: Any, held_out: bool, split: str | None = None) -> None:
    """`loaded` is a `Dataset`, or a `DatasetDict` of which one split is read."""
    if not isinstance(loaded, dict):
        if split:
            raise UsageError(f"{name} has no splits, so leave out :{split}")
        source.parts.append(_dataset_part(name, loaded))
        return
    if split is None:
        usual = [key for key in (_HELD_OUT if held_out else _TRAINING) if key in loaded][:1]
        fitting = usual or [key for key in loaded if bool(_is_held_out(key)) == held_out]
        split = fitting[0] if len(fitting) == 1 else None
    if split not in loaded:
        raise UsageError(f"{name} has the splits {', '.join(loaded)}. Name one, as in {source.name}:SPLIT")
    source.parts.append(_dataset_part(f"{name}:{split}", loaded[split]))
    for other in loaded:
        if other != split:
            source.skip(f"{name}:{other}", "another split")


def _dataset_part(name: str, dataset: "datasets.Dataset") -> Part:
    def read(reading: Reading) -> Iterator[tuple[Record, float]]:
        tables = dataset.with_format("arrow").iter(ROWS_PER_BATCH)
        batches = (batch for table in tables for batch in table.to_batches())
        for number, record in enumerate(table_records(name, batches, dataset.column_names, reading), 1):
            yield record, number / len(dataset)

    stamps = [_stamp(Path(file["filename"])) for file in dataset.cache_files]
    return Part(name, dataset.data.nbytes, stamps or uuid.uuid4().hex, read)
