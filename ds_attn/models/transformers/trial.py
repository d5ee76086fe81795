"""Tries a model as it loads: its layers must give what its own forward gives each document alone."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel
from transformers.utils import logging

from ds_attn.compat.transformers.configure import attention_modules, configure_model
from ds_attn.compat.transformers.mixing import token_mixers
from ds_attn.config.section import Section
from ds_attn.models.transformers.dummy import Shortcuts, build_dummy, without_gpu_kernels
from ds_attn.models.transformers.layers import ModelTraits, layer_makers
from ds_attn.models.transformers.outline import Outline, WatchedPass, outline_of
from ds_attn.models.transformers.router_loss import find_router_loss
from ds_attn.models.transformers.skeleton import model_class_of, parse_config
from ds_attn.parallel.mesh import Mesh
from ds_attn.pipeline.transport import Parcel

_TOLERANCE = 2e-4  # of the hidden states' size. Rounding gives under 1e-5, and a leak over 1e-2
_LONG, _SHORT, _TRUNK = 13, 11, 5  # tokens. The two lengths are close enough to share a padded batch
_MEDIA_TOKEN = re.compile(r"(image|video|audio)_token_(id|index)")


class TrialText:
    """Two documents that start alike, and a shorter one."""

    def __init__(self, vocab_size: int, special: set[int]) -> None:
        plain = torch.tensor([token for token in range(min(vocab_size, 1000)) if token not in special])
        drawn = plain[torch.randint(len(plain), (3, _LONG), generator=torch.Generator().manual_seed(0))]
        drawn[1, :_TRUNK] = drawn[0, :_TRUNK]
        self.pair, self.single = drawn[:2], drawn[2:, :_SHORT]

    @staticmethod
    def row(pair: Tensor, single: Tensor, as_tree: bool) -> Tensor:
        """All three in one row, from any values that they have for each token."""
        return torch.cat([single[0], pair[0], pair[1, _TRUNK * as_tree :]])[None]


def try_model(contents: Mapping[str, Any]) -> ModelTraits:
    """Raises a ValueError if the model cannot be cut into layers that give its results."""
    return _try_model(json.dumps(contents, sort_keys=True, default=str))


@functools.lru_cache(maxsize=4)
def _try_model(config_json: str) -> ModelTraits:
    contents = json.loads(config_json)
    config = parse_config(contents)
    model_class_of(config)
    try:
        with undisturbed():
            return _traits(contents, config)
    except Exception as error:  # the model's own code may raise anything
        reason = error if isinstance(error, ValueError) else f"trying it on text raised {error!r}"
        raise ValueError(
            f"This {config.model_type} model cannot be split into stages: {reason}. Without stages, "
            "Transformers' own model trains under ds_attn.initialize, with any ZeRO stage."
        ) from error


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """The trial neither feels the caller's modes, nor leaves a trace in its generator or log."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        logging.set_verbosity(verbosity)


def _traits(contents: dict[str, Any], config: Any) -> ModelTraits:
    whole, text_config = build_dummy(contents, "eager"), config.get_text_config()
    head = whole.get_output_embeddings()
    if type(head).forward is not nn.Linear.forward:
        raise ValueError("its head is not one linear layer")
    ids = {
        key: value for part in (text_config, config) for key, value in vars(part).items() if "token_i" in key
    }
    media = tuple(value for key, value in ids.items() if _MEDIA_TOKEN.fullmatch(key) and value is not None)
    text = TrialText(head.out_features, set(pytree.tree_leaves(ids)))
    with without_gpu_kernels(whole):
        runs = WatchedPass(whole, text.pair), WatchedPass(whole, text.single)
        outline = outline_of(whole, *runs)
        if not runs[0].hidden.isfinite().all():
            raise ValueError("its results on made-up weights are not finite, so they cannot be checked")
        if not _agree(*runs[0].hidden[:, :_TRUNK]):
            is_encoder = getattr(config, "is_decoder", True) is False
            advice = ' (see "is_decoder" in its config)' if is_encoder else ""
            raise ValueError(f"it is not causal: a token's output depends on later tokens{advice}")
        traits = _best_way(contents, whole, outline, text, runs)
        asks = any(getattr(part, "output_router_logits", False) for part in (config, text_config))
        router_loss = find_router_loss(whole, text.pair) if asks else None
    follows_length = bool(re.search("'(dynamic|longrope)'", str(getattr(text_config, "rope_parameters", ""))))
    return replace(traits, media_tokens=media, router_loss=router_loss, rotary_follows_length=follows_length)


