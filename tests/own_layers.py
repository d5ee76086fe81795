"""A small model of plain torch layers, as a user would write it: nothing in it knows of ds_attn."""

import functools

import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from torch import nn

from tests.runs import Run

VOCABULARY, WIDTH = 11, 7  # odd, so that ZeRO has to pad and to cut rows


def on_first(function, inputs):
    """Apply a function to a tensor, or to the first entry of a tuple."""
    return (function(inputs[0]), *inputs[1:]) if isinstance(inputs, tuple) else function(inputs)


class Embed(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, WIDTH)

    def forward(self, inputs):
        return on_first(super().forward, inputs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def update(self, hidden):
        return self.down(torch.tanh(self.up(hidden))) / 2

    def forward(self, inputs):
        return on_first(lambda hidden: hidden + self.update(hidden), inputs)


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, VOCABULARY)

    def forward(self, inputs):
        return super().forward(inputs[0] if isinstance(inputs, tuple) else inputs)


def tied_head(embed, inputs):
    return F.linear(inputs[0] if isinstance(inputs, tuple) else inputs, embed.weight)


def specs(*middle, tied=False):
    """The embedding, the given layers (classes, or functions of one value) and the head."""
    layers = [LayerSpec(layer) if isinstance(layer, type) else layer for layer in middle or [Block] * 4]
    if tied:
        return [TiedLayerSpec("embed", Embed), *layers, TiedLayerSpec("embed", Embed, forward_fn=tied_head)]
    return [LayerSpec(Embed), *layers, LayerSpec(Head)]


def model_of(*middle, tied=False):
    return functools.partial(specs, *middle, tied=tied)


def tokens(index, lengths=(6,), rows=2):
    generator = torch.Generator().manual_seed(index)
    ids, labels = torch.randint(VOCABULARY, (2, rows, lengths[index % len(lengths)]), generator=generator)
    return ids, labels


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def freeze(*prefixes):
    return functools.partial(_freeze, prefixes)


def _freeze(prefixes, model):
    for name, parameter in model.named_parameters():
        if name.startswith(prefixes):
            parameter.requires_grad_(False)


BASIC = Run(specs, tokens, cross_entropy, lr=0.25)
TIED = BASIC.but(specs=model_of(tied=True))
