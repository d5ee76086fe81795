"""Moves tokens between a padded batch and the packed form that the varlen functions take."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input` for a residual connection."""
    return index_first_axis(input, indices), input


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """`[tokens, ...]` back to `[batch, seqlen, ...]`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drops the tokens of `[batch, seqlen, ...]` that neither mask marks.

    Returns the tokens, their places in the flattened batch, `cu_seqlens`, the longest length, and how many
    tokens of each row `attention_mask` marks.
    """
    kept = attention_mask.bool() if unused_mask is None else attention_mask.bool() | unused_mask.bool()
    return *_unpad(hidden_states, kept, kept.sum(-1)), attention_mask.bool().sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for rows of several documents. The mask lists a row's lengths, then zeros."""
    places = torch.arange(attention_mask_in_length.shape[-1], device=attention_mask_in_length.device)
    kept = places < attention_mask_in_length.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, attention_mask_in_length[attention_mask_in_length != 0])


def _unpad(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if hidden_states.shape[:2] != kept.shape:
        raise ValueError(f"the mask is {list(kept.shape)}, but hidden_states is {list(hidden_states.shape)}")
    indices, lengths = kept.flatten().nonzero()[:, 0], pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
