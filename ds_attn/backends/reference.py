"""Attention in plain PyTorch, for any device and dtype.

Documents of similar length are stacked, and their queries are taken a few at a time. Backward computes
the scores again, so both passes need memory linear in the length.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_attn.backends.interface import Documents, Gradients, Inputs, Integers, Layout, Options, sink_gradient
from ds_attn.backends.spans import reach_of_tiles

_QUERIES_AT_ONCE = 64
_KEYS_SKIPPED_AT_ONCE = 32
_ELEMENTS_AT_ONCE = 1 << 21  # bounds a stack's temporaries, unless one document alone needs more
_LOW_BITS = 0xFFFFFFFF

# A CUDA graph reads its plans at every replay, and nothing tells us when the graph is gone.
_captured: set[Documents] = set()


def refusal(inputs: Inputs, options: Options) -> str | None:
    return None


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    if inputs.q.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(documents)
    v_dim = inputs.v.shape[-1]
    out, lse = inputs.q.new_zeros(*inputs.q.shape[:-1], v_dim), _per_query(inputs.q, -torch.inf)
    with _without_autocast(inputs.q.device):
        for stack in _stacks(inputs, documents):
            q, k, v = stack.queries.take(inputs.q), stack.keys.take(inputs.k), stack.keys.take(inputs.v)
            stack_out, stack_lse = q.new_zeros(*q.shape[:-1], v_dim), q.new_full(q.shape[:-1], -torch.inf)
            for tile in _tiles(stack, inputs, documents, options):
                weights, stack_lse[:, :, tile.rows] = tile.softmax(tile.scores(q, k))
                if options.dropout_p:
                    weights *= tile.dropout_factors(q.dtype)
                stack_out[:, :, tile.rows] = _times(weights, v[:, :, tile.columns])
            stack.queries.put(out, stack_out)
            stack.queries.put(lse.mT, stack_lse)
    return out, lse


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    dq, dk, dv = (x.new_zeros(x.shape) for x in inputs[:3])
    delta = _per_query(inputs.q, 0.0)
    bias, kv_heads = inputs.bias, inputs.k.shape[2]
    dbias = lse.new_zeros(bias.shape) if bias is not None and bias.requires_grad else None
    with _without_autocast(inputs.q.device):
        for stack in _stacks(inputs, documents):
            q, k, v = stack.queries.take(inputs.q), stack.keys.take(inputs.k), stack.keys.take(inputs.v)
            blind = stack.queries.take(lse.mT)[..., None] == -torch.inf
            stack_dout = stack.queries.take(dout).masked_fill_(blind, 0.0)
            stack_delta = q.new_zeros(blind.shape)
            if dlse is not None:
                stack_delta -= stack.queries.take(dlse.mT)[..., None].masked_fill_(blind, 0.0)
            stack_dq, stack_dk, stack_dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
            for tile in _tiles(stack, inputs, documents, options):
                rows, columns = (..., tile.rows, slice(None)), (..., tile.columns, slice(None))
                scores = tile.scores(q, k)
                cap_slope = None if options.softcap is None else 1 - (scores / options.softcap).square_()
                weights, _ = tile.softmax(scores)
                kept = weights * tile.dropout_factors(q.dtype) if options.dropout_p else weights
                stack_dv[columns] += _summed_over_group(kept, stack_dout[rows], kv_heads)
                dscores = _times(stack_dout[rows], v[columns].mT).mul_(kept)
                # The same as (dout * out).sum(-1), without the rounding that `out` has had.
                stack_delta[rows] += dscores.sum(-1, keepdim=True)
                dscores.addcmul_(weights, stack_delta[rows], value=-1)
                if dbias is not None:
                    part = tile.part_of_bias(dbias)
                    part += dscores.sum_to_size(part.shape)
                if cap_slope is not None:
                    dscores *= cap_slope
                stack_dq[rows] = _times(dscores, k[columns])
                stack_dk[columns] += _summed_over_group(dscores, q[rows], kv_heads)
            stack.queries.put(dq, stack_dq.mul_(options.scale))
            stack.queries.put(delta.mT, stack_delta[..., 0])
            stack.keys.put(dk, stack_dk.mul_(options.scale))
            stack.keys.put(dv, stack_dv)
    dsinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, delta)
    return Gradients(dq, dk, dv, dsinks, None if dbias is None or bias is None else dbias.to(bias.dtype))


def _working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _per_query(q: Tensor, value: float) -> Tensor:
    return q.new_full((q.shape[0], q.shape[2], q.shape[1]), value, dtype=_working_dtype(q))


def _without_autocast(device: torch.device) -> AbstractContextManager:
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()


def _by_group(x: Tensor, kv_heads: int) -> Tensor:
    """The rows of the heads that share a KV head, one after the other."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[-1])


