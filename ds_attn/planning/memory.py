"""Each stage's peak memory, as `torch.cuda.max_memory_allocated` counts it, and its share of the host's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ds_attn.losses.cross_entropy import LOGITS_PER_CHUNK
from ds_attn.pipeline.actions import Kind
from ds_attn.planning.footprints import Footprint, Role
from ds_attn.planning.settings import PREFETCHED, TILE_TOKENS, Offload, Setting
from ds_attn.planning.stages import Moment, chunks_of, moments_of

_HALF, _FLOAT = 2, 4  # bytes
_OPTIMIZER = 3 * _FLOAT  # the master and Adam's two moments
_BUCKET, _SUB_GROUP = 500_000_000, 1_000_000_000  # ZeRO's defaults, in elements
_WORKSPACES = 2**27  # cuBLAS's, and small tables


class Memory(NamedTuple):
    card: float
    host: float


def memory_of_stages(setting: Setting) -> list[Memory]:
    chunks, owners = chunks_of(setting), setting.schedule.owners
    memories = []
    for stage, moments in enumerate(moments_of(setting.schedule, setting.micro_batches)):
        own = {chunk: layers for chunk, layers in enumerate(chunks) if owners[chunk] == stage}
        state = _state(setting, [layer for layers in own.values() for layer in layers])
        activations = {chunk: _activations(setting, layers) for chunk, layers in own.items()}
        in_passes = max(_at(moment, activations, state) for moment in moments)
        on_host = max(
            sum(held.micro_batches * activations[chunk].on_host for chunk, held in moment.held)
            for moment in moments
        )
        card = _WORKSPACES + state.always + max(state.in_passes + in_passes, state.in_update)
        memories.append(Memory(card, state.on_host + on_host))
    return memories


class _State(NamedTuple):
    """Bytes of weights, gradients and the optimizer's state."""

    always: float
    in_passes: float  # more, but for the whole gradients that ZeRO-1 lets add up
    in_update: float
    on_host: float
    in_backward: float = 0  # more than `in_passes`, once the logits are gone
    from_first_bucket: float = 0  # more again, once ZeRO has reduced one in this pass


def _state(setting: Setting, layers: Sequence[Footprint]) -> _State:
    tensors = {name: entry for layer in layers for name, entry in layer.tensors.items()}
    total = sum(size for size, _ in tensors.values())
    trained = {name: size for name, (size, trains) in tensors.items() if trains}
    share = sum(trained.values()) / setting.data_ranks
    offloads = setting.offload is not Offload.NOTHING
    bucket = _HALF * min(total, _BUCKET)
    weights = _HALF * total / (setting.data_ranks if setting.zero == 3 else 1)
    on_host = (_OPTIMIZER + _FLOAT + _HALF) * share * offloads + weights * (setting.offload is Offload.ALL)
    always = _OPTIMIZER * share * (not offloads) + weights * (setting.offload is not Offload.ALL)
    if setting.zero == 1:
        reduction = _HALF * sum(trained.values()) + bucket * (setting.data_ranks > 1)
        return _State(
            always, bucket * (setting.data_ranks > 1), max(reduction, (_HALF + _FLOAT) * share), on_host
        )

    first, last = setting.work.model.layers[0].tensors, setting.work.model.layers[-1].tensors
    ties = trained.keys() & first.keys() & last.keys()
    tied = sum(trained[name] for name in ties)
    in_passes: float = _HALF * tied  # its gradient stays whole until the step
    if setting.zero == 2 and offloads:
        # A gradient is summed in a buffer as large as the largest, and leaves for the host in fp32.
        always += _HALF * max(trained.values(), default=0)
        in_backward = bucket + _FLOAT * max((trained[name] for name in trained.keys() - ties), default=0)
        return _State(always, in_passes, bucket + (_HALF + _FLOAT) * tied, on_host, in_backward)
    if setting.zero == 2:
        # ZeRO-2 has each pass's share of the gradients beside their sum.
        own = _HALF * share
        return _State(always, in_passes + own, (_HALF + _FLOAT) * share, on_host, bucket, own)
    whole_layers = setting.work.model.layers_per_block == 1  # Transformers' are gathered as one
    sizes = (layer.elements() for layer in layers) if whole_layers else (size for size, _ in tensors.values())
    in_passes += _HALF * (2 * max(sizes, default=0) + PREFETCHED)  # a gather fills a buffer beside the weight
    always += bucket + _HALF * share * (not offloads)
    return _State(always, in_passes, (_HALF + _FLOAT) * min(share, _SUB_GROUP) * (not offloads), on_host)


