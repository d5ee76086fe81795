"""NCCL ranks that share one GPU, on the CUDA backend, against one plain fp32 process on the CPU."""

import functools

import pytest

from tests.decoder_runs import CHECKPOINTING, DECODER, MANY_DOCUMENTS, decoder, documents, mask_embedding_rows
from tests.runs import assert_exact

pytestmark = [pytest.mark.gpu, pytest.mark.distributed]

ON_GPU = DECODER.but(
    specs=decoder(256, 4, 2, tie_embeddings=True),
    batch=functools.partial(documents, lengths=(130, 77, 200)),
    after=mask_embedding_rows,
    clip=0.1,
    accumulation=3,
    interval=1,
    precision="bf16",
    gpu=True,
)
CUDA = {"backend": "cuda"}


def test_two_stages_and_two_replicas_under_zero3():
    assert_exact(ON_GPU.but(replicas=2, zero=3, config={"ds_attn": CUDA}))


def test_two_stages_and_two_model_ranks_with_partitioned_activations_in_host_memory():
    section = CHECKPOINTING["partitioned"]["config"]["activation_checkpointing"]
    section = section | {"cpu_checkpointing": True, "contiguous_memory_optimization": True}
    config = {"activation_checkpointing": section, "ds_attn": CUDA | {"keep_attention": True}}
    assert_exact(ON_GPU.but(model_ranks=2, zero=1, config=config))


@pytest.mark.parametrize(("zero", "offload"), [(0, False), (2, True)])
def test_fp16_with_loss_scaling(zero, offload):
    assert_exact(ON_GPU.but(precision="fp16", zero=zero, offload=offload, config={"ds_attn": CUDA}))


def test_5000_one_token_documents_at_32_heads_of_128_under_zero3():
    run = MANY_DOCUMENTS.but(specs=decoder(32, 32, 32, head_dim=128), precision="bf16", gpu=True)
    assert_exact(run.but(config={"ds_attn": CUDA}))
