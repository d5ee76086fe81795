"""The auxiliary loss that spreads tokens over experts, from sums that pass from layer to layer."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from ds_attn.models.transformers.dummy import Shortcuts


@dataclass(frozen=True)
class RouterLoss:
    """`experts * sum(share of the choices * mean probability)`, where both means run over all layers."""

    routers: dict[str, int]  # each one's path, and the place of the logits among what it returns
    experts_per_token: int
    coefficient: float

    @contextlib.contextmanager
    def adding_to(self, sums: list[Tensor], real: Tensor, tree: nn.Module, path: str) -> Iterator[None]:
        """Within the block, each router in the module at `path` appends its sums."""

        def hook(place: int, module: nn.Module, args: Any, output: Any) -> None:
            sums.append(self.sums(pytree.tree_leaves(output)[place], real))

        with contextlib.ExitStack() as stack:
            for router, place in self.routers.items():
                if f"{router}.".startswith(f"{path}."):
                    watched = tree.get_submodule(router)
                    stack.enter_context(watched.register_forward_hook(functools.partial(hook, place)))
            yield

    def sums(self, logits: Tensor, real: Tensor) -> Tensor:
        """`[3, experts]`, over the real tokens: each one's choices and probabilities, and their count."""
        probabilities, real = logits.flatten(0, -2).softmax(-1), real.reshape(-1, 1)
        chosen = probabilities.topk(self.experts_per_token).indices
        choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1)
        terms = torch.stack([choices, probabilities, torch.ones_like(choices)])
        return terms.where(real, 0).sum(1, dtype=torch.float32)

    def of(self, sums: Tensor) -> Tensor:
        choices, probabilities, tokens = sums
        return self.coefficient * len(choices) * (choices * probabilities / tokens.clamp(min=1) ** 2).sum()


def find_router_loss(dummy: PreTrainedModel, ids: Tensor) -> RouterLoss | None:
    """None if the model adds nothing to its loss. Raises if it adds anything but this formula."""
    sources: dict[Tensor, tuple[str, int]] = {}

    def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
        for place, leaf in enumerate(pytree.tree_leaves(output)):
            if isinstance(leaf, Tensor):
                sources.setdefault(leaf, (path, place))

    with contextlib.ExitStack() as stack, Shortcuts(dummy):
        plain = dummy(input_ids=ids, labels=ids, use_cache=False).loss
        for path, module in dummy.named_modules():
            stack.enter_context(module.register_forward_hook(functools.partial(note, path)))
        output = dummy(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True)
        if torch.equal(output.loss, plain):
            return None
        text, all_logits = dummy.config.get_text_config(), getattr(output, "router_logits", None) or ()
        count = _first_of([dummy, text], ["num_experts_per_tok"])
        coefficient = _first_of([dummy, text], ["router_aux_loss_coef", "aux_loss_coef"])
        if all_logits and count and coefficient and all(logits in sources for logits in all_logits):
            loss = RouterLoss(dict(sources[logits] for logits in all_logits), count, coefficient)
            real = torch.ones_like(ids, dtype=torch.bool)
            ours = loss.of(torch.stack([loss.sums(logits, real) for logits in all_logits]).sum(0))
            is_usual = torch.allclose(ours, coefficient * output.aux_loss)
            if is_usual and torch.allclose(plain + ours, output.loss):
                return loss
    raise ValueError(
        'its routers\' loss is not the usual one. With "output_router_logits": false in config.json it '
        "trains without that loss"
    )


def _first_of(owners: list[Any], names: list[str]) -> Any:
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)