@dataclass
class _Activations:
    """Bytes of one chunk, for one micro-batch."""

    saved: float = 0
    on_host: float = 0
    deferred: float = 0
    logits: float = 0  # at the end of the forward pass
    scratch: float = 0  # at the start of the backward pass
    last_scratch: float = 0  # at its end, when nothing saved is left
    gradients: float = 0  # whole ones, for all micro-batches
    freed_by_first_bucket: float = 0  # of what is saved


def _activations(setting: Setting, layers: Sequence[Footprint]) -> _Activations:
    model, value = setting.work.model, float(_HALF * setting.tokens)  # bytes for one value a token
    hidden = value * model.hidden_size
    found = _Activations(saved=hidden)  # its output, or the gradient that arrives for that
    again = 0.0  # of the run that is being recomputed
    for layer in layers:
        gradients = _HALF * layer.elements(only_trained=True)
        saved, scratch = value * layer.saved, value * layer.scratch
        if layer.role is Role.HEAD:  # it makes its gradients in the forward pass
            logits = min(setting.tokens * model.vocab_size, LOGITS_PER_CHUNK["cuda"])
            found.saved += saved + gradients
            found.logits = _HALF * logits + hidden
            continue
        if layer.role is Role.EMBEDDING:
            found.last_scratch = gradients
            continue
        if setting.row_ranks > 1:
            saved += value * layer.attention  # before and after it travels
            scratch += value * (
                layer.attention + layer.keys * (1 if setting.splits_heads else setting.row_ranks)
            )
        if setting.tiles and layer.wide:
            saved -= value * layer.wide
            rest = 0 if layer.attention == 0 else scratch - value * layer.wide * 3 / 4
            scratch = max(rest, 2 * _HALF * TILE_TOKENS * layer.wide + 3 * gradients + 2 * hidden)
        else:
            saved -= value * layer.needless * (setting.zero < 3)  # ZeRO-3's products save every input
            scratch += gradients * (setting.zero > 1)
        if setting.recomputes and layer.role is Role.BLOCK:
            starts_run = bool(layer.attention) or not again
            again = saved + (0 if starts_run else again)
            scratch += again
            pinned = 2 ** math.ceil(math.log2(hidden))  # torch rounds each pinned block up
            found.on_host += pinned * (starts_run and setting.recompute.uses_host)
            saved = hidden * (starts_run and not setting.recompute.uses_host)
            saved += value * layer.attention * setting.recompute.keeps_attention
        found.saved += saved
        found.deferred += value * layer.deferred
        found.scratch = max(found.scratch, scratch + hidden * setting.recompute.uses_host)
    trained = {name: size for layer in layers for name, (size, trains) in layer.tensors.items() if trains}
    found.gradients = _HALF * sum(trained.values()) * (setting.zero == 1)
    found.freed_by_first_bucket = found.saved * _BUCKET / max(sum(trained.values()), _BUCKET)
    return found


def _at(moment: Moment, chunks: dict[int, _Activations], state: _State) -> float:
    """The peak within one backward pass or one half, or in the forward pass before."""
    held = sum(
        own.micro_batches * chunks[chunk].saved
        + own.halfway * chunks[chunk].deferred
        + own.has_gradients * chunks[chunk].gradients
        for chunk, own in moment.held
    )
    chunk, own = chunks[moment.chunk], dict(moment.held)[moment.chunk]
    if moment.kind is Kind.INPUT_PASS:
        return held + max(chunk.logits, state.in_backward + chunk.deferred + chunk.scratch)
    new_gradients = 0 if own.has_gradients else chunk.gradients
    at_end = new_gradients - chunk.saved + max(chunk.scratch, chunk.last_scratch)
    later = state.from_first_bucket + max(chunk.scratch - chunk.freed_by_first_bucket, at_end)
    in_backward = state.in_backward + max(chunk.scratch, later)
    return held + max(chunk.logits * (moment.kind is Kind.BACKWARD), in_backward)
