"""Decoders as DeepSpeed pipelines: layers, model import and export, and the trainer.

Names load on first use, so that a launcher can set up its environment before torch and DeepSpeed load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_attn.losses.causal_lm import causal_lm_loss as causal_lm_loss
    from ds_attn.models import Lora as Lora
    from ds_attn.models import from_config as from_config
    from ds_attn.models import from_pretrained as from_pretrained
    from ds_attn.models import load_weights as load_weights
    from ds_attn.models import save_pretrained as save_pretrained
    from ds_attn.pipeline.boundary import keep_grads as keep_grads
    from ds_attn.pipeline.layers import AttentionLayer as AttentionLayer
    from ds_attn.pipeline.layers import EmbeddingLayer as EmbeddingLayer
    from ds_attn.pipeline.layers import HeadLayer as HeadLayer
    from ds_attn.pipeline.layers import MlpLayer as MlpLayer
    from ds_attn.pipeline.layers import NormLayer as NormLayer
    from ds_attn.pipeline.module import PipelineModule as PipelineModule
    from ds_attn.pipeline.specs import decoder_specs as decoder_specs

_HOMES = {
    "pipeline.boundary": ["keep_grads"],
    "pipeline.layers": ["AttentionLayer", "EmbeddingLayer", "HeadLayer", "MlpLayer", "NormLayer"],
    "losses.causal_lm": ["causal_lm_loss"],
    "models": ["Lora", "from_config", "from_pretrained", "load_weights", "save_pretrained"],
    "pipeline.module": ["PipelineModule"],
    "pipeline.specs": ["decoder_specs"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ds_attn.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
