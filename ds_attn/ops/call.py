"""One checked call, from the user's tensors to a backend and back. Eager and compiled code share it."""

from typing import NamedTuple

from torch import Tensor

from ds_attn import backends
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, Passes
from ds_attn.ops.placement import Contents, Placement, dense_placement
from ds_attn.ops.rearranged import Batched, Rearranged


class CheckedCall(NamedTuple):
    """Everything about a call but its tensors."""

    backend: Passes
    documents: Documents
    options: Options

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp as `[batch, heads, q]`."""
        return self.backend.forward(inputs, self.documents, self.options)

    def backward(
        self, inputs: Inputs, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
    ) -> Gradients:
        return self.backend.backward(inputs, self.documents, self.options, out, lse, dout, dlse)


def for_each_input(gradients: Gradients) -> list[Tensor | None]:
    """In the order of `Inputs`, as autograd wants them."""
    return [getattr(gradients, name, None) for name in Inputs._fields]


def place(inputs: Inputs, contents: Contents | None, options: Options) -> Placement:
    """Where the documents lie in these tensors. Raises if they do not fit."""
    q_shape = inputs.q.shape
    shape = q_shape[0] if len(q_shape) == 4 else 1, q_shape[-3], inputs.k.shape[-3]
    if contents is not None:
        contents.check(options)
    placement = dense_placement(*shape) if contents is None else contents.place(*shape)
    slopes, count = inputs.alibi_slopes, len(placement.documents.row)
    if slopes is not None and slopes.shape[0] not in (1, count):
        raise ValueError(f"alibi_slopes has {slopes.shape[0]} rows, but there are {count} documents")
    if placement.flattened and inputs.bias is not None:
        raise ValueError(
            "bias cannot cover a document that crosses rows of the batch: pass a batch of one row"
        )
    return placement


def prepare(inputs: Inputs, contents: Contents | None, options: Options, backend_name: str) -> CheckedCall:
    placement = place(inputs, contents, options)
    backend: Passes = backends.select(backend_name, inputs, options)
    if placement.flattened or placement.q_order is not None or placement.k_order is not None:
        backend = Rearranged(backend, placement)
    if inputs.q.ndim == 3 and backend is not backends.load("cuda"):  # which alone takes packed tensors
        backend = Batched(backend)
    return CheckedCall(backend, placement.documents, options)
