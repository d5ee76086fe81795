"""A Transformers model as layers of a pipeline: embedding, opening, one for each block, closing, head.

From the opening to the closing, what passes is `(table, position_ids, script)`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ds_attn._deepspeed.leaves import mark_leaf
from ds_attn.compat.transformers.documents import given_positions
from ds_attn.config.section import Section
from ds_attn.config.settings import Settings
from ds_attn.losses.added import add_loss
from ds_attn.losses.interface import BoundLoss, Head, OutputLayer
from ds_attn.models.transformers.outline import Outline
from ds_attn.models.transformers.regroup import regroup, restore
from ds_attn.models.transformers.router_loss import RouterLoss
from ds_attn.models.transformers.script import Recorder, Script, StandIn, Step, Table
from ds_attn.models.transformers.skeleton import copy_parts, copy_without
from ds_attn.models.transformers.tensor_plan import TensorPlan
from ds_attn.nn.positions import host_copy_of, positions_of
from ds_attn.nn.sharding import Split
from ds_attn.parallel.collectives import sum_gradient, sum_value
from ds_attn.parallel.mesh import Mesh

Passed = tuple[Table, Tensor | None, Script]


@dataclass(frozen=True)
class ModelTraits:
    """What the trial has shown of a model."""

    name: str  # its "model_type"
    outline: Outline
    attention: str  # the `attn_implementation` that gives its results
    why_regrouped: str | None  # if its layers cannot be given a row of several documents
    media_tokens: tuple[int, ...] = ()
    router_loss: RouterLoss | None = None
    rotary_follows_length: bool = False

    def check(self, section: Section) -> None:
        """Refuse the first key that the model could not obey."""
        keys = keys_for_attention(section)
        ranks = {
            key for key in ("sequence_parallel_size", "context_parallel_size") if getattr(section, key) > 1
        }
        own_attention = "it computes attention in its own way, so it does not run on ds_attn's"
        for refused, reason in (
            ({"sinks"}, "Transformers would not load the parameters that it adds"),
            ({"branches", *ranks}, self.why_regrouped),
            (ranks, self.rotary_follows_length and "its rotary scaling follows the length of the whole row"),
            (
                set(Settings.model_fields) - {"deterministic", "sm_margin"},
                self.attention != "ds_attn" and own_attention,
            ),
        ):
            if reason and (found := sorted(refused & (keys | ranks))):
                raise ValueError(
                    f'"ds_attn.{found[0]}" cannot apply to this {self.name} model: {reason}. '
                    "Stages, ZeRO, LoRA and packed documents all work."
                )


def keys_for_attention(section: Section) -> set[str]:
    """Those that are set, for any layer."""
    layers = (section.settings_of_layer(index) for index in range(len(section.layers) or 1))
    return {key for settings in layers for key in settings.model_dump(exclude_defaults=True)}


class ModelLayer(nn.Module):
    """Holds some of the model's modules in `tree`, under the names that they have there."""

    def __init__(self, tree: nn.Module, traits: ModelTraits) -> None:
        super().__init__()
        self.tree, self.traits = tree, traits
        self.section, self.mesh = Section(), Mesh()
        self.tensor_plan: TensorPlan | None = None
        self.splits: dict[Tensor, tuple[Split, ProcessGroup]] = {}
        # Replicas choose other experts and have other numbers of documents, and models use their submodules'
        # weights directly. None of that matters if ZeRO-3 gathers a whole layer at once.
        mark_leaf(self)

    def configure_ds_attn(self, section: Section, mesh: Mesh) -> None:
        self.traits.check(section)
        if mesh.tensor is not None and self.mesh.tensor is None:
            if self.tensor_plan is None:
                raise ValueError(
                    '"ds_attn.tensor_parallel_size" must be in the config that builds the model too'
                )
            splits = self.tensor_plan.apply(self.tree, mesh.tensor)
            self.splits = {parameter: (split, mesh.tensor) for parameter, split in splits.items()}
        self.section, self.mesh = section, mesh


class EmbeddingOrHead(ModelLayer, OutputLayer):
    """The embedding, the head, or both where they are tied."""

    def forward(self, inputs: Tensor | Sequence[Any], *, loss: BoundLoss | None = None) -> Any:
        first, *rest = (inputs,) if isinstance(inputs, Tensor) else inputs
        outline = self.traits.outline
        if not first.is_floating_point():
            self._refuse_media(first, extras=rest[1:])
            return self.tree.get_submodule(outline.embedding)(first), first, rest[0] if rest else None
        linear = self.tree.get_submodule(outline.head)
        assert isinstance(linear, nn.Linear)
        head = Head(linear.weight, linear.bias, outline.logit_scale, outline.logit_softcap)
        hidden = first.to(linear.weight.dtype)
        return head.logits(hidden) if loss is None else loss(hidden, head)

    def _refuse_media(self, ids: Tensor, extras: Sequence[Any]) -> None:
        if extras:
            raise ValueError(
                f"This {self.traits.name} model takes (input_ids, position_ids), and no more. "
                "Only its text model is trained: leave out images, sound and masks."
            )
        if self.traits.media_tokens:
            on_host = ids.cpu() if (kept := host_copy_of(ids)) is None else kept
            if len(found := on_host[torch.isin(on_host, torch.tensor(self.traits.media_tokens))]):
                raise ValueError(
                    f"A row holds token {int(found[0])}, which stands for an image, a video or a sound. Only "
                    f"the text model of {self.traits.name} is trained: leave out such rows."
                )


