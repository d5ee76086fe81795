"""Splits one backward pass in two: the inputs' gradients now, and the weights' later.

The autograd graph has an input side, the nodes that lead to an input, and a weight side, the rest. A *fork*
is a node of the input side with an edge to the weight side, such as a linear layer's matmul. The input pass
runs the input side, and notes what each fork was given. The weight pass calls each fork again for its other
gradients, and runs the weight side from there. That call bypasses autograd's engine, so no hook fires twice.

A Function in Python is called twice only if its class says `splittable = True`: its backward then makes just
the gradients that `ctx.needs_input_grad` asks for, and overwrites neither what it is given nor what it saved.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, _engine_run_backward, get_gradient_edge
from torch.utils.checkpoint import GraphExecGroup, _Holder

# The weight pass accumulates whenever it has made this many elements of gradient, which bounds its memory.
_ELEMENTS_AT_ONCE = 2**25


class CannotSplit(Exception):
    """Raised before anything has run. The message names what stands in the way."""


class _Fork:
    def __init__(self, node: Any, edges: dict[int, GradientEdge]) -> None:
        self.node = node
        self.edges = edges  # to the weight side, by their place among the node's
        self.is_python = isinstance(node, BackwardCFunction)
        # Any other Function in Python makes all of its gradients at once, and may not bear a second call.
        self.runs_twice = not self.is_python or getattr(node._forward_cls, "splittable", False)
        self.kept: Sequence[Tensor | None] = ()
        self.versions: list[int] = []
        if self.is_python and self.runs_twice:
            # A Function counts its arguments, and its node only the tensors among them.
            places = (place for place, (child, _) in enumerate(node.next_functions) if child is not None)
            self.places = [next(places) if needed else None for needed in node.needs_input_grad]

    def ask_for(self, *, weights: bool) -> None:
        """Autograd tells its own nodes which gradients are wanted, but not a Function in Python."""
        if self.is_python and self.runs_twice:
            wanted = (place is not None and (place in self.edges) == weights for place in self.places)
            self.node.needs_input_grad = tuple(wanted)

    def note(self, results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        self.kept = given if self.runs_twice else [results[place] for place in self.edges]
        self.versions = _versions(self.kept)

    def weight_gradients(self) -> list[tuple[GradientEdge, Tensor]]:
        gradients, self.kept = self.kept, ()
        if _versions(gradients) != self.versions:
            raise RuntimeError(
                f"a hook or a Function changed the gradient of {self.node.name()} in place, and the weights' "
                'gradients still need it. Return a new tensor there, or use the schedule "1f1b".'
            )
        if self.runs_twice and self.versions:
            results = self._call(gradients)
            gradients = [results[place] for place in self.edges]
            _release_saved_tensors(self.node)
        pairs = zip(self.edges.values(), gradients, strict=False)
        return [(edge, gradient) for edge, gradient in pairs if gradient is not None]

    def _call(self, gradients: Sequence[Tensor | None]) -> Any:
        if not self.is_python:
            return self.node(*gradients)
        self.ask_for(weights=True)
        device = next(gradient.device for gradient in gradients if gradient is not None)
        given = [  # as autograd does, zeros for an output that nothing has used
            torch.zeros(output.shape, dtype=output.dtype, device=device) if gradient is None else gradient
            for gradient, output in zip(gradients, self.node._input_metadata, strict=True)
        ]
        results = self.node.apply(*given)
        return dict(zip(self.places, results if isinstance(results, tuple) else [results], strict=False))


class SplitBackward:
    """`root.backward()` as `input_pass()` and then `weight_pass()`. `inputs` are leaves."""

    def __init__(self, root: Tensor | None, inputs: Sequence[Tensor]) -> None:
        self._root = root  # it owns the graph: in torch 2.11 a Function's context does not own its node
        self._inputs = inputs
        self._input_side = {} if root is None else _nodes_leading_to(inputs, root)
        self._forks = _find_forks(self._input_side)
        self._recomputation = GraphExecGroup()  # checkpointed segments are recomputed once for both passes

    def input_pass(self) -> None:
        if self._root is None or not self._input_side:
            return
        rerun = {fork.node for fork in self._forks if fork.runs_twice}
        for saved in (saved for node in rerun for saved in _saved_tensors(node)):
            if isinstance(saved.data, _Holder):
                saved.data.handles = _KeptHandles(saved.data.handles)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._recomputation)
            for fork in self._forks:
                stack.enter_context(fork.node.register_hook(fork.note))
                fork.ask_for(weights=False)
            if any("CompiledFunction" in node.name() for node in self._input_side):
                # Compiled code that overwrites what it saved refuses `retain_graph`, but it runs only once.
                stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
            backward_to(self._inputs, self._root, retain_graph=True)
        for node in self._input_side.keys() - rerun:
            _release_saved_tensors(node)

    def weight_pass(self) -> None:
        if self._root is not None and not self._input_side:  # all is weight side
            self._root.backward()
            return
        with self._recomputation:
            for forks in _independent_runs(self._forks):
                _run_weight_side(_call_again(forks))


def _nodes_leading_to(inputs: Sequence[Tensor], root: Tensor) -> dict[Node, None]:
    """In an order that depends on the graph alone, since the weight side may hold collectives."""
    found = {get_gradient_edge(leaf).node: None for leaf in inputs}
    start = get_gradient_edge(root).node
    seen, path = {start, *found}, [(start, iter(start.next_functions))] if inputs else []
    while path:
        node, edges = path[-1]
        child = next((child for child, _ in edges if child is not None and child not in seen), None)
        if child is not None:
            seen.add(child)
            path.append((child, iter(child.next_functions)))
        elif path.pop() and any(child in found for child, _ in node.next_functions):
            found[node] = None
    return found if start in found else {}


def _find_forks(input_side: dict[Node, None]) -> list[_Fork]:
    forks = []
    for node in reversed(input_side):
        if isinstance(node, BackwardCFunction) and "checkpoint" in node.name().lower():
            raise CannotSplit(f"a reentrant checkpoint ({node.name()})")
        edges = {
            place: GradientEdge(child, index)
            for place, (child, index) in enumerate(node.next_functions)
            if child is not None and child not in input_side
        }
        if edges:
            forks.append(_Fork(node, edges))
            _check(forks[-1])
    return forks


def _check(fork: _Fork) -> None:
    name = fork.node.name()
    with fork.node.register_hook(fork.note) as handle:
        if len(handle.hooks_dict_ref()) > 1:  # it expects all of the node's gradients at once
            raise CannotSplit(f"a hook on the node {name}")
    if not fork.runs_twice:
        return
    if type(fork.node).__name__ in ("CopySlices", "CppFunction"):  # they do not show what they have saved
        raise CannotSplit(
            f"an operation with a weight that is in place on a view, or an extension's ({name})"
        )
    if any(saved.unpack_hook and not isinstance(saved.data, _Holder) for saved in _saved_tensors(fork.node)):
        raise CannotSplit(f"saved-tensor hooks on {name}")


def _independent_runs(forks: list[_Fork]) -> list[list[_Fork]]:
    """Cut the forks into runs that share no node of the weight side, so that each node runs once."""
    first_fork: dict[Node, int] = {}
    starts, elements = [0], 0
    for index, fork in enumerate(forks):
        if elements >= _ELEMENTS_AT_ONCE:
            starts.append(index)
            elements = 0
        nodes: list[Any] = [edge.node for edge in fork.edges.values()]
        while nodes:
            if (node := nodes.pop()) in first_fork:
                while starts[-1] > first_fork[node]:
                    starts.pop()
                continue
            first_fork[node] = index
            nodes += [child for child, _ in node.next_functions if child is not None]
            elements += node.variable.numel() if _is_accumulator(node) else 0
    return [forks[start:stop] for start, stop in zip(starts, [*starts[1:], len(forks)], strict=True)]


def _call_again(forks: list[_Fork]) -> list[tuple[GradientEdge, Tensor]]:
    # A node makes only the gradients that the running `backward` call asks for. So the forks are called
    # from a hook, inside a call that asks for the weight side and is itself over a graph of nothing.
    pairs: list[tuple[GradientEdge, Tensor]] = []
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    nothing = leaf.clone()
    nothing.register_hook(lambda _: pairs.extend(pair for fork in forks for pair in fork.weight_gradients()))
    wanted: list[Any] = [leaf, *(edge for fork in forks for edge in fork.edges.values())]
    backward_to(wanted, nothing, retain_graph=False)
    return pairs


def backward_to(inputs: Sequence[Any], root: Tensor, retain_graph: bool) -> None:
    """`root.backward(inputs=inputs or None)`, less its checks, which outlast a small chunk's pass."""
    gradients = (torch.ones_like(root),)
    _engine_run_backward(
        (root,), gradients, retain_graph, False, tuple(inputs), allow_unreachable=True, accumulate_grad=True
    )


