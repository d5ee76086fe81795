"""Between a model's tensors and its files', which Transformers renames, stacks and fuses as it loads."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ds_attn.checkpoints.names import check_names
from ds_attn.models.files import NamedTensors, Readers, StoredTensors, main_dtype
from ds_attn.models.storage import Storage, cast, check_tie
from ds_attn.models.transformers.adapters import weight_changes
from ds_attn.models.transformers.skeleton import copy_parts, initialize, materialize

_OLD_BUFFERS = [r"\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$"]  # which models now compute


@dataclass
class _Group:
    """Tensors of the files that together become some of the model's."""

    first: str  # the first of the model's
    converter: WeightConverter | None  # None for one tensor that is only renamed
    sources: dict[str, str | None] = field(default_factory=dict)  # each with the pattern that it matched
    targets: list[str] = field(default_factory=list)
    written_as: dict[str, str] = field(default_factory=dict)  # the sources, by the reverse converter's names


class ConvertingStorage(Storage):
    """An export has the names and forms of the pretrained files, whose meta tensors are `headers`."""

    def __init__(
        self,
        model: PreTrainedModel,
        adapted: nn.Module,
        idle: list[str],
        headers: Mapping[str, Tensor] | None,
    ) -> None:
        self._model, self._idle, self._changes = model, idle, weight_changes(adapted)
        self._state = model.state_dict(keep_vars=True)
        copies = getattr(model, "all_tied_weights_keys", None) or {}
        first_names: dict[Tensor, str] = {}
        for name in sorted(self._state, key=lambda name: name in copies):
            first_names.setdefault(self._state[name], name)
        super().__init__({name: first_names[t] for name, t in self._state.items() if first_names[t] != name})
        self._is_new = headers is None
        if headers is None:
            headers = revert_weight_conversion(model, {name: t.detach() for t, name in first_names.items()})
        self._headers, self._groups = headers, self._grouped(headers)
        in_idle = tuple(f"{path}." for path in idle)
        trained = (
            group for group in self._groups if not self.ties.get(group.first, group.first).startswith(in_idle)
        )
        rest = headers.keys() - {key for group in trained for key in group.sources}
        self.untrained_names = [] if self._is_new else sorted(rest)

    def _grouped(self, headers: Mapping[str, Tensor]) -> list[_Group]:
        transforms = get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix, groups = self._model.base_model_prefix, dict[str, _Group]()
        for key in sorted(headers, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state:
                name, pattern = rename_source_key(key, [], [], prefix, self._state)
            if name in self._state:
                groups.setdefault(name, _Group(name, by_pattern.get(pattern or ""))).sources[key] = pattern
        for group in groups.values():
            try:
                tensors = self._converted(group, headers.__getitem__)
                group.targets = list(tensors)
                ours = sorted(self._reverted(group, tensors), key=dot_natural_key)
                theirs = sorted(
                    group.sources, key=lambda key: dot_natural_key(rename_source_key(key, renamings, [])[0])
                )
                group.written_as = dict(zip(ours, theirs, strict=True))
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"The files' tensors for {group.first} do not fit together: {error}"
                ) from error
        return list(groups.values())

    def _converted(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.first: read(next(iter(group.sources)))}
        converter: Any = copy.deepcopy(group.converter)
        for key, pattern in group.sources.items():
            converter.add_tensor(group.first, key, pattern, functools.partial(read, key))
        return self._results(converter, group.first)

    def _reverted(self, group: _Group, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.first: tensors[group.first]}
        converter: Any = group.converter.reverse_transform()
        for name, tensor in tensors.items():
            first, pattern = converter.rename_source_key(name)
            converter.add_tensor(first, name, pattern, tensor)
        return self._results(converter, converter.rename_source_key(group.first)[0])

    def _results(self, converter: Any, first: str) -> dict[str, Tensor]:
        results = converter.convert(first, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def readers(self, stored: StoredTensors, needed: Collection[str]) -> Readers:
        def read(group: _Group, name: str) -> Tensor:
            return self._converted(group, stored.read)[name]

        readers: Readers = {}
        holders: dict[str, _Group] = {}
        groups = self._groups if stored.headers is self._headers else self._grouped(stored.headers)
        for group in groups:
            for name in group.targets:
                main = self.ties.get(name, name)
                if (other := holders.setdefault(main, group)) is not group:
                    check_tie(stored, next(iter(other.sources)), next(iter(group.sources)))
                readers.setdefault(main, functools.partial(read, group, name))
        may_lack = self._model._keys_to_ignore_on_load_missing or ()
        may_have = [*(self._model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        unmatched = stored.headers.keys() - {key for group in groups for key in group.sources}
        missing = [name for name in needed if name not in readers and not _matches(name, may_lack)]
        extra = [
            key for key in unmatched if not (_matches(key, may_have) or self._is_beside_text(key, groups))
        ]
        check_names(stored.folder, missing, extra)
        return readers

    def _is_beside_text(self, key: str, groups: list[_Group]) -> bool:
        """Whether the files are a larger model's, and this tensor lies outside its text model."""
        embedding = self._model.get_input_embeddings().weight
        source = next((next(iter(g.sources)) for g in groups if self._state[g.first] is embedding), "")
        text_model = re.match(r"(.*\.)?(language|text)_model\.", source)
        return text_model is not None and not key.startswith(text_model[0])

    def merged(self, name: str, weight: Tensor, adapters: Mapping[str, Tensor], scale: float) -> Tensor:
        return weight.float() + self._changes[name](adapters) if name in self._changes else weight

    def to_files(self, readers: Readers, dtype: torch.dtype) -> NamedTensors:
        written, is_half = set[str](), main_dtype(self._headers) != torch.float32
        for group in self._groups:
            names = {name: self.ties.get(name, name) for name in group.targets}
            if readers.keys() >= set(names.values()):
                written.update(names.values())
                reverted = self._reverted(group, {name: readers[main]() for name, main in names.items()})
                for ours, key in group.written_as.items():
                    is_wide = is_half and self._headers[key].dtype == torch.float32  # such as a router's bias
                    yield key, cast(reverted[ours], torch.float32 if is_wide else dtype)
        yield from super().to_files(
            {name: read for name, read in readers.items() if name not in written}, dtype
        )

    def untrained(self, source: StoredTensors | None, dtype: torch.dtype) -> NamedTensors:
        if not self._is_new:
            yield from super().untrained(source, dtype)
        elif self._idle:
            tree = copy_parts(self._model, self._idle)
            materialize(tree, self._model, torch.device("cpu"))
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                initialize(tree, self._model, set(tree.state_dict(keep_vars=True).values()))
            state = {name: t for name, t in tree.state_dict().items() if name not in self.ties}
            yield from self.to_files(
                {name: functools.partial(state.__getitem__, name) for name in state}, dtype
            )


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
