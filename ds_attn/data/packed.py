"""Packed rows as files in a folder, and what to tell users about them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from ds_attn.data.documents import CELL, PAIR_CELL
from ds_attn.data.encoder import Findings
from ds_attn.data.packing import Counts

PARTS = ("train", "held_out")
INDEX = "rows.json"


@dataclass
class Summary:
    seq_len: int
    pairs: bool
    train: Counts
    held_out: Counts
    findings: Findings
    lengths: dict[str, int]  # the row that an example needs, at some ranks among them

    @property
    def cell(self) -> np.dtype:
        return PAIR_CELL if self.pairs else CELL

    def describe(self) -> list[str]:
        train, findings, unit = self.train, self.findings, "pairs" if self.pairs else "documents"
        padding = 1 - train.tokens / (train.rows * self.seq_len)
        notes = {"trees": findings.trees} | findings.notes
        lines = [
            f"Data: {train.documents:,} {unit}, {train.tokens:,} tokens ({train.labels:,} labelled) in "
            f"{train.rows:,} rows of {self.seq_len} with {padding:.1%} padding; "
            f"{self.held_out.documents:,} {unit} held out"
            + "".join(f"; {count:,} {what}" for what, count in notes.items() if count),
            "Lengths in tokens: " + ", ".join(f"{rank} {length:,}" for rank, length in self.lengths.items()),
        ]
        if findings.unused:
            columns = (f"{name} in {count:,} rows" for name, count in sorted(findings.unused.items()))
            lines.append(f"Columns not used: {', '.join(columns)}")
        lines += [f"Skipped {refusal}" for refusal in findings.refusals]
        return lines + [
            f"Answers end in {marker}, which is learnt as plain text, since the tokenizer has no such token. "
            f"`generate` will not stop there unless you pass --new-tokens '{marker}'"
            for marker in findings.plain_markers
        ]


@dataclass
class PackedData:
    folder: Path
    key: str  # of all that the rows were made from
    summary: Summary

    @classmethod
    def load(cls, folder: Path, key: str) -> "PackedData | None":
        """None unless the folder holds these rows, whole."""
        try:
            fields = json.loads((folder / INDEX).read_text())
            if fields.pop("key") != key:
                return None
            summary = TypeAdapter(Summary).validate_python(fields)
            sizes = [(folder / part).stat().st_size for part in PARTS]
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            return None
        row_bytes = summary.seq_len * summary.cell.itemsize
        is_whole = sizes == [summary.train.rows * row_bytes, summary.held_out.rows * row_bytes]
        return cls(folder, key, summary) if is_whole else None

    def write_index(self) -> None:
        (self.folder / INDEX).write_text(json.dumps(vars(self.summary) | {"key": self.key}, default=vars))

    def rows(self, part: str) -> np.ndarray:
        """The `[rows, seq_len]` cells of one of the `PARTS`, mapped into memory."""
        shape, cell = (getattr(self.summary, part).rows, self.summary.seq_len), self.summary.cell
        return np.memmap(self.folder / part, cell, "r", shape=shape) if shape[0] else np.empty(shape, cell)
