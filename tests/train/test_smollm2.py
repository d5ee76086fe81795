"""A real model on real text."""

import re

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_attn.data.corpus import builtin_texts
from tests.train.runs import metric, texts_of, train_on, transformers_loss, write_data

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.distributed
def test_fine_tuning_starts_at_transformers_loss_lowers_it_and_generates(tmp_path, out):
    try:
        huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    lines = write_data(tmp_path / "all.jsonl", documents=60, characters=200).read_text().splitlines(True)
    data, held_out = tmp_path / "data.jsonl", tmp_path / "held_out.jsonl"
    held_out.write_text("".join(lines[4::10]))
    data.write_text("".join(line for line in lines if line not in lines[4::10]))

    flags = ["--model", NAME, "--data", data, "--eval-data", held_out, "--output", out, "--stages", 2]
    flags += ["--seq-len", 128, "--accumulation-steps", 2, "--learning-rate", 1e-4]
    train_on(2, *flags, "--steps", 5, "--keep-checkpoints", 0)

    losses = metric(out, "held_out_loss")
    original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert losses[0] == pytest.approx(transformers_loss(original, tokenizer, texts_of(held_out)), rel=1e-5)
    assert losses[5] < losses[0] - 0.05

    tuned = AutoModelForCausalLM.from_pretrained(out)
    assert losses[5] == pytest.approx(transformers_loss(tuned, tokenizer, texts_of(held_out)), rel=1e-5)
    tokens = tuned.generate(**tokenizer("A function is", return_tensors="pt"), max_new_tokens=12)
    words = set(re.findall(r"\w+", tokenizer.decode(tokens[0, -12:])))
    english = set(re.findall(r"\w+", " ".join(builtin_texts())))
    assert len(words & english) >= 6, words
