"""The data that the flags ask for, and where a run keeps its packed rows."""

import datetime
import shutil
from argparse import Namespace
from pathlib import Path

from ds_attn.checkpoints.folder import MANIFEST, Checkpoint
from ds_attn.config.deepspeed_json import DeepSpeedJson
from ds_attn.data.encoder import Encoder, Recipe
from ds_attn.data.formats.record import Reading
from ds_attn.data.packed import PackedData
from ds_attn.data.prepare import Preparation
from ds_attn.data.sources import builtin_source, find_source
from ds_attn.data.tokens import Tokenizer
from ds_attn.data.workers import MOST_WORKERS, usable_cores
from ds_attn.models.interface import Architecture
from ds_attn.train.config import allows_trees
from ds_attn.train.display import Display
from ds_attn.train.output import OutputFolder

_NEW_DECODER_SEQ_LEN = 256
_LONGEST_DEFAULT_SEQ_LEN = 2048
_KEPT = "prepared_data"
_ROWS, REFERENCE = "packed", "reference"


def plan_preparation(
    args: Namespace,
    config: DeepSpeedJson,
    model: Architecture,
    tokenizer: Tokenizer,
    output: Path | None = None,
) -> Preparation:
    """Finds the files, and downloads what is on the Hub. `output` is never read as data."""
    context = min(model.max_length or _LONGEST_DEFAULT_SEQ_LEN, _LONGEST_DEFAULT_SEQ_LEN)
    may_grow = args.new_tokens or args.adapter
    recipe = Recipe(
        seq_len=args.seq_len or (context if args.model else _NEW_DECODER_SEQ_LEN),
        vocab_size=max(model.vocab_size, tokenizer.size) if may_grow else model.vocab_size,
        pairs=args.objective == "dpo",
        trees=allows_trees(config) and not model.why_no_trees,
        columns=dict(args.columns or ()),
        skip_bad_rows=args.skip_bad_rows,
        media_tokens=model.media_tokens,
    )
    encoder = Encoder(tokenizer, recipe)
    quotes = args.csv_quotes and args.csv_quotes == "yes"
    columns = encoder.columns
    reading = Reading(
        columns.main_keys, frozenset(columns.ours_by_key), args.encoding, args.split_text, quotes
    )

    written, held_out = [path for path in (output, args.data_cache) if path], args.eval_data or []
    names = args.data or []
    sources = [
        find_source(name, held_out=False, weight=weight, others=[*written, *held_out])
        for name, weight in zip(names, args.weights or [1.0] * len(names), strict=True)
    ]
    return Preparation(
        sources or [builtin_source()],
        [find_source(name, held_out=True, others=written) for name in held_out],
        args.held_out,
        reading,
        encoder,
        args.workers or min(usable_cores(), MOST_WORKERS),
    )


def describe_sources(preparation: Preparation, config: DeepSpeedJson, model: Architecture) -> list[str]:
    lines = [line for source in preparation.sources for line in source.describe()]
    lines += [f"{line} (held out)" for source in preparation.held_out for line in source.describe()]
    if allows_trees(config) and model.why_no_trees:
        lines.append(f"Each branch of a tree is a document of its own. {model.why_no_trees}")
    return lines


def template_date(start: Checkpoint | None) -> datetime.date:
    """Some templates write today's date. A resumed run keeps its first day's, or its rows would change."""
    if start is None:
        return datetime.date.today()
    if "date" in start.settings:
        return datetime.date.fromisoformat(start.settings["date"])
    # Earlier releases noted no date, but left the rows that they packed on that day.
    index = OutputFolder(start.folder.parent.parent).work / "rows" / "index.json"
    return datetime.date.fromtimestamp((index if index.exists() else start.folder / MANIFEST).stat().st_mtime)


class DataStore:
    """What a run derives from its data lies among its working files, and in `prepared_data` once it ends."""

    def __init__(self, output: OutputFolder, start: Checkpoint | None, cache: Path | None) -> None:
        self._output, self._cache = output, cache
        # A run that branches off another finds what that one has prepared.
        outputs = [output, *([OutputFolder(start.folder.parent.parent)] if start else [])]
        self._places = [place for o in outputs for place in (o.work, o.path / _KEPT)]

    def places_of(self, name: str) -> list[Path]:
        """Where to look. The first is where to write."""
        return [place / name for place in self._places]

    def packed(self, preparation: Preparation, display: Display) -> PackedData:
        key = preparation.key()
        # Another run may replace its rows at any time, so only our own are read in place.
        folders = [*([self._cache / key] if self._cache else []), *self.places_of(_ROWS)[:2]]
        for folder in folders:
            if data := PackedData.load(folder, key):
                display.say(f"Reuses the packed rows in {folder}")
                return data
        for unfinished in self._output.work.glob(f".{_ROWS}-*"):  # of a job that was killed
            shutil.rmtree(unfinished)
        with display.progress("Preparing the data") as report:
            return preparation.pack(folders[0], report)

    def keep(self, is_resumable: bool) -> None:
        """At the end of a run. Without a checkpoint it cannot be extended, and keeps nothing."""
        kept = self._output.path / _KEPT
        for name in (_ROWS, REFERENCE):
            working = self.places_of(name)[0]
            if working.exists() or not is_resumable:
                shutil.rmtree(kept / name, ignore_errors=True)
            if working.exists() and is_resumable:
                kept.mkdir(exist_ok=True)
                working.rename(kept / name)
        if kept.is_dir() and not any(kept.iterdir()):
            kept.rmdir()
