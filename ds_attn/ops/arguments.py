"""The arguments of `attention`, each declared once: its name, its type, its check and its default.

A checked value goes to the field of the same name in `Inputs` or `Options`. The signatures of `attention` and
`explain` follow from this class, and the compiled operators' schema from those two.
"""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor

from ds_attn.backends.interface import Inputs, Options
from ds_attn.ops import checks
from ds_attn.ops.layout import BlockLayout
from ds_attn.ops.packing import Packing

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(eq=False)
class Arguments:
    q: Tensor
    k: Tensor
    v: Tensor
    _: KW_ONLY
    causal: Annotated[bool, checks.flag] = False
    scale: Annotated[float | None, checks.finite] = None
    packing: Annotated[Packing | None, partial(checks.instance_of, Packing)] = None
    window: Annotated[checks.Window | None, checks.sides] = None
    layout: Annotated[BlockLayout | None, partial(checks.instance_of, BlockLayout)] = None
    softcap: Annotated[float | None, checks.positive] = None
    sinks: Annotated[Tensor | None, checks.per_head] = None
    alibi_slopes: Annotated[Tensor | None, checks.slopes] = None
    bias: Annotated[Tensor | None, checks.per_pair] = None
    dropout_p: Annotated[float, checks.fraction] = 0.0
    deterministic: Annotated[bool | None, checks.flag] = None
    return_lse: bool = False
    backend: Annotated[str, checks.backend_name] = "auto"
    sm_margin: Annotated[int, checks.count] = 0

    def inputs(self) -> Inputs:
        """The checked tensors, less the seed. Packed `q`, `k` and `v` keep their three axes."""
        q, k, v = checks.qkv(self.q, self.k, self.v, packed=self.packing is not None)
        return Inputs(q, k, v, **self._checked(TENSOR_KEYWORDS, q, k))

    def options(self) -> Options:
        """The checked settings. It checks `packing` and `backend` too, which are no business of a backend."""
        settings = self._checked(_SETTING_KEYWORDS)
        settings.pop("packing", None)
        settings.pop("backend")
        left, right = settings.pop("window", (None, None))
        settings.update(left=left, right=0 if settings.pop("causal") else right)
        if self.scale is None:
            settings["scale"] = self.q.shape[-1] ** -0.5
        if self.deterministic is None:
            settings["deterministic"] = torch.are_deterministic_algorithms_enabled()
        if self.layout is not None:
            self.layout._check_heads(self.q.shape[-2])
        return Options(**settings)

    def _checked(self, names: tuple[str, ...], *context: Tensor) -> dict[str, Any]:
        """Leaves out what is None by default and was not given."""
        given = [name for name in names if getattr(self, name) is not None or name not in _OPTIONAL]
        return {name: _CHECKS[name](name, getattr(self, name), *context) for name in given}


_CHECKS = {
    item.name: get_args(item.type)[1] for item in fields(Arguments) if hasattr(item.type, "__metadata__")
}
_OPTIONAL = tuple(item.name for item in fields(Arguments) if item.default is None)
TENSOR_KEYWORDS = tuple(name for name in _CHECKS if name in Inputs._fields)
_SETTING_KEYWORDS = tuple(name for name in _CHECKS if name not in Inputs._fields)


def with_signature_of(
    declaration: Callable[Parameters, Any],
) -> Callable[[Callable[..., Result]], Callable[Parameters, Result]]:
    """Shows `help`, editors and type checkers the fields of a dataclass in place of `**keywords`."""

    def decorate(function: Any) -> Any:
        types = get_type_hints(declaration)
        parameters = inspect.signature(declaration).parameters.values()
        function.__signature__ = inspect.signature(function).replace(
            parameters=[parameter.replace(annotation=types[parameter.name]) for parameter in parameters]
        )
        return function

    return decorate
