"""`ds_attn.Attention` restated naively around the fp64 oracle, and packed batches to feed it."""

import torch

from tests.oracle import Document, oracle


def packed_positions(*rows, length):
    """Position ids for rows of document lengths, padded with -1."""
    positions = torch.full((len(rows), length), -1)
    for row, lengths in enumerate(rows):
        positions[row, : sum(lengths)] = torch.cat([torch.arange(size) for size in lengths])
    return positions


def packed_batch(*rows, length, vocab_size, seed):
    """`((input_ids, position_ids), labels)`, with no label on padding."""
    generator = torch.Generator().manual_seed(seed)
    positions = packed_positions(*rows, length=length)
    ids, labels = torch.randint(vocab_size, (2, *positions.shape), generator=generator)
    return (ids.clone(), positions), labels.masked_fill(positions < 0, -100)


def documents_in(position_ids):
    documents = []
    for row, positions in enumerate(position_ids.tolist()):
        for place, position in enumerate(positions):
            if position == 0:
                tokens = []
                documents.append(Document(row, tokens, tokens))
            if position >= 0:
                tokens.append(place)
    return documents


def naive_attention(module, hidden, position_ids, causal=True, **options):
    """It takes the module's weights and sizes, and nothing else from it."""
    dim = module.head_dim
    qkv = (hidden @ module.qkv_proj.weight.T).unflatten(-1, (-1, dim)).double()
    q, k, v = qkv.split([module.num_heads, module.num_kv_heads, module.num_kv_heads], dim=2)
    angles = position_ids[..., None, None] * 10000.0 ** -(torch.arange(0, dim, 2).double() / dim)

    def rotated(heads):
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    out, _ = oracle(rotated(q), rotated(k), v, documents=documents_in(position_ids), causal=causal, **options)
    return out.flatten(2).to(hidden.dtype) @ module.o_proj.weight.T
