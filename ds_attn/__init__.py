"""Fast attention for DeepSpeed training, with exact gradients in every mode."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ds_attn.version import __version__ as __version__

if TYPE_CHECKING:
    from ds_attn.cluster.joining import init_distributed as init_distributed
    from ds_attn.losses.added import add_loss as add_loss
    from ds_attn.losses.added import collect_losses as collect_losses
    from ds_attn.losses.log_probs import token_log_probs as token_log_probs
    from ds_attn.losses.token_loss import TokenLoss as TokenLoss
    from ds_attn.nn import Attention as Attention
    from ds_attn.ops import BlockLayout as BlockLayout
    from ds_attn.ops import Packing as Packing
    from ds_attn.ops import attention as attention
    from ds_attn.ops import explain as explain
    from ds_attn.runtime.checkpointing import checkpoint as checkpoint
    from ds_attn.runtime.frozen_rows import freeze_rows as freeze_rows
    from ds_attn.startup.enable import enable as enable
    from ds_attn.startup.initialize import initialize as initialize

# Names load on first use, so that importing the package loads neither torch nor DeepSpeed.
_HOMES = {
    "Attention": "nn",
    "BlockLayout": "ops",
    "Packing": "ops",
    "TokenLoss": "losses.token_loss",
    "add_loss": "losses.added",
    "attention": "ops",
    "checkpoint": "runtime.checkpointing",
    "collect_losses": "losses.added",
    "enable": "startup.enable",
    "explain": "ops",
    "freeze_rows": "runtime.frozen_rows",
    "init_distributed": "cluster.joining",
    "initialize": "startup.initialize",
    "token_log_probs": "losses.log_probs",
}
__all__ = list(_HOMES)
_SUBPACKAGES = ("compat", "nn", "pipeline")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBPACKAGES})
