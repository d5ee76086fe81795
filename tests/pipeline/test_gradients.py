"""The optimizer step of a pipeline: ZeRO stages, tied weights, clipping, precision and frozen layers."""

import functools

import pytest
import torch
from deepspeed.pipe import TiedLayerSpec
from torch import nn

from tests.own_layers import BASIC, TIED, WIDTH, Block, Embed, Head, freeze, model_of, on_first, tokens
from tests.runs import assert_exact, build, error_of, start, train, train_step, whole_weights
from tests.sgd import difference

pytestmark = pytest.mark.distributed

CHANGING = functools.partial(tokens, lengths=(17, 64, 33, 128))
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_tied_clipped_and_changing_shapes(zero, precision):
    assert_exact(TIED.but(batch=CHANGING, replicas=2, zero=zero, precision=precision, clip=0.1))


@pytest.mark.parametrize(
    ("zero", "precision"), [(1, "bf16"), (2, "fp32"), (2, "fp16"), (3, "fp32"), (3, "bf16")]
)
def test_optimizer_offload(zero, precision):
    assert_exact(TIED.but(replicas=2, zero=zero, precision=precision, clip=0.1, offload=True, accumulation=3))


@pytest.mark.parametrize(
    ("zero", "precision", "replicas"), [(1, "fp16", 1), (1, "bf16", 2), (2, "bf16", 2), (3, "fp16", 2)]
)
def test_tied_weights_with_fp32_accumulation(zero, precision, replicas):
    assert_exact(TIED.but(replicas=replicas, zero=zero, precision=precision, config=FP32_SUMS))


@pytest.mark.parametrize(("accumulation", "zero"), [(1, 3), (2, 1), (3, 2), (8, 3)])
def test_accumulation_steps(accumulation, zero):
    assert_exact(TIED.but(stages=3, zero=zero, accumulation=accumulation))
