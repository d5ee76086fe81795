"""The DeepSpeed versions whose internals we have tested, and the way we swap one of them for a while."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

TESTED_VERSIONS = ("0.19.8", "0.20.3", "0.20.4")


def warn_if_untested(version: str) -> None:
    if version.partition("+")[0] not in TESTED_VERSIONS:
        warnings.warn(
            f"ds_attn relies on DeepSpeed's internals and was tested with {', '.join(TESTED_VERSIONS)}, "
            f"not with {version}. Run its tests, or `pip install deepspeed=={TESTED_VERSIONS[-1]}`.",
            stacklevel=3,
        )


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within the block, `owner.name` is `value`. It must exist: a renamed internal is then an error."""
    # Reading a class's attribute unwraps it, and a method of an extension would then come back unbound.
    original = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
