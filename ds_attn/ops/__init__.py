"""The attention function and the descriptions of its input."""

from ds_attn.ops.function import attention, explain
from ds_attn.ops.layout import BlockLayout
from ds_attn.ops.packing import Packing, shared_packing

__all__ = ["BlockLayout", "Packing", "attention", "explain", "shared_packing"]