class Opening(ModelLayer):
    """Runs the model's own forward, in which only what comes before the first block is computed."""

    def forward(self, inputs: tuple[Tensor, Tensor, Tensor | None]) -> Passed:
        embedded, ids, position_ids = inputs
        outline = self.traits.outline
        recorder = Recorder(outline.parts, outline.embedding, outline.head, len(outline.costs))
        positions = positions_of(position_ids, embedded, self.mesh.sequence, self.section.branches)
        if self.traits.why_regrouped is None:
            position_ids = positions.own if position_ids is None else torch.atleast_2d(position_ids)
            own = positions.own.expand(ids.shape)
            real = [own >= 0]
            with given_positions(position_ids):
                recorder.record(self.tree, embedded, input_ids=ids, position_ids=own.clamp(min=0).long())
        else:
            # Sparse attention of a model's own chooses among a row's places, and breaks ties by their number.
            pads = self.traits.attention == "ds_attn" or not outline.counts_places
            on_host = positions.whole.cpu().expand(ids.shape)
            batches, recorder.table["way back"] = regroup(on_host, ids.device, pads)
            real, position_ids = [batch.real for batch in batches], None
            for batch in batches:
                rows = nn.functional.embedding(batch.places, embedded.flatten(0, 1))
                recorder.record(self.tree, rows, input_ids=ids.flatten()[batch.places])
        if self.traits.router_loss is not None:
            recorder.table["real"] = real
        return recorder.table, position_ids, recorder.script


class Block(ModelLayer):
    """Plays its part of the script: one block, or several that share weights."""

    def forward(self, inputs: Passed) -> Any:
        table, position_ids, script = inputs
        router_loss = self.traits.router_loss
        sums = [table["router sums"]] if "router sums" in table else []

        def call(step: Step, args: Any, kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if router_loss is not None:
                    real = table["real"][step.batch]
                    stack.enter_context(router_loss.adding_to(sums, real, self.tree, step.callee))
                return self.tree.get_submodule(step.callee)(*args, **kwargs)

        with given_positions(position_ids):
            left, script = script.play(table, call)
        if sums:
            left["router sums"] = functools.reduce(torch.add, sums)
        return left, position_ids, script


class Closing(Block):
    """Plays what follows the last block, and returns the hidden states for the head."""

    def forward(self, inputs: Passed) -> Tensor:
        table, _, script = super().forward(inputs)
        if self.traits.router_loss is not None and "router sums" in table:
            row_ranks = self.mesh.sequence
            sums = sum_gradient(sum_value(table["router sums"], row_ranks), row_ranks)
            add_loss(self.traits.router_loss.of(sums))
        hidden = [table[reference.key] for reference in script.hidden]
        return restore(hidden, table["way back"]) if "way back" in table else hidden[0]


def is_tied(model: PreTrainedModel, outline: Outline) -> bool:
    embedding, head = (
        set(model.get_submodule(path).parameters()) for path in (outline.embedding, outline.head)
    )
    return bool(embedding & head)


def layer_makers(model: PreTrainedModel, traits: ModelTraits) -> list[Callable[[], ModelLayer]]:
    """For each layer, a function that builds it from copies of the model's modules."""
    outline = traits.outline
    ends = [outline.embedding, outline.head]

    def maker(kind: type[ModelLayer], paths: list[str]) -> Callable[[], ModelLayer]:
        return lambda: kind(copy_parts(model, paths), traits)

    def opening() -> ModelLayer:
        paths = [*ends, *outline.parts, *outline.idle]
        stand_ins = {path: StandIn(path, model.get_submodule(path)) for path in paths}
        return Opening(copy_without(model, stand_ins), traits)

    first, last = (ends, ends) if is_tied(model, outline) else (ends[:1], ends[1:])
    *blocks, closing = (outline.parts_of(layer) for layer in range(len(outline.costs)))
    return [
        maker(EmbeddingOrHead, first),
        opening,
        *(maker(Block, paths) for paths in blocks),
        maker(Closing, closing),
        maker(EmbeddingOrHead, last),
    ]
