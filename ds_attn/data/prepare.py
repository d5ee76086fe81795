"""One pass over all records, before training: every fault surfaces here, and the rows go to disk."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ds_attn.data.documents import CELL, PAIR_CELL
from ds_attn.data.encoder import Encoded, Encoder, Findings
from ds_attn.data.formats.record import Reading, Record
from ds_attn.data.packed import PARTS, PackedData, Summary
from ds_attn.data.packing import RowWriter
from ds_attn.data.sources import Source
from ds_attn.data.workers import in_order
from ds_attn.errors import UsageError

# Raise this when a change gives the same records other rows. Stored rows are then made anew, and a run from
# before the change may resume on them.
LABELLING_VERSION = 2
MOST_HELD_OUT = 1000
_RECORDS_PER_TASK = 1024
_CHARACTERS_PER_TASK = 1 << 17
_RANKS = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}

Watcher = Callable[[Encoded, bool], None]  # is told each example, and whether it is held out
Reporter = Callable[[float, str], None]  # is told the share that is done, and a few words


def _unwatched(example: Encoded, is_held_out: bool) -> None:
    pass


class _Task(NamedTuple):
    source: int
    records: list[tuple[Any, ...]]  # plain tuples, which pickle several times as fast as `Record`s
    share_read: float


@dataclass
class Preparation:
    """Without `held_out` sources, `held_out_share` of the examples is taken, at even intervals."""

    sources: Sequence[Source]
    held_out: Sequence[Source]
    held_out_share: float
    reading: Reading
    encoder: Encoder
    workers: int = 1

    def key(self) -> str:
        """Equal keys give equal rows."""
        sources = [
            [(s.weight, [p.stamp for p in s.parts]) for s in some] for some in (self.sources, self.held_out)
        ]
        settings = [self.held_out_share, vars(self.reading), vars(self.encoder.recipe)]
        ingredients = [LABELLING_VERSION, sources, settings, self.encoder.tokenizer.identity]
        return hashlib.sha256(json.dumps(ingredients, default=sorted).encode()).hexdigest()

    def pack(self, folder: Path, report: Reporter, watch: Watcher = _unwatched) -> PackedData:
        """Replaces `folder`, but only when all is written."""
        key, staging = self.key(), folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}")
        try:
            staging.mkdir(parents=True)
            with contextlib.ExitStack() as stack:
                files = [stack.enter_context((staging / part).open("wb")) for part in PARTS]
                summary = self.run([file.write for file in files], report, watch)
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
            PackedData(staging, key, summary).write_index()
            if not PackedData.load(folder, key):  # another job may have been quicker, and be reading them
                shutil.rmtree(folder, ignore_errors=True)
                staging.rename(folder)
        except OSError as error:
            raise UsageError(f"The packed rows could not be written in {folder}: {error.strerror}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return PackedData(folder, key, summary)

    def run(
        self, write: Sequence[Callable[[bytes], object]], report: Reporter, watch: Watcher = _unwatched
    ) -> Summary:
        """Gives the bytes of each row to the function of its part in `write`."""
        recipe, findings, lengths = self.encoder.recipe, Findings(), Counter[int]()
        train, kept = (RowWriter(part, recipe.seq_len, PAIR_CELL if recipe.pairs else CELL) for part in write)
        share = 0.0 if self.held_out else self.held_out_share
        weights = [Fraction(str(source.weight)) for source in (*self.held_out, *self.sources)]
        seen, tokens, kept_count, trained = 0, 0, 0, Counter[int]()

        results = in_order(self._encode, self._tasks(), self.workers)
        with contextlib.closing(results):
            for (source, _, share_read), examples, found in results:
                findings.add(found)
                is_given, weight = source < len(self.held_out), weights[source].as_integer_ratio()
                for example in examples:
                    lengths[example.length] += 1
                    tokens += example.length
                    seen += not is_given
                    is_kept = is_given or (kept_count < MOST_HELD_OUT and kept_count + 1 <= seen * share)
                    copies = 1 if is_kept else _copies(weight, trained[source])
                    kept_count += is_kept
                    trained[source] += not is_kept
                    if copies:
                        (kept if is_kept else train).add(example.pieces, example.documents, copies)
                    for _ in range(copies):
                        watch(example, is_kept)
                report(share_read, f"{lengths.total():,} rows, {tokens:,} tokens")

        summary = Summary(
            recipe.seq_len, recipe.pairs, train.finish(), kept.finish(), findings, _spread(lengths)
        )
        if not summary.train.rows:
            raise UsageError(_why_nothing(summary))
        return summary

    def _encode(self, task: _Task) -> tuple[_Task, list[Encoded], Findings]:
        return task._replace(records=[]), *self.encoder.encode(list(map(Record._make, task.records)))

    def _tasks(self) -> Iterator[_Task]:
        sources = [*self.held_out, *self.sources]
        total, done = sum(part.size for source in sources for part in source.parts) or 1, 0
        for number, source in enumerate(sources):
            for part in source.parts:
                records: list[tuple[Any, ...]] = []
                size, share = 0, None
                try:
                    for record, share in part.read(self.reading):
                        records.append(tuple(record))
                        size += record.size
                        if size >= _CHARACTERS_PER_TASK or len(records) == _RECORDS_PER_TASK:
                            yield _Task(number, records, (done + share * part.size) / total)
                            records, size = [], 0
                except UsageError:
                    yield _Task(number, records, done / total)  # a fault in one of these comes first
                    raise
                if share is None:
                    raise UsageError(f"{part.name} holds no rows")
                done += part.size
                yield _Task(number, records, done / total)


def _copies(weight: tuple[int, int], earlier: int) -> int:
    """Spreads the fraction evenly: the first `n` examples of a source have `ceil(n * weight)` copies."""
    over, under = weight
    return (-earlier * over) // under - (-(earlier + 1) * over) // under


def _spread(lengths: Counter[int]) -> dict[str, int]:
    ordered = sorted(lengths)
    reached = np.cumsum([lengths[length] for length in ordered])
    ranks = _RANKS.items() if ordered else ()
    return {name: ordered[np.searchsorted(reached, rank * reached[-1])] for name, rank in ranks}


def _why_nothing(summary: Summary) -> str:
    findings = summary.findings
    notes = "; ".join(f"{count:,} {what}" for what, count in findings.notes.items())
    if (shortest := summary.lengths.get("shortest", 0)) > summary.seq_len:
        lengths = f"Documents have {shortest:,} to {summary.lengths['longest']:,} tokens."
        return f"Nothing to learn fits in {summary.seq_len} tokens: raise --seq-len ({notes}). {lengths}"
    return "\n".join([f"The data holds no text to learn ({notes or 'all is held out'})", *findings.refusals])
