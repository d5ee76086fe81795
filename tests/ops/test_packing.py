import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import ds_attn
from ds_attn import Packing
from ds_attn.ops import shared_packing
from tests.ops.targets import on_every_backend
from tests.oracle import Document, check_attention, documents_of


def check(packing, documents, q_shape, k_shape=None, **options):
    q, (k, v) = torch.randn(*q_shape, 2, 4), torch.randn(2, *k_shape or q_shape, 1, 4)
    dlse = torch.randn(q.shape[:-1])
    return check_attention(
        q, k, v, packing=packing, documents=documents, dlse=dlse, causal=True, backend="auto", **options
    )


def same_tokens(*rows_and_tokens):
    return [Document(row, tokens, tokens) for row, tokens in rows_and_tokens]


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor, torch.IntTensor, torch.ByteTensor])
def test_offsets_and_lengths_of_any_integer_type(convert):
    for packing in (Packing.from_cu_seqlens(convert([0, 3, 3, 8])), Packing.from_lengths(convert([3, 0, 5]))):
        check(packing, documents_of([3, 0, 5]), [10])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Packing.from_cu_seqlens([0, 5, 3, 8]), ValueError, r"cu_seqlens\[2\] is 3"),
        (lambda: Packing.from_cu_seqlens(torch.ByteTensor([0, 5, 3])), ValueError, r"cu_seqlens\[2\] is 3"),
        (lambda: Packing.from_cu_seqlens([0, -1, 8]), ValueError, r"cu_seqlens\[1\] is -1"),
        (lambda: Packing.from_cu_seqlens([0, 128, 768]), ValueError, r"cu_seqlens\[2\] is 768, past the 256"),
        (lambda: Packing.from_cu_seqlens([0, 8], [0, 257]), ValueError, r"cu_seqlens_k\[1\] is 257"),
        (lambda: Packing.from_cu_seqlens([5, 8]), ValueError, r"cu_seqlens\[0\] is 5"),
        (lambda: Packing.from_cu_seqlens([]), ValueError, "cu_seqlens is empty"),
        (lambda: Packing.from_cu_seqlens([[0, 8]]), ValueError, "cu_seqlens must be 1-D"),
        (
            lambda: Packing.from_cu_seqlens(torch.tensor([0.0, 8.0])),
            ValueError,
            "cu_seqlens must hold integers",
        ),
        (
            lambda: Packing.from_cu_seqlens([0, 8], [0, 4, 8]),
            ValueError,
            "has 1 documents, but cu_seqlens_k has 2",
        ),
        (lambda: Packing.from_lengths([4, -2]), ValueError, r"lengths\[1\] is -2"),
        (lambda: Packing.from_lengths([2**62] * 4), ValueError, r"lengths\[0\]"),
        (lambda: Packing.from_lengths([200, 57]), ValueError, r"lengths\[1\] = 57 ends at token 257"),
        (lambda: Packing.from_lengths([1.5]), TypeError, "lengths must hold integers"),
        (lambda: Packing.from_position_ids([[0, 1, -2]]), ValueError, r"position_ids\[0, 2\] is -2"),
        (lambda: Packing.from_position_ids(torch.ones(256)), TypeError, "position_ids must hold integers"),
        (lambda: Packing.from_position_ids(torch.arange(255)), ValueError, r"covers \[1, 255\] tokens"),
        (lambda: Packing.from_padding_mask([[0.0, -torch.inf]]), ValueError, r"mask\[0, 1\] is -inf"),
        (lambda: Packing.from_padding_mask(torch.ones(1, 1, 256)), ValueError, "mask must be 1-D or 2-D"),
    ],
)
def test_bad_documents_raise_before_any_backend_runs(build, error, message, monkeypatch):
    monkeypatch.setattr("ds_attn.backends.select", None)
    x = torch.randn(256, 1, 4)
    with pytest.raises(error, match=message):
        ds_attn.attention(x, x, x, packing=build())