def _best_way(
    contents: dict[str, Any],
    whole: PreTrainedModel,
    outline: Outline,
    text: TrialText,
    runs: tuple[WatchedPass, WatchedPass],
) -> ModelTraits:
    """Packed rows on our attention if that is exact, and else regrouped documents on the best that is."""

    def fault(attention: str, why_regrouped: str | None) -> str | None:
        try:
            dummy = build_dummy(contents, attention)  # a new one, in case running has changed the first
            if attention == "ds_attn" and not attention_modules(dummy):
                return "its blocks do not call Transformers' attention interface"
            exact = _is_exact(dummy, ModelTraits(name, outline, attention, why_regrouped), text, runs)
        except Exception as error:  # the model's own code may raise anything
            return f"{type(error).__name__}: {error}"
        return None if exact else "its results change"

    # A trial on short text may not show these two.
    name, mixers = contents["model_type"], token_mixers(whole.config.get_text_config())
    reason = mixers and f"its {mixers} pass information between tokens"
    reason = reason or (outline.counts_places and f"{outline.counts_places} numbers a row's tokens by itself")
    if not reason and not fault("ds_attn", None):
        return ModelTraits(name, outline, "ds_attn", None)
    guess = "it numbers a row's tokens by itself, or mixes them outside attention"
    if not (with_ours := fault("ds_attn", reason or guess)):
        return ModelTraits(name, outline, "ds_attn", reason or guess)
    reason = reason or f"it does not run on ds_attn's attention ({with_ours})"
    for attention in "sdpa", "eager":
        if not (last := fault(attention, reason)):
            return ModelTraits(name, outline, attention, reason)
    raise ValueError(f"its blocks do not run one by one on padded documents ({last})")


def _is_exact(
    dummy: PreTrainedModel, traits: ModelTraits, text: TrialText, runs: tuple[WatchedPass, WatchedPass]
) -> bool:
    """A tree is the hardest row: what gives each path its own results also packs, and splits across ranks."""
    as_tree = traits.why_regrouped is None
    pair, single = (torch.arange(ids.shape[1]).expand(ids.shape) for ids in (text.pair, text.single))
    ids = nn.functional.pad(text.row(text.pair, text.single, as_tree), (0, 2), value=int(text.single[0, 0]))
    positions = nn.functional.pad(text.row(pair, single, as_tree), (0, 2), value=-1)
    hidden = run_layers(dummy, traits, Section(branches=as_tree), ids, positions)
    return _agree(hidden[:, :-2], text.row(runs[0].hidden, runs[1].hidden, as_tree))


def run_layers(
    dummy: PreTrainedModel, traits: ModelTraits, section: Section, ids: Tensor, positions: Tensor
) -> Tensor:
    """What the head is given, if every layer is recomputed and on a stage of its own."""
    *layers, _ = (make() for make in layer_makers(dummy, traits))
    value: Any = ids, positions
    with Shortcuts(dummy):
        for layer in layers:
            layer.configure_ds_attn(section, Mesh())
            configure_model(layer, section, Mesh())
            layer(pytree.tree_map_only(Tensor, Tensor.clone, value))
            value = Parcel.of(layer(value), type(layer).__name__).value()
    return value


def _agree(got: Tensor, want: Tensor) -> bool:
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    return got.shape == want.shape and bool(errors.max() < _TOLERANCE)
