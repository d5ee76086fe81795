"""Who is timed. Each contender prepares what training would prepare once, and returns `attend(q, k, v)`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ds_attn
from ds_attn.cli.bench.cases import Case
from ds_attn.cli.bench.problem import Attend, Problem


class UnsupportedError(Exception):
    """The contender is not installed, or cannot do this case."""


@dataclass(frozen=True)
class Contender:
    name: str
    ours: bool
    deterministic: bool
    build: Callable[[Problem, bool], Attend]

    def prepare(self, problem: Problem) -> Attend:
        return self.build(problem, self.deterministic)


@dataclass(frozen=True)
class Lineup:
    backends: Sequence[str] = ("auto",)
    peers: Sequence[str] | None = None  # None: those that suit the case and the device
    deterministic: Sequence[bool] = (False,)
    extra: Sequence[Contender] = ()

    def contenders(self, problem: Problem) -> list[Contender]:
        peers = self.peers
        if peers is None:
            on_gpu = ["flex"] if problem.case.sparse else ["flash3", "cudnn", "flash2"]
            peers = on_gpu if problem.device.type == "cuda" else ["sdpa"]
        chosen = []
        for mode in self.deterministic:
            chosen += [Contender(name, True, mode, partial(ours, name)) for name in self.backends]
            chosen += [Contender(name, False, mode, _PEERS[name]) for name in peers]
        return [*chosen, *self.extra]


def ours(backend: str, problem: Problem, deterministic: bool) -> Attend:
    case = problem.case
    layout = None
    if case.sparse:
        layout = ds_attn.BlockLayout.from_mask(torch.from_numpy(case.block_mask()), case.sparse.block)
    return partial(
        ds_attn.attention,  # type: ignore[arg-type]
        causal=case.causal,
        packing=ds_attn.Packing.from_lengths(case.lengths) if case.packed else None,
        window=case.window,
        layout=layout,
        deterministic=deterministic,
        backend=backend,
    )


def _flash2(problem: Problem, deterministic: bool) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    case = problem.case
    _refuse_if(problem.device.type != "cuda", "needs a GPU")
    _refuse_if(case.sparse is not None, "no block-sparse attention")
    _refuse_if(deterministic, "no deterministic mode for a single call")
    if not case.packed and not case.window:
        return _sdpa_on(SDPBackend.FLASH_ATTENTION, case)

    offsets, longest = _offsets(problem), max(case.lengths)
    varlen: Callable[..., Tensor] = partial(varlen_attn, window_size=_window_size(case))  # type: ignore[assignment]
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # Older releases always allow it.
        varlen = partial(varlen, enable_gqa=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat = (tensor.flatten(0, -3) for tensor in (q, k, v))
        return varlen(*flat, offsets, offsets, longest, longest).view(q.shape)

    return attend


def _flash3(problem: Problem, deterministic: bool) -> Attend:
    case = problem.case
    _refuse_if(problem.device.type != "cuda", "needs a GPU")
    _refuse_if(case.sparse is not None, "no block-sparse attention")
    _refuse_if(deterministic and case.head_dim > 192, "no deterministic backward at this head size")
    try:
        import flash_attn_interface
    except ImportError as error:
        raise UnsupportedError(f"not installed ({error})") from error

    options = {"causal": case.causal, "deterministic": deterministic}
    function = partial(
        flash_attn_interface.flash_attn_varlen_func if case.packed else flash_attn_interface.flash_attn_func,
        window_size=_window_size(case) if case.window else (-1, -1),
        **options,
    )
    if not case.packed:
        return function
    offsets, longest = _offsets(problem), max(case.lengths)
    return lambda q, k, v: function(q, k, v, offsets, offsets, longest, longest)


def _cudnn(problem: Problem, deterministic: bool) -> Attend:
    case = problem.case
    _refuse_if(problem.device.type != "cuda", "needs a GPU")
    _refuse_if(bool(case.packed or case.window or case.sparse), "torch offers it for dense attention only")
    _refuse_if(deterministic, "no deterministic mode for a single call")
    return _sdpa_on(SDPBackend.CUDNN_ATTENTION, case)


def _flex(problem: Problem, deterministic: bool, *, tuned: bool) -> Attend:
    """Its backward has no atomics, so it stands in both modes."""
    from ds_attn.cli.bench import flex

    _refuse_if(problem.device.type != "cuda", "needs a GPU for its backward pass")
    _refuse_if(problem.case.packed and problem.case.sparse is not None, "no layout per packed document")
    return flex.prepare(problem, tuned=tuned)


def _sdpa(problem: Problem, deterministic: bool) -> Attend:
    """torch's own choice of kernel, one call per packed document, with a mask tensor where it needs one."""
    case = problem.case
    _refuse_if(deterministic and problem.device.type == "cuda", "no deterministic mode for a single call")
    mask = None
    if case.window or case.sparse:
        positions = torch.arange(max(case.lengths), device=problem.device)
        heads = torch.arange(case.heads, device=problem.device)[:, None, None]
        mask = case.visible(heads, positions[:, None], positions)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length = q.shape[1]
        return _call_sdpa(q, k, v, case.causal, None if mask is None else mask[..., :length, :length])

    def packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        documents = zip(*(tensor[None].split(list(case.lengths), 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([dense(*document) for document in documents], 1).squeeze(0)

    return packed if case.packed else dense


_PEERS: dict[str, Callable[[Problem, bool], Attend]] = {
    "flash2": _flash2,
    "flash3": _flash3,
    "cudnn": _cudnn,
    "flex": partial(_flex, tuned=False),
    "flex-tuned": partial(_flex, tuned=True),
    "sdpa": _sdpa,
}


def _sdpa_on(backend: SDPBackend, case: Case) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return _call_sdpa(q, k, v, case.causal)

    return attend


def _call_sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None = None) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None, enable_gqa=grouped)
    return out.transpose(1, 2)


def _offsets(problem: Problem) -> Tensor:
    return torch.tensor([0, *accumulate(problem.case.lengths)], dtype=torch.int32, device=problem.device)


def _window_size(case: Case) -> tuple[int, int]:
    return (case.window - 1 if case.window else -1, 0 if case.causal else -1)


def _refuse_if(condition: bool, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)
