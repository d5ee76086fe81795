import itertools
from collections import Counter

import numpy as np
import pytest

from ds_attn.data import packing
from ds_attn.data.batches import Batch, BatchShape, in_steps, training_order
from ds_attn.data.corpus import builtin_texts
from ds_attn.data.packed import PackedData
from ds_attn.errors import UsageError
from tests.data.samples import encoder_of, preparation_of, quiet, write_rows


def pack(folder, rows, seq_len, pairs=False, **options):
    path = write_rows(folder / "data.jsonl", [{"text": row} if isinstance(row, str) else row for row in rows])
    return preparation_of([path], encoder_of(seq_len=seq_len, pairs=pairs), **options).pack(
        folder / "rows", quiet
    )


def texts(count, longest):
    """Each is its own number repeated, so that a label from another document would show."""
    lengths = np.random.default_rng(0).integers(1, longest, count)
    return [chr(33 + index % 90) * length for index, length in enumerate(lengths)]


@pytest.mark.parametrize("seq_len", [2, 16, 64])
def test_every_token_is_learnt_once_and_from_its_own_document(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr(packing, "_WINDOW_TOKENS", 0)
    documents = texts(300, 100)
    data = pack(tmp_path, documents, seq_len)
    rows = data.rows("train")
    labelled = rows[rows["label"] != -100]
    wanted = Counter(pair for text in documents for pair in itertools.pairwise(text.encode() + b"\0"))
    assert Counter(zip(labelled["token"].tolist(), labelled["label"].tolist(), strict=True)) == wanted
    continues = np.diff(rows["position"], append=-5) == 1
    assert np.array_equal(rows["label"] != -100, continues)
    assert data.summary.findings.notes["documents split"] == sum(
        len(text) + 1 > seq_len for text in documents
    )
    assert data.summary.train.labels == len(labelled)
    assert PackedData.load(data.folder, data.key) == data


def test_an_answer_is_cut_and_a_prompt_that_fills_the_row_is_dropped(tmp_path):
    rows = [{"prompt": "q:", "completion": "answer"}, {"prompt": "a long prompt", "completion": "a"}, ""]
    data = pack(tmp_path, rows, 5)
    assert data.rows("train")["label"].tolist() == [[-100, *b"ans", -100]]
    counts, lengths = data.summary.describe()
    assert all(note in counts for note in ("1 documents cut", "1 documents dropped", "1 empty rows"))
    assert lengths == "Lengths in tokens: shortest 9, median 9, 90% 15, 99% 15, longest 15"
    with pytest.raises(UsageError, match="raise --seq-len"):
        pack(tmp_path, rows[1:], 5)


def test_the_builtin_corpus_is_english_that_packs_tightly(tmp_path):
    documents = list(builtin_texts())
    assert Counter(" ".join(documents).split()).most_common(1)[0][0] == "the"
    data = pack(tmp_path, documents, 256, share=0.05).summary
    assert data.train.tokens > 150_000
    assert data.train.tokens > 0.98 * data.train.rows * 256
    assert data.held_out.documents == len(documents) // 20


def test_the_order_of_rows_depends_on_neither_topology_nor_restart(tmp_path):
    rows = pack(tmp_path, [f"row {number}" for number in range(10)], 6).rows("train")

    def taken(shape, steps, start=0):
        order = itertools.islice(training_order(len(rows), shape.rows, 3, start), steps)
        return [
            row.tolist() for step in order for (tokens, _), _ in Batch(rows, step, shape) for row in tokens
        ]

    whole = taken(BatchShape(1, 1, 1, 0), 24)
    assert sorted(whole[:10]) == sorted(whole[10:20]) == sorted(rows["token"].tolist())
    assert whole[:10] != whole[10:20]
    halves = [taken(BatchShape(2, 3, 2, rank), 1, start=12) for rank in (0, 1)]
    assert sorted(halves[0] + halves[1]) == sorted(whole[12:])


def test_evaluation_sees_each_label_once(tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"text": text} for text in texts(9, 15)])
    data = pack(tmp_path, ["train"], 16, held_out=[held_out])
    rows, shapes = data.rows("held_out"), [BatchShape(2, 2, 2, rank) for rank in (0, 1)]
    batches = [Batch(rows, step, shape) for shape in shapes for step in in_steps(np.arange(len(rows)), shape)]
    seen = sum(int((labels != -100).sum()) for batch in batches for _, labels in batch)
    assert seen == data.summary.held_out.labels == sum(map(len, texts(9, 15)))


def test_a_micro_batch_numbers_the_answers_of_its_whole_pairs(tmp_path):
    pairs = [{"prompt": "p" * n, "chosen": chr(65 + n) * n, "rejected": chr(97 + n) * 2} for n in range(1, 9)]
    rows = pack(tmp_path, pairs, 30, pairs=True).rows("train")
    batch = Batch(rows, np.arange(len(rows)), BatchShape(2, 4, 1, 0), np.zeros(rows.shape, np.float32))
    found = []
    for _, (labels, answers, _) in batch:
        words = [bytes(labels[answers == n].tolist())[:-1].decode() for n in range(answers.max() + 1)]
        found += zip(words[::2], words[1::2], strict=True)
    assert sorted(found) == [(pair["chosen"], pair["rejected"]) for pair in pairs]
    assert batch.count == len(pairs)
