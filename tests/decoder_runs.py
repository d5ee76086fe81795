"""Runs of our own decoder on packed documents, for the engine's tests."""

import functools

import torch

from ds_attn.pipeline import causal_lm_loss, decoder_specs
from tests.nn.naive import packed_batch
from tests.runs import Run

VOCABULARY = 37
MASKED_ROWS = 20
CHECKPOINTING = {
    "none": {},
    "reentrant": {"interval": 1, "config": {"pipeline": {"use_reentrant": True}}},
    "non-reentrant": {"interval": 2, "config": {"pipeline": {"use_reentrant": False}}},
    "partitioned": {
        "interval": 1,
        "config": {
            "activation_checkpointing": {"partition_activations": True},
            "ds_attn": {"keep_attention": True},
        },
    },
}


def decoder(hidden_size=32, num_heads=4, num_kv_heads=2, num_layers=2, **options):
    return functools.partial(
        decoder_specs,
        VOCABULARY,
        hidden_size,
        num_layers,
        num_heads,
        num_kv_heads,
        intermediate_size=64,
        **options,
    )


def documents(index, lengths=(17, 24, 33)):
    length = lengths[index % len(lengths)]
    rows = [length - 7, 1, 3], [index % 5 + 2, length - index % 5 - 2]
    return packed_batch(*rows, length=length, vocab_size=VOCABULARY, seed=index)


def mask_embedding_rows(model):
    """The hook with which people train new tokens only."""

    def mask(gradient):
        assert len(gradient) == VOCABULARY, "a hook must get the whole gradient"
        return gradient * (torch.arange(VOCABULARY, device=gradient.device) >= MASKED_ROWS)[:, None]

    for name, parameter in model.named_parameters():
        if name in ("0.weight", "tied_modules.embedding.weight"):
            parameter.register_hook(mask)


DECODER = Run(decoder(), documents, causal_lm_loss, lr=1.0)


def one_row(index, lengths):
    return packed_batch(lengths, length=sum(lengths), vocab_size=VOCABULARY, seed=index)


_ONE_STEP = DECODER.but(zero=3, interval=1, steps=1, accumulation=1)
MANY_DOCUMENTS = _ONE_STEP.but(
    stages=1, batch=functools.partial(one_row, lengths=[1] * 5000), after=mask_embedding_rows
)


def phi3_small(head_dim):
    """Its heads and its pattern, at a length past the 1,024 tokens up to which that is dense."""
    pattern = {"mode": "local_strided", "block": 64, "local_blocks": 16, "vertical_stride": 8}
    specs = decoder(32, 32, 8, head_dim=head_dim, scale=1 / head_dim, layers=[{"sparsity": pattern}, {}])
    return _ONE_STEP.but(specs=specs, batch=functools.partial(one_row, lengths=[1200]))
