"""A module's tensors under its own names, which depend on no topology."""

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_attn._deepspeed.engine_state import expert_numbers
from ds_attn._deepspeed.parameters import is_split
from ds_attn.checkpoints.pieces import Entry
from ds_attn.nn.sharding import Shardable
from ds_attn.parallel.collectives import rank_in, size_of


def entries_of(model: nn.Module, tensor_group: ProcessGroup | None, we_split: bool) -> list[Entry]:
    """Its parameters and persistent buffers. A pipeline's layers have their numbers in the whole model.

    `we_split` says that our section has made the tensor ranks. In a program's own, any tensor may be cut in a
    way that we cannot know, so each rank's is stored apart, and loads on as many ranks.
    """
    rank, ranks = rank_in(tensor_group), size_of(tensor_group)
    found: dict[Tensor, Entry] = {}
    for prefix, module in _prefixed_modules(model):
        splits = module.splits() if isinstance(module, Shardable) and module.tensor_group else {}
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for attribute, tensor in (*parameters, *buffers):
            if attribute in module._non_persistent_buffers_set:
                continue
            name, split = prefix + attribute, splits.get(attribute)
            if ranks > 1 and not split and (is_split(tensor) or not we_split):
                name += f"#{rank}of{ranks}"
            if tensor in found:
                found[tensor] = dataclasses.replace(found[tensor], aliases=(*found[tensor].aliases, name))
            else:
                found[tensor] = Entry(tensor, (name,), (), split, rank, ranks)
    return list(found.values())


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        prefix + "_extra_state": module
        for prefix, module in _prefixed_modules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def check_names(folder: Path, missing: Collection[str], unexpected: Collection[str]) -> None:
    for problem, wrong in ("lacks", sorted(missing)), ("has unexpected", sorted(unexpected)):
        if wrong:
            more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
            raise ValueError(f"{folder} {problem} tensors: {', '.join(wrong[:3])}{more}")


def _prefixed_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With the prefix of each one's tensors, once for each name that it has."""
    experts = expert_numbers(model)

    def walk(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, module
        for name, child in module._modules.items():
            if child is not None:
                is_wrapped = name == "_orig_mod"  # by torch.compile
                yield from walk(prefix if is_wrapped else f"{prefix}{experts.get(child, name)}.", child)

    return walk("", model)
