"""Attention as a module, and the parts that it is built from."""

from ds_attn.nn.attention import Attention
from ds_attn.nn.rotary import Rotary

__all__ = ["Attention", "Rotary"]
