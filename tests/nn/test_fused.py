"""The plain path's kernels against PyTorch: on the GPU, and through Triton's interpreter without one."""

import os

import pytest
import torch

from ds_attn.losses import cross_entropy
from ds_attn.nn import fast, fused
from ds_attn.nn.positions import keep_host_copy
from ds_attn.pipeline import decoder_specs
from tests.nn.naive import packed_batch
from tests.sgd import PlainPipeline, seed_weights, update_error

pytest.importorskip("liger_kernel")

LLAMA = {"tie_embeddings": True}
GEMMA = {"qk_norm": True, "zero_centered_norm": True, "post_norm": True, "logit_softcap": 3.0}


def gradients(options, dtype, device, length):
    specs = decoder_specs(
        1000, 320, 1, 2, 1, head_dim=64, intermediate_size=200, backend="reference", **options
    )
    model = seed_weights(PlainPipeline(specs)).to(device, dtype)
    inputs, labels = packed_batch([length - 3, 3], [length - 2], length=length, vocab_size=1000, seed=0)
    hidden = tuple(tensor.to(device) for tensor in inputs)
    for layer in model.calls[:-1]:
        hidden = layer(hidden)
    loss = model.calls[-1](hidden, labels.to(device))
    (loss * 77.7).backward()
    return {"loss": loss.detach().cpu()} | {
        name: p.grad.float().cpu() for name, p in model.named_parameters()
    }


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_PER_CHUNK", {"cpu": 7000, "cuda": 50_000})


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "dtype"), [(LLAMA, torch.bfloat16), (GEMMA, torch.float16)], ids=str)
def test_fused_kernels_are_as_accurate_as_the_plain_code(monkeypatch, options, dtype):
    assert fused.load_liger() is not None
    monkeypatch.setattr(fast, "runs_kernels", lambda hidden: False)
    got = gradients(options, dtype, "cuda", 64)
    monkeypatch.setattr(fused, "_is_worth_a_kernel", lambda tensor: False)
    plain, want = gradients(options, dtype, "cuda", 64), gradients(options, torch.float32, "cuda", 64)
    assert update_error(got, want) <= 2 * update_error(plain, want)


@pytest.mark.gpu
def test_layers_and_loss_never_wait_for_the_device():
    model = PlainPipeline(decoder_specs(1000, 128, 2, 2, 1, **LLAMA)).to("cuda", torch.bfloat16)
    (ids, positions), labels = packed_batch([200, 56], length=256, vocab_size=1000, seed=0)
    ids, labels, positions = ids.cuda(), labels.cuda(), positions.pin_memory()

    def step():
        hidden = ids, positions.to("cuda", non_blocking=True)
        keep_host_copy(hidden[1], positions)
        for layer in model.calls[:-1]:
            hidden = layer(hidden)
        loss = model.calls[-1](hidden, labels)
        loss.backward()
        return loss

    want = step()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, want)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.parametrize("options", [LLAMA, GEMMA | {"logit_softcap": None}], ids=["llama", "gemma"])
def test_fused_kernels_give_the_plain_gradients_in_the_interpreter(monkeypatch, options):
    from triton.runtime import interpreter

    want = gradients(options, torch.float32, "cpu", 6)
    monkeypatch.setattr(fused, "_liger_for", lambda tensor: fused.load_liger())
    monkeypatch.setattr(fused, "runs_kernels", lambda tensor: True)
    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):  # its own way to read one fails under recent NumPy
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_loop_bounds)
    assert update_error(gradients(options, torch.float32, "cpu", 6), want) <= 1e-5
