"""Where this rank stands among the job's ranks: stages × replicas × sequence ranks × model ranks."""

from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch.distributed import ProcessGroup

from ds_attn.parallel.collectives import gather_objects, rank_in, size_of


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups. A group of one rank is None, so `Mesh()` is one plain process."""

    tensor: ProcessGroup | None = None  # the model ranks, which split a layer's weights
    sequence: ProcessGroup | None = None  # the ranks that split a micro-batch's tokens
    data: ProcessGroup | None = None  # the ranks that average gradients: replicas × sequence ranks
    pipeline: ProcessGroup | None = None  # one rank of each stage
    ulysses: ProcessGroup | None = None  # neighbours in `sequence`, which trade tokens for heads
    context: ProcessGroup | None = None  # those with the same place in each `ulysses`, which trade keys

    @property
    def replica(self) -> int:
        return rank_in(self.data) // size_of(self.sequence)

    @property
    def replicas(self) -> int:
        return size_of(self.data) // size_of(self.sequence)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # layers hold it, and a process group cannot be copied


def cut_into_runs(group: ProcessGroup | None, size: int) -> ProcessGroup | None:
    """Cut every rank's `group` into runs of `size` ranks, and return this rank's. All ranks must call it."""
    return _subgroup(group, [slice(at, at + size) for at in range(0, size_of(group), size)])


def cut_across_runs(group: ProcessGroup | None, size: int) -> ProcessGroup | None:
    """The ranks that have this rank's place in each of those runs."""
    return _subgroup(group, [slice(at, None, size) for at in range(size)])


def _subgroup(group: ProcessGroup | None, parts: list[slice]) -> ProcessGroup | None:
    if group is None or len(parts) == group.size():
        return None
    if len(parts) == 1:
        return group
    groups = gather_objects(tuple(dist.get_process_group_ranks(group)), dist.group.WORLD)
    return dist.new_subgroups_by_enumeration(
        [list(ranks[part]) for ranks in sorted(set(groups)) for part in parts]
    )[0]