def _times(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (_by_group(per_head, per_kv_head.shape[1]) @ per_kv_head).view(*per_head.shape[:-1], -1)


def _summed_over_group(weights: Tensor, x: Tensor, kv_heads: int) -> Tensor:
    return _by_group(weights, kv_heads).mT @ _by_group(x, kv_heads)


class _Tokens:
    """The queries or the keys of some documents, each padded to the longest by repeating its last token."""

    def __init__(self, row: Integers, start: Integers, length: Integers, device: torch.device) -> None:
        self.longest = int(length.max())
        self.first_row, self.first_start, self.start = int(row[0]), int(start[0]), start[:, None]
        steps = np.arange(self.longest)
        position = start[:, None] + np.minimum(steps, length[:, None] - 1)
        self.places = row[:, None], position
        document, step = np.nonzero(steps < length[:, None])
        on_device = partial(torch.as_tensor, device=device)
        self.row, self.position = map(on_device, self.places)
        self.length = on_device(length[:, None, None, None])
        # Each token that is no repeat: where it lies in the stack, and where in the batch.
        self._real = on_device(np.stack([document, step]))
        self._home = on_device(np.stack([row[document], position[document, step]]))

    def take(self, x: Tensor) -> Tensor:
        """`[batch, seq, heads, ...]` to a new `[documents, heads, longest, ...]`."""
        return x[self.row, self.position].transpose(1, 2).contiguous().to(_working_dtype(x))

    def put(self, x: Tensor, stacked: Tensor) -> None:
        """The inverse of `take`."""
        x[tuple(self._home)] = stacked.transpose(1, 2)[tuple(self._real)].to(x.dtype)


class _Stack:
    """Documents that are computed together."""

    def __init__(self, documents: Documents, chosen: Integers, device: torch.device) -> None:
        row = documents.row[chosen]
        q_length, k_length = documents.q_length[chosen], documents.k_length[chosen]
        self.numbers = torch.as_tensor(chosen, device=device)
        self.queries = _Tokens(row, documents.q_start[chosen], q_length, device)
        self.keys = _Tokens(row, documents.k_start[chosen], k_length, device)
        offsets = k_length - q_length  # the key that lines up with each document's first query
        self.least_offset, self.most_offset = int(offsets.min()), int(offsets.max())
        self._hidden_blocks: dict[Layout, Tensor] = {}
        self.spans = self.depth = None
        if (spans := documents.spans) is not None:
            self.spans = [
                torch.as_tensor(x[self.keys.places] - self.queries.start, device=device)[:, None, None]
                for x in (spans.first, spans.end)
            ]
            if spans.positions is not None:
                self.depth = torch.as_tensor(spans.positions[self.keys.places], device=device)[:, None]

    def hidden_blocks(self, layout: Layout) -> Tensor:
        if layout not in self._hidden_blocks:
            counts = (-(-tokens.longest // layout.block) for tokens in (self.queries, self.keys))
            self._hidden_blocks[layout] = torch.as_tensor(~layout.blocks(*counts), device=self.numbers.device)
        return self._hidden_blocks[layout]


def _stacks(inputs: Inputs, documents: Documents) -> list[_Stack]:
    heads, dim, device = inputs.q.shape[2], max(inputs.q.shape[3], inputs.v.shape[3]), inputs.q.device
    alone = inputs.bias is not None  # a lone document's part of the bias is a plain slice

    def build() -> list[_Stack]:
        present = np.flatnonzero((documents.q_length > 0) & (documents.k_length > 0))
        longer = np.maximum(documents.q_length, documents.k_length)[present]
        # Tiny documents go together, and the others with those within a factor of √2 in length.
        size_class = np.ceil(2 * np.log2(np.maximum(longer, 16)))
        stacks = []
        for members in (size_class == size for size in np.unique(size_class)):
            longest, similar = int(longer[members].max()), present[members]
            elements = heads * longest * max(dim, min(longest, _QUERIES_AT_ONCE))
            count = 1 if alone else max(1, _ELEMENTS_AT_ONCE // elements)
            stacks += [
                _Stack(documents, similar[n : n + count], device) for n in range(0, len(similar), count)
            ]
        return stacks

    return documents.plan(("reference", device, heads, dim, alone), build) if heads else []


class _Tile:
    """A few queries of a stack, and the keys that they may see. Tensors are `[documents, heads, q, k]`."""

    def __init__(
        self, stack: _Stack, inputs: Inputs, options: Options, rows: slice, runs: list[slice]
    ) -> None:
        self.stack, self.inputs, self.options, self.rows = stack, inputs, options, rows
        self.i = torch.arange(rows.start, rows.stop, device=inputs.q.device)[:, None]
        self.j = torch.cat([torch.arange(run.start, run.stop, device=inputs.q.device) for run in runs])
        self.columns: slice | Tensor = runs[0] if len(runs) == 1 else self.j

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = _times(q[:, :, self.rows], k[:, :, self.columns].mT).mul_(self.options.scale)
        softcap = self.options.softcap
        return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, in the memory of `scores`, and the log-sum-exp."""
        shift = self._masked(scores).amax(-1, keepdim=True)
        blind = shift == -torch.inf
        sinks = None if self.inputs.sinks is None else self.inputs.sinks.to(scores.dtype)[:, None, None]
        shift = (shift if sinks is None else shift.maximum(sinks)).masked_fill_(blind, 0.0)
        total = scores.sub_(shift).exp_().sum(-1, keepdim=True)
        if sinks is not None:
            total += (sinks - shift).exp_()
        total.masked_fill_(blind, 1.0)
        return scores.div_(total), (shift + total.log()).masked_fill_(blind, -torch.inf)[..., 0]

    def _masked(self, scores: Tensor) -> Tensor:
        """Adds the bias and ALiBi in place, and sets what is hidden to -inf."""
        stack, options, slopes = self.stack, self.options, self.inputs.alibi_slopes
        if stack.depth is None:
            distance = self.i + (stack.keys.length - stack.queries.length) - self.j
        else:
            distance = stack.depth[..., self.rows, None] - stack.depth[..., None, self.columns]
        if self.inputs.bias is not None:
            scores += self.part_of_bias(self.inputs.bias)
        if slopes is not None:
            slopes = slopes[stack.numbers] if len(slopes) > 1 else slopes
            scores -= slopes[:, :, None, None].to(scores.dtype) * distance.abs()
        hidden = (self.i >= stack.queries.length) | (self.j >= stack.keys.length)
        if options.left is not None:
            hidden |= distance > options.left
        if options.right is not None:
            hidden |= distance < -options.right
        if stack.spans is not None:
            first, end = (x[..., self.columns] for x in stack.spans)
            hidden |= (self.i < first) | (self.i >= end)
        if options.layout is not None:
            block = options.layout.block
            hidden = hidden | stack.hidden_blocks(options.layout)[:, self.i // block, self.j // block]
        return scores.masked_fill_(hidden, -torch.inf)

    def part_of_bias(self, bias: Tensor) -> Tensor:
        assert isinstance(self.columns, slice)
        queries, keys = self.stack.queries, self.stack.keys
        for axis, start, size in (
            (0, queries.first_row, 1),
            (2, queries.first_start + self.rows.start, len(self.i)),
            (3, keys.first_start + self.columns.start, len(self.j)),
        ):
            if bias.shape[axis] > 1:
                bias = bias.narrow(axis, start, size)
        return bias

    def dropout_factors(self, dtype: torch.dtype) -> Tensor:
        seed, heads, p = self.inputs.seed, self.inputs.q.shape[2], self.options.dropout_p
        assert seed is not None
        queries, keys = self.stack.queries, self.stack.keys
        stream = (queries.row * heads + torch.arange(heads, device=seed.device))[..., None]
        q_key = _mix(_mix((seed & _LOW_BITS) + stream) + queries.position[:, None, self.rows])
        k_key = _mix(_mix((seed >> 32) + stream) + keys.position[:, None, self.columns])
        keep = ((q_key[..., None] | 1) * (k_key[..., None, :] | 1)).bitwise_and_(_LOW_BITS) >= int(p * 2**32)
        return keep.to(dtype).div_(1 - p)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser on the low 32 bits, in place."""
    x &= _LOW_BITS
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x.bitwise_xor_(x >> shift).mul_(factor).bitwise_and_(_LOW_BITS)
    return x.bitwise_xor_(x >> 16)


def _tiles(stack: _Stack, inputs: Inputs, documents: Documents, options: Options) -> Iterator[_Tile]:
    reach = None if documents.spans is None else _reach_of_key_groups(stack, documents, options.left)
    for first in range(0, stack.queries.longest, _QUERIES_AT_ONCE):
        end = min(first + _QUERIES_AT_ONCE, stack.queries.longest)
        first_key, end_key = 0, stack.keys.longest
        if options.left is not None and stack.depth is None:
            first_key = max(first_key, first + stack.least_offset - options.left)
        if options.right is not None:
            end_key = min(end_key, end + stack.most_offset + options.right)
        edges = np.array([first_key, end_key])
        if reach is not None:
            is_seen = np.pad((reach[0] < end) & (reach[1] > first), 1)
            edges = (np.flatnonzero(np.diff(is_seen)) * _KEYS_SKIPPED_AT_ONCE).clip(first_key, end_key)
        runs = [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist() if start < stop]
        if runs and inputs.bias is not None:  # Its part must be a view, for its gradient to add up.
            runs = [slice(runs[0].start, runs[-1].stop)]
        if runs:
            yield _Tile(stack, inputs, options, slice(first, end), runs)


def _reach_of_key_groups(stack: _Stack, documents: Documents, left: int | None) -> tuple[Integers, Integers]:
    """For each group of keys, the range of queries that see one of them in some document of the stack."""
    rows, places = stack.keys.places
    start = places[:, ::_KEYS_SKIPPED_AT_ONCE]
    stop = np.minimum(start + _KEYS_SKIPPED_AT_ONCE, places[:, -1:] + 1)
    reach = reach_of_tiles(documents, left, rows.repeat(start.shape[1]), start.ravel(), stop.ravel())
    first, end = (x.reshape(start.shape) - stack.queries.start for x in (reach.any_first, reach.any_end))
    return first.min(0), end.max(0)
