"""Ways in for code written against other libraries."""

from ds_attn.compat import flash_attn

__all__ = ["flash_attn"]