def test_a_document_starts_wherever_a_position_is_not_the_next():
    packing = Packing.from_position_ids(torch.tensor([[-1, 0, 1, 0, 0, 7, 8], [9, 10, -1, -1, 0, 1, -1]]))
    check(
        packing, same_tokens((0, [1, 2]), (0, [3]), (0, [4]), (0, [5, 6]), (1, [0, 1]), (1, [4, 5])), [2, 7]
    )
    check(packing, same_tokens(*((0, x) for x in ([1, 2], [3], [4], [5, 6], [7, 8], [11, 12]))), [14])


@pytest.mark.parametrize("shape", [[5], [1, 5]])
def test_one_row_of_positions_serves_every_row(shape):
    packing = Packing.from_position_ids(torch.tensor([0, 1, 0, 1, -1]).view(shape))
    check(packing, same_tokens(*((row, x) for row in range(3) for x in ([0, 1], [2, 3]))), [3, 5])


@on_every_backend
def test_documents_may_cross_rows(target):
    (q, dout), (k, v) = target.randn(2, 3, 4, 2, 64), target.randn(2, 3, 5, 2, 64)
    packing, results = Packing.from_lengths([3, 6, 2], [6, 1, 8]), []
    for shape in (lambda x: x, lambda x: x.flatten(0, 1)):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out, lse = ds_attn.attention(
            *map(shape, leaves), packing=packing, return_lse=True, deterministic=True, backend=target.backend
        )
        assert lse.shape == out.shape[:-1] == shape(q).shape[:-1]
        results.append(
            [
                out.flatten(),
                lse.flatten(),
                *torch.autograd.grad([out, lse], leaves, [shape(dout), shape(dout)[..., 0].float()]),
            ]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(ValueError, match="bias cannot cover"):
        ds_attn.attention(q, k, v, packing=packing, bias=target.randn(4, 5))


@pytest.mark.parametrize("bias_shape", [None, [2, 2, 3, 6], [6], [3, 1]])
def test_a_padding_mask_with_holes_and_other_queries(bias_shape):
    mask = torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 1, 1, 1, 1]])
    documents = [Document(0, [0, 2], [0, 2, 3, 5]), Document(1, [0, 1, 2], [2, 3, 4, 5])]
    bias = bias_shape and torch.randn(bias_shape)
    check(Packing.from_padding_mask(mask, mask[:, -3:]), documents, [2, 3], [2, 6], window=3, bias=bias)
    with pytest.raises(ValueError, match="their lengths are 3 and 6"):
        check(Packing.from_padding_mask(mask), documents, [2, 3], [2, 6])


def test_a_packing_does_not_follow_its_source_and_can_be_copied():
    offsets = torch.tensor([0, 3, 8])
    packing = Packing.from_cu_seqlens(offsets)
    offsets[1] = 7
    for each in (packing, copy.deepcopy(packing), pickle.loads(pickle.dumps(packing))):
        check(each, documents_of([3, 5]), [8])


def test_layers_and_passes_share_one_plan(monkeypatch):
    from ds_attn.backends import reference

    built, build = [], reference._Stack
    monkeypatch.setattr(reference, "_Stack", lambda *arguments: built.append(1) or build(*arguments))
    packing = Packing.from_lengths([3, 5])
    for _ in range(3):
        check(packing, documents_of([3, 5]), [8])
    assert len(built) == 1


def test_a_shared_packing_lasts_as_long_as_its_tensor_is_unchanged():
    positions = torch.tensor([[0, 1, 0, 1], [0, 1, 2, 3]])
    packing = shared_packing("position_ids", positions)
    assert shared_packing("position_ids", positions.detach()[:]) is packing
    assert shared_packing("position_ids", positions[1:]) is not packing
    positions[0, 2:] += 2
    changed = weakref.ref(shared_packing("position_ids", positions))
    assert repr(changed()) == "Packing(2 documents, 8 queries, 8 keys)"
    del positions
    gc.collect()
    assert changed() is None


def test_a_changed_inference_tensor_is_read_again():
    with torch.inference_mode():
        positions = torch.tensor([0, 1, 0, 1])
        shared_packing("position_ids", positions)
        positions[2:] += 2
        packing = shared_packing("position_ids", positions)
    check(packing, documents_of([4]), [4])
