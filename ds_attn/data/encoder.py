"""One record becomes the pieces that are packed: documents, or pairs, which stay together."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ds_attn.data.chat.messages import KNOWN_ROLES, Chat
from ds_attn.data.columns import Cells, Columns
from ds_attn.data.documents import PAIR_CELL, Documents, SplitText, cells_of, cut_to_fit, is_tree
from ds_attn.data.examples import Instruction, Pair, Single, Skipped, Text, Tokens, read_pair, read_single
from ds_attn.data.formats.record import Record
from ds_attn.data.paths import TokenPath, chat_paths, given_paths, text_path
from ds_attn.data.tokens import TokenArray, Tokenizer
from ds_attn.errors import UsageError

REFUSED = "bad rows skipped"
_REFUSALS_KEPT = 3


@dataclass(frozen=True)
class Recipe:
    """With the tokenizer, all that decides what becomes of a record."""

    seq_len: int
    vocab_size: int  # the model's, which may lack some of the tokenizer's tokens
    pairs: bool = False
    trees: bool = True
    columns: dict[str, str] = field(default_factory=dict)  # the files' names, by ours
    skip_bad_rows: bool = False
    media_tokens: tuple[int, ...] = ()  # stand for images or sound


class Encoded(NamedTuple):
    place: str
    pieces: Iterable[bytes]  # of cells; none if no label fits in a row
    documents: int
    length: int  # the row that it would need to lose nothing


@dataclass
class Findings:
    """What users should know of their records."""

    notes: Counter[str] = field(default_factory=Counter)  # each follows its count
    unused: Counter[str] = field(default_factory=Counter)  # in how many records each column is
    refusals: list[str] = field(default_factory=list)  # the first few
    turn_ends: list[int] = field(default_factory=list)  # the tokens at which answers end
    plain_markers: list[str] = field(default_factory=list)  # and the markers that are no token
    trees: int = 0

    def add(self, other: "Findings") -> None:
        self.notes.update(other.notes)
        self.unused.update(other.unused)
        self.refusals = (self.refusals + other.refusals)[:_REFUSALS_KEPT]
        self.turn_ends = sorted({*self.turn_ends, *other.turn_ends})
        self.plain_markers = sorted({*self.plain_markers, *other.plain_markers})
        self.trees += other.trees


class Encoder:
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self.tokenizer, self.recipe = tokenizer, recipe
        self.columns = Columns(recipe.columns, recipe.pairs)
        self._checks_all_tokens = tokenizer.size > recipe.vocab_size or bool(recipe.media_tokens)
        self._findings = Findings()

    def encode(self, records: Sequence[Record]) -> tuple[list[Encoded], Findings]:
        """Leaves out the records that are skipped."""
        results, findings = [], Findings()
        self._findings = findings
        for record in records:
            try:
                if encoded := self._encode(record):
                    results.append(encoded)
            except (UsageError, UnicodeEncodeError) as error:
                refusal = f"{record.place}: {_cause(error)}"
                if not self.recipe.skip_bad_rows:
                    raise UsageError(
                        f"{refusal}\nWith --skip-bad-rows such rows are skipped and counted"
                    ) from None
                findings.add(Findings(Counter([REFUSED]), refusals=[refusal]))
        return results, findings

    def _encode(self, record: Record) -> Encoded | None:
        cells = Cells(record.cells, self.columns)
        example = (read_pair if self.recipe.pairs else read_single)(cells, self.columns)
        if isinstance(example, Skipped):
            self._findings.notes[example.what] += 1
            return None
        pieces = self._pair(example) if isinstance(example, Pair) else self._single(example)
        self._findings.unused.update(cells.unused)
        return Encoded(record.place, *pieces)

    def _single(self, example: Single) -> tuple[Iterable[bytes], int, int]:
        seq_len, notes = self.recipe.seq_len, self._findings.notes
        groups, whole = self._paths(example)
        length = max((len(path.tokens) for paths in groups for path in paths), default=0)
        if _is_running_text(example) and length > 1:
            ((path,),) = groups
            if length <= seq_len:
                return [cells_of(path).tobytes()], 1, length
            notes["documents split"] += 1
            return SplitText(path.tokens, seq_len), 1, length

        pieces = []
        for paths in groups:
            documents = Documents(seq_len, self.recipe.trees)
            for path in cut_to_fit(paths, seq_len):
                documents.add(path)
            # A chat that is one line keeps the template's whole text, as earlier releases packed it.
            if whole is not None and documents.is_one_line_within(whole):
                documents.add(TokenPath.of(whole[:seq_len], seq_len))
            pieces += documents.cells()
        self._findings.trees += sum(map(is_tree, pieces))
        if not pieces:
            notes[f"documents dropped, with no label in {seq_len} tokens"] += 1
        elif length > seq_len:
            notes["documents cut at the end"] += 1
        if whole is not None and length > seq_len:  # the answers beyond the row were never written
            length = max(length, len(whole))
        return [piece.tobytes() for piece in pieces], len(pieces), length

    def _pair(self, pair: Pair) -> tuple[Iterable[bytes], int, int]:
        seq_len, documents = self.recipe.seq_len, Documents(math.inf, self.recipe.trees, PAIR_CELL)
        for is_rejected, example in enumerate((pair.chosen, pair.rejected)):
            (paths,), _ = self._paths(example)
            for path in paths:
                if not path.learnt.any():
                    raise UsageError("an answer has no token that follows another, so it has no probability")
                documents.add(path)["rejected"] = is_rejected
        cells = np.concatenate(documents.cells(), dtype=PAIR_CELL)
        if len(cells) > seq_len:
            self._findings.notes[f"pairs skipped, which do not fit in {seq_len} tokens"] += 1
            return [], 0, len(cells)
        self._findings.trees += is_tree(cells)
        return [cells.tobytes()], 1, len(cells)

    def _paths(self, example: Single) -> tuple[list[list[TokenPath]], TokenArray | None]:
        """The paths, in groups that may share tokens; and for a chat, its whole text."""
        whole = None
        if isinstance(example, Instruction):
            example = example.chat if self.tokenizer.template or example.chat.tools else example.as_text()
        if isinstance(example, Tokens):
            groups = given_paths(example)
        elif isinstance(example, Text):
            groups = [[text_path(example, self.tokenizer)]]
        else:
            answers, whole = self._chat(example)
            groups = [answers]
        if self._checks_all_tokens or isinstance(example, Tokens):
            for path in itertools.chain.from_iterable(groups):
                self._check_tokens(path.tokens)
            if whole is not None:
                self._check_tokens(whole)
        return groups, whole

    def _chat(self, chat: Chat) -> tuple[list[TokenPath], TokenArray]:
        if not (template := self.tokenizer.template):
            raise UsageError(
                "this row is a chat, and the model's tokenizer has no chat template. "
                "Pass --chat-template FILE, or a --model that is tuned on instructions"
            )
        if not chat.answers:
            raise UsageError('all answers on one side of this pair have "weight": 0')
        paths = chat_paths(chat, self.tokenizer, template, self.recipe.seq_len)
        ends = [int(path.tokens[-1]) for path in paths.answers if not paths.plain_marker]
        self._findings.add(
            Findings(
                unused=Counter(template.unread(chat)),
                turn_ends=[token for token in ends if token in self.tokenizer.markers],
                plain_markers=[paths.plain_marker] if paths.plain_marker else [],
            )
        )
        if chat.messages[-1]["role"] != "assistant":
            self._findings.notes["chats end in messages that no answer follows"] += 1
        # An answer under another name, such as "bot", would otherwise go unlearnt in silence.
        for role in sorted({message["role"] for message in chat.messages} - KNOWN_ROLES):
            self._findings.notes[f"chats have the role {role!r:.30}, which is context only"] += 1
        return paths.answers, paths.whole

    def _check_tokens(self, tokens: TokenArray) -> None:
        size = self.recipe.vocab_size
        if tokens.min() < 0 or int(tokens.max()) >= size:
            outside = tokens.min() if tokens.min() < 0 else tokens.max()
            raise UsageError(f"this row holds token {outside}, and the model has only {size} tokens")
        if len(media := tokens[np.isin(tokens, self.recipe.media_tokens)]):
            raise UsageError(f"token {media[0]} stands for an image or a sound, and only text can be learnt")


def _is_running_text(example: Single) -> bool:
    """Only such text can be split. The later pieces of an answer would lack its prompt."""
    if isinstance(example, Tokens):
        return example.positions is None and bool(example.learnt[1:].all())
    return isinstance(example, Text) and example.prompt is None


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"the text holds half of a surrogate pair, {error.object[error.start]!a}"
    return str(error)
