"""Importing this module makes `attn_implementation="ds_attn"` available to Transformers models."""

from transformers import AttentionInterface, AttentionMaskInterface

from ds_attn.compat.transformers.forward import attention_forward
from ds_attn.compat.transformers.masks import describe_mask

AttentionInterface.register("ds_attn", attention_forward)
AttentionMaskInterface.register("ds_attn", describe_mask)
