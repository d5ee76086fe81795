import random

import pytest
import transformers

from ds_attn.data import long_text
from ds_attn.data.corpus import builtin_texts
from ds_attn.data.tokens import ByteTokenizer, PretrainedTokenizer
from ds_attn.errors import UsageError
from tests.data.samples import CHATML, MARKERS, encode, shown, tokenizer_of, write_tokenizer

HABITS = [{}, {"begins": True}, {"own_space": True, "begins": True}]


def test_transformers_reads_the_byte_tokenizer_as_we_do(tmp_path):
    ByteTokenizer().save(tmp_path)
    for row in ({"text": "A café,\n 😀."}, {"prompt": "prompt é", "completion": "é b"}):
        assert encode(row)[0] == encode(row, PretrainedTokenizer(str(tmp_path)))[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(tokenizer.encode("A café,\n 😀.")) == "A café,\n 😀."


@pytest.mark.parametrize("text", ["hi", "<s>hi", "hi</s>", "<s>hi</s>"])
def test_a_text_has_one_token_that_begins_it_and_one_that_ends_it(text):
    assert shown({"text": text}, tokenizer=tokenizer_of(begins=True)) == ["<s>⟦hi</s>⟧"]
    assert shown({"prompt": "<s>q:", "completion": "hi"}, tokenizer=tokenizer_of(begins=True)) == [
        "<s>q:⟦hi</s>⟧"
    ]


@pytest.mark.parametrize("habits", HABITS)
@pytest.mark.parametrize(
    ("prompt", "completion"), [("Answer: ", "hi"), ("Answer:", " hi"), ("10", "00"), ("b ", "\nb")]
)
def test_a_prompt_has_the_tokens_that_it_has_at_inference(tmp_path, habits, prompt, completion):
    theirs = transformers.AutoTokenizer.from_pretrained(write_tokenizer(tmp_path, **habits))
    (document,), _ = encode({"prompt": prompt, "completion": completion}, tokenizer_of(**habits))
    tokens, own = document["input_ids"], theirs.encode(prompt)
    assert tokens[: len(own)] == own
    assert document["labels"] == [-100] * len(own) + tokens[len(own) :]
    assert theirs.decode(tokens[len(own) :]) == f"{completion}</s>"


@pytest.mark.parametrize("habits", HABITS)
def test_a_text_has_the_same_tokens_in_windows_and_in_sections(monkeypatch, habits):
    monkeypatch.setattr(long_text, "WINDOW", 400)
    monkeypatch.setattr(long_text, "_MARGIN", 70)
    tokenizer, draws = tokenizer_of(CHATML, **habits), random.Random(0)
    prose = [text[:200] for text in builtin_texts()][:30]
    stuff = [*prose, *MARKERS * 4, "0" * 1001, "a" * 999, " " * 500, "😀" * 300, "\n"]
    for _ in range(10):
        text = "".join(draws.choices(stuff, k=25))
        whole = tokenizer.encode(text).tolist()
        assert long_text.tokens_of_long_text(tokenizer._backend, text).tolist() == whole
        sections = tokenizer.sections(text)
        assert [token for section in sections for token in tokenizer.encode(section)] == whole
    assert len(tokenizer.sections("<|im_start|>a<|im_end|>")) > 1


def test_a_long_line_reaches_the_tokenizer_only_in_windows(monkeypatch):
    tokenizer, lengths = PretrainedTokenizer(tokenizer_of()._tokenizer.name_or_path), []
    backend = tokenizer._backend

    class Watched:
        def encode(self, text, **options):
            lengths.append(len(text))
            return backend.encode(text, **options)

    monkeypatch.setattr(tokenizer, "_backend", Watched())
    assert len(tokenizer.encode("a" * 300_000)) == 150_000
    assert max(lengths) == long_text.WINDOW and sum(lengths) < 400_000


@pytest.mark.parametrize("config", ["LlamaConfig", "Qwen2Config"])
def test_a_model_without_tokenizer_files_is_refused(tmp_path, config):
    getattr(transformers, config)().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="has no tokenizer files"):
        PretrainedTokenizer(str(tmp_path))
