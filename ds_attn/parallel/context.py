"""Attention on rows whose tokens lie on several context ranks.

Each rank fetches the queries that it is dealt and the keys that those see, and sends the results home. It
does so in rounds, a few heads at a time, so that one round's tokens travel while the last is computed. A
query meets all of its keys in one call, so no partial results have to be merged.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_attn.backends.interface import Inputs, Options
from ds_attn.ops import Packing, replay
from ds_attn.ops.arguments import Arguments
from ds_attn.ops.call import prepare
from ds_attn.ops.function import draw_seed
from ds_attn.ops.placement import Placement, dense_placement
from ds_attn.parallel.dealing import Share, deal
from ds_attn.parallel.routes import Route

FLOPS_PER_ROUND = 2.5e11  # of the forward pass; in rounds of half as much, the kernels take 13% longer
_KEY = '"ds_attn.context_parallel_size"'


class _Plan(NamedTuple):
    """What all layers with one mask share."""

    share: Share
    queries: Route
    keys: Route
    mean_pairs: float


class _Round(NamedTuple):
    heads: slice
    kv_heads: slice


@torch.compiler.disable(reason="context ranks plan their exchange on the host")
def attention_across(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[int], group: ProcessGroup, **keywords: Any
) -> Tensor:
    """`ds_attn.attention` for this rank's slice of each row. `lengths` has every rank's.

    `packing` covers the whole rows. The gradient of `sinks` is that of the queries which this rank is dealt.
    """
    arguments = Arguments(q, k, v, **keywords)
    inputs, options = arguments.inputs(), arguments.options()
    if options.layout is not None or inputs.bias is not None:
        raise ValueError(f"{_KEY} cannot be combined with a bias or a layout")
    plan = _plan_for(inputs, arguments.packing, options, lengths, group)
    if not plan.share.keeps_distances:
        options = options._replace(left=None, right=None)
    flat = (tensor.flatten(0, 1) for tensor in inputs[:3])
    out = _AttentionAcross.apply(plan, options, arguments.backend, *flat, inputs.sinks, inputs.alibi_slopes)
    return out.unflatten(0, q.shape[:2])


def count_rounds(mean_pairs: float, heads: int, kv_heads: int, head_dim: int) -> int:
    return max(1, min(kv_heads, int(4 * mean_pairs * heads * head_dim / FLOPS_PER_ROUND)))


def _plan_for(
    inputs: Inputs, packing: Packing | None, options: Options, lengths: list[int], group: ProcessGroup
) -> _Plan:
    shape = len(inputs.q), sum(lengths), sum(lengths)
    if packing is not None:
        packing._contents.check(options)
    placement = dense_placement(*shape) if packing is None else packing._contents.place(*shape)
    has_alibi, device = inputs.alibi_slopes is not None, inputs.q.device
    key = __name__, options.left, options.right, has_alibi, tuple(lengths), group, device
    return placement.documents.plan(
        key, partial(_plan, placement, options, has_alibi, lengths, group, device)
    )


def _plan(
    placement: Placement,
    options: Options,
    has_alibi: bool,
    lengths: list[int],
    group: ProcessGroup,
    device: torch.device,
) -> _Plan:
    documents, order = placement.documents, placement.k_order
    sides = (documents.q_start, documents.k_start), (documents.q_length, documents.k_length)
    if not all(
        np.array_equal(*pair) for pair in (*sides, (np.asarray(placement.q_order), np.asarray(order)))
    ):
        raise ValueError(f"with {_KEY}, the packing must have the same documents for queries and keys")
    row, column = np.divmod(
        np.arange(documents.batch * documents.k_len) if order is None else order, sum(lengths)
    )
    sizes = np.array(lengths)
    home = np.repeat(np.arange(len(sizes)), sizes)[column]
    place = row * sizes[home] + column - (sizes.cumsum() - sizes)[home]
    shares = deal(documents, options, has_alibi, home, len(lengths))
    return _Plan(
        shares[group.rank()],
        Route([share.queries for share in shares], home, place, group, device),
        Route([share.keys for share in shares], home, place, group, device),
        sum(share.pairs for share in shares) / len(shares),
    )


def _rounds_of(plan: _Plan, q: Tensor, k: Tensor) -> list[_Round]:
    heads, kv_heads = q.shape[1], k.shape[1]
    count, group = count_rounds(plan.mean_pairs, heads, kv_heads, q.shape[2]), heads // kv_heads
    cuts = [kv_heads * index // count for index in range(count + 1)]
    return [_Round(slice(group * a, group * b), slice(a, b)) for a, b in pairwise(cuts)]


def _fetched(
    plan: _Plan, rounds: Sequence[_Round], by_query: Tensor, k: Tensor, v: Tensor
) -> Iterator[list[Tensor]]:
    """Each round's part of the three tensors, as one row. The next round's is then on its way."""

    def start(part: _Round) -> list[Callable[[], Tensor]]:
        keys = (plan.keys.fetch(tensor[:, part.kv_heads]) for tensor in (k, v))
        return [plan.queries.fetch(by_query[:, part.heads]), *keys]

    waits = start(rounds[0])
    for following in (*rounds[1:], None):
        tensors = [wait()[None] for wait in waits]
        waits = [] if following is None else start(following)
        yield tensors


def _inputs_of(
    part: _Round, qkv: Sequence[Tensor], sinks: Tensor | None, slopes: Tensor | None, seed: Tensor | None
) -> Inputs:
    sinks = None if sinks is None else sinks[part.heads]
    slopes = None if slopes is None else slopes[:, part.heads].contiguous()
    return Inputs(qkv[0], qkv[1], qkv[2], sinks, slopes, None, seed)


def _finish(returning: list[Callable[[], None]]) -> None:
    while returning:
        returning.pop(0)()


class _AttentionAcross(torch.autograd.Function):
    """Other ranks' keys are fetched again in the backward pass, so that no layer keeps whole rows."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: _Plan,
        options: Options,
        backend: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        slopes: Tensor | None,
    ) -> Tensor:
        ctx.plan, ctx.rounds, ctx.calls, ctx.q_shape = plan, _rounds_of(plan, q, k), [], q.shape
        whole_out = q.new_zeros(*q.shape[:2], v.shape[2])
        saved: list[Tensor | None] = []
        returning: list[Callable[[], None]] = []
        for part, qkv in zip(ctx.rounds, _fetched(plan, ctx.rounds, q, k, v), strict=True):
            inputs = _inputs_of(part, qkv, sinks, slopes, draw_seed(q.device) if options.dropout_p else None)
            call = prepare(inputs, plan.share.packing._contents, options, backend)
            out, lse = replay.results_of(partial(call.forward, inputs))
            _finish(returning)
            returning.append(plan.queries.give_back(out[0], whole_out[:, part.heads], options.deterministic))
            ctx.calls.append(call)
            saved += inputs.q, out, lse, inputs.seed
        _finish(returning)
        ctx.save_for_backward(k, v, sinks, slopes, *saved)
        return whole_out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, whole_dout: Tensor) -> tuple[Tensor | None, ...]:
        k, v, sinks, slopes, *saved = ctx.saved_tensors
        plan, deterministic = ctx.plan, ctx.calls[0].options.deterministic
        dq, dk, dv = (k.new_zeros(shape) for shape in (ctx.q_shape, k.shape, v.shape))
        dsinks = []
        returning: list[Callable[[], None]] = []
        for index, (dout, *kv) in enumerate(_fetched(plan, ctx.rounds, whole_dout, k, v)):
            part, (q, out, lse, seed) = ctx.rounds[index], saved[4 * index : 4 * index + 4]
            found = ctx.calls[index].backward(
                _inputs_of(part, [q, *kv], sinks, slopes, seed), out, lse, dout, None
            )
            _finish(returning)
            returning += (
                plan.queries.give_back(found.q[0], dq[:, part.heads], deterministic),
                plan.keys.give_back(found.k[0], dk[:, part.kv_heads], deterministic),
                plan.keys.give_back(found.v[0], dv[:, part.kv_heads], deterministic),
            )
            dsinks.append(found.sinks)
        _finish(returning)
        return None, None, None, dq, dk, dv, None if sinks is None else torch.cat(dsinks), None
