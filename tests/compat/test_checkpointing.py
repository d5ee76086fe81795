"""The compatible interfaces under checkpointing: alone, inside FSDP, and under DeepSpeed's."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from ds_attn.compat.flash_attn import flash_attn_varlen_qkvpacked_func
from tests.compat.models import assert_same_gradients, gradients, loss_of, model_pair, tokens
from tests.oracle import documents_of, oracle
from tests.ranks import run_ranks

RANKS = 2
MODES = {"reentrant": CheckpointImpl.REENTRANT, "non_reentrant": CheckpointImpl.NO_REENTRANT}


class Block(nn.Module):
    def __init__(self, naive):
        super().__init__()
        self.qkv, self.naive = nn.Linear(16, 48), naive

    def forward(self, hidden, cu_seqlens):
        qkv = self.qkv(hidden).view(-1, 3, 2, 8)
        if self.naive:
            out, _ = oracle(*qkv.unbind(1), documents=documents_of(cu_seqlens.diff().tolist()), causal=True)
        else:
            out = flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 12, causal=True)
        return hidden + out.flatten(1)


class Blocks(nn.Module):
    def __init__(self, naive=False, call=lambda block, *inputs: block(*inputs)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks, self.call = (
            nn.Embedding(50, 16),
            nn.ModuleList([Block(naive), Block(naive)]),
            call,
        )

    def forward(self, ids, cu_seqlens):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = self.call(block, hidden, cu_seqlens)
        return hidden.sin().sum()


def blocks_loss(model, rank):
    return model(tokens(20, seed=rank), torch.tensor([0, 3 + rank, 8, 20], dtype=torch.int32))


def llama_loss(model, rank):
    return loss_of(model(tokens(2, 12, seed=rank), use_cache=True).logits)


def sgd_update(
    model, losses, read=lambda model: {n: p.detach().clone() for n, p in model.named_parameters()}
):
    """The change of each weight in one step on the mean of `losses(model)`."""
    before = read(model)
    torch.stack(losses(model)).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return {
        name.replace("_checkpoint_wrapped_module.", ""): x - before[name] for name, x in read(model).items()
    }


def one_process_update(model, loss):
    return sgd_update(model, lambda model: [loss(model, rank) for rank in range(RANKS)])


def fsdp_update(model, layer_class, loss, version, mode):
    def is_layer(module):
        return isinstance(module, layer_class)

    def read(model):
        if version == 2:
            return {name: p.detach().full_tensor() for name, p in model.named_parameters()}
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: p.detach().clone() for name, p in model.named_parameters()}

    if version == 1:
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=ModuleWrapPolicy([layer_class]), device_id=torch.device("cpu")
        )
    apply_activation_checkpointing(model, partial(checkpoint_wrapper, checkpoint_impl=MODES[mode]), is_layer)
    if version == 2:
        wrappers = [module for module in model.modules() if any(map(is_layer, module.children()))]
        for module in [*wrappers, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)))
    return sgd_update(model, lambda model: [loss(model, dist.get_rank())], read)


def updates_under_fsdp(which):
    builders = {
        "blocks": (Blocks, Block, blocks_loss),
        "llama": (lambda: model_pair("llama")[0], LlamaDecoderLayer, llama_loss),
    }
    build, layer_class, loss = builders[which]
    return [fsdp_update(build(), layer_class, loss, version, mode) for version in (1, 2) for mode in MODES]


def updates_under_deepspeed_checkpointing():
    calls = (deepspeed.checkpointing.checkpoint, deepspeed.checkpointing.non_reentrant_checkpoint)
    return [one_process_update(Blocks(call=call), blocks_loss) for call in calls]


@pytest.mark.parametrize("mode", MODES)
def test_packed_qkv_under_torch_checkpointing(mode):
    got = one_process_update(Blocks(call=partial(checkpoint, use_reentrant=mode == "reentrant")), blocks_loss)
    assert_same_gradients(got, one_process_update(Blocks(naive=True), blocks_loss))


@pytest.mark.distributed
def test_packed_qkv_under_deepspeed_checkpointing():
    for got in run_ranks(1, updates_under_deepspeed_checkpointing)[0]:
        assert_same_gradients(got, one_process_update(Blocks(naive=True), blocks_loss))


@pytest.mark.distributed
@pytest.mark.parametrize("which", ["blocks", "llama"])
def test_checkpointing_inside_fsdp(which):
    """With packed QKV, and with a Transformers model whose `use_cache` was left on."""
    model, loss = (
        (Blocks(naive=True), blocks_loss) if which == "blocks" else (model_pair("llama")[1], llama_loss)
    )
    expected = one_process_update(model, loss)
    for updates in run_ranks(RANKS, updates_under_fsdp, which):
        for got in updates:
            assert_same_gradients(got, expected)


def checkpointed_pair(family, mode):
    ours, eager = model_pair(family)
    wrap = partial(checkpoint_wrapper, checkpoint_impl=MODES[mode])
    apply_activation_checkpointing(ours, wrap, lambda module: type(module).__name__.endswith("DecoderLayer"))
    return ours, eager


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_cache_that_recomputation_appends_to_changes_no_gradient(family, mode):
    mask = torch.tensor([[1] * 12, [1] * 8 + [0] * 4])
    got, expected = (
        gradients(model, model(tokens(2, 12), attention_mask=mask, use_cache=True).logits[mask.bool()])
        for model in checkpointed_pair(family, mode)
    )
    assert_same_gradients(
        {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in got.items()}, expected
    )


@pytest.mark.parametrize("case", ["filled cache", "4-D mask"])
def test_a_cache_that_cannot_be_undone_stops_with_a_message(case):
    ours, _ = checkpointed_pair("llama", "non_reentrant")
    inputs = {"attention_mask": torch.zeros(1, 1, 6, 6)}
    if case == "filled cache":
        with torch.no_grad():
            inputs = {"past_key_values": ours(tokens(1, 4), use_cache=True).past_key_values}
    with pytest.raises(ValueError, match="use_cache=False"):
        ours(tokens(1, 6), use_cache=True, **inputs).logits.sum().backward()
