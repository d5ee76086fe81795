"""Runs what is wide on a tile of tokens at a time: the "tile_tokens" key."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_attn._deepspeed.parameters import is_sharded
from ds_attn.runtime.checkpointing import CheckpointSettings, checkpoint_modules


def in_tiles(
    function: Callable[[Tensor], Tensor],
    hidden: Tensor,
    tile_tokens: int,
    owner: nn.Module,
    replicas: ProcessGroup | None,
) -> Tensor:
    """`function(hidden)`, which treats each token alone and uses the parameters of `owner`.

    The backward pass runs each tile again, so only one tile's intermediate results exist at a time.
    """
    tokens = hidden.shape[:-1].numel()
    count = -(-tokens // tile_tokens)
    if replicas is not None and any(map(is_sharded, owner.parameters())):
        # ZeRO-3 gathers the weights for each tile, so all ranks need as many as the longest.
        most = torch.tensor(count, device=hidden.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group=replicas)
        count = int(most)
    if count <= 1:
        return function(hidden)
    sizes = [(tokens + index) // count for index in range(count)]
    tiles = hidden.reshape(1, tokens, hidden.shape[-1]).split(sizes, 1)
    with CheckpointSettings({}).in_force():  # a tile is not worth a trip to the host
        results = [checkpoint_modules([owner], function, tile) for tile in tiles]
    return torch.cat(results, 1).view(*hidden.shape[:-1], -1)
