"""Run the trainer on forked ranks, and make the small models and files that it reads."""

import argparse
import contextlib
import io
import json
from typing import NamedTuple

import safetensors.torch
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401

import ds_attn.pipeline.engine
import ds_attn.startup.initialize  # noqa: F401
from ds_attn.data.corpus import builtin_texts
from ds_attn.data.tokens import ByteTokenizer
from ds_attn.errors import UsageError
from ds_attn.train import arguments
from ds_attn.train.loop import train
from ds_attn.train.metrics import read_metrics
from tests.ranks import run_ranks

with contextlib.suppress(ImportError):  # slow imports are paid once, before the ranks fork
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401

SMALL_BATCH = ["--seq-len", 32, "--micro-batch-size", 2, "--accumulation-steps", 2]
TINY = ["--hidden-size", 16, "--heads", 2, "--layers", 2, *SMALL_BATCH]


class Outcome(NamedTuple):
    status: int
    output: str


def parse(*flags):
    parser = argparse.ArgumentParser()
    arguments.add_arguments(parser)
    args = parser.parse_args([str(flag) for flag in flags])
    arguments.check_arguments(args)
    return args


def train_on(ranks, *flags, fault=None, status=0):
    """Returns what the first rank printed, with its error. Each rank calls `fault()` first."""
    outcomes = run_ranks(ranks, _train, parse(*flags), fault)
    assert [outcome.status for outcome in outcomes] == [status] * ranks, outcomes
    return outcomes[0].output


def _train(args, fault):
    if fault:
        fault()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = train(args)
        except UsageError as error:
            print(error)
            status = 1
    return Outcome(status, output.getvalue())


def write_data(path, documents=40, characters=60):
    texts = [text[:characters] for text in builtin_texts()][:documents]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_config(path, **sections):
    path.write_text(json.dumps({"pipeline": {"stages": 2}} | sections))
    return path


def write_model(folder, tied=False):
    """A random Llama whose tokens are bytes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=tied, **sizes)).save_pretrained(folder)
    ByteTokenizer().save(folder)
    return folder


def metric(output, name):
    """By step."""
    return {
        record["step"]: record[name] for record in read_metrics(output / "metrics.jsonl") if name in record
    }


def weights(folder, name="model"):
    return safetensors.torch.load_file(folder / f"{name}.safetensors")


def assert_same_weights(one, other, name="model"):
    torch.testing.assert_close(weights(one, name), weights(other, name), rtol=0, atol=0)


def checkpoint_names(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def transformers_loss(model, tokenizer, texts):
    """The mean over all tokens, with each text on its own."""
    total = count = 0
    for text in texts:
        tokens = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
        with torch.no_grad():
            total += model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
        count += tokens.numel() - 1
    return total / count


def texts_of(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]
