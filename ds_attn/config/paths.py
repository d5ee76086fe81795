"""A config's values by their dotted paths, such as "optimizer.params.lr"."""

from collections.abc import Iterator, Mapping
from typing import Any


def value_at(config: Mapping[str, Any], path: str) -> Any:
    """None if the key, or a section on the way to it, is missing."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def is_set(config: Mapping[str, Any], path: str) -> bool:
    return value_at(config, path) not in (None, False)


def leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The path, section and key of each value that is no section. The caller may change or delete it."""
    for key, value in list(section.items()):
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", section, key