def _run_weight_side(pairs: list[tuple[GradientEdge, Tensor]]) -> None:
    """Takes the list, and leaves it empty."""
    starts: list[tuple[Any, Tensor]] = [pair for pair in pairs if not _is_accumulator(pair[0].node)]
    if weights := [edge.node.variable for edge, _ in pairs if _is_accumulator(edge.node)]:  # type: ignore[attr-defined]
        root = _Give.apply([gradient for edge, gradient in pairs if _is_accumulator(edge.node)], *weights)
        starts.append((root, root.detach()))
    pairs.clear()
    if starts:  # the public `backward` would refuse a gradient that is still broadcast, as a bias's is
        roots, gradients = zip(*starts, strict=True)
        _engine_run_backward(roots, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True)


class _Give(torch.autograd.Function):
    """Hands weights their gradients and lets go of them. Autograd would copy one that anything else holds."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return weights[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients


def _is_accumulator(node: Node) -> bool:
    return node.name() == "torch::autograd::AccumulateGrad"


class _KeptHandles(dict[Any, Any]):
    """Keeps a recomputed tensor, which torch's checkpoint drops after one use by clearing its handle."""

    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def _release_saved_tensors(node: Node) -> None:
    """What autograd does after a node has run, unless the graph is retained."""
    for saved in _saved_tensors(node):
        if saved.unpack_hook is None and saved.data is not None:
            saved.register_hooks(_discard, _discard)


def _discard(_: Any) -> None:
    return None


def _saved_tensors(node: Node) -> Iterator[Any]:
    for name in _saved_names(type(node)):
        saved = getattr(node, name)
        yield from saved if isinstance(saved, tuple) else (saved,)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None]
