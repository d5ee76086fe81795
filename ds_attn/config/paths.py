"""A config's values by their dotted paths, such as "optimizer.params.lr"."""

from collections.abc import Iterator, Mapping
from typing import Any

MOST_LEVELS = 100
_SCALARS = (int, str, float)  # passed over without a call, since a row of data has thousands


def value_at(config: Mapping[str, Any], path: str) -> Any:
    """None if the key, or a section on the way to it, is missing."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def is_set(config: Mapping[str, Any], path: str) -> bool:
    return value_at(config, path) not in (None, False)


def is_too_deep(value: Any, levels: int = MOST_LEVELS) -> bool:
    """Whether it nests more lists and objects than that."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items if type(item) not in _SCALARS)


def leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The path, section and key of each value that is no section. The caller may change or delete it."""
    for key, value in list(section.items()):
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", section, key
