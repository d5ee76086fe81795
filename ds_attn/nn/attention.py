"""Self-attention as a module: projections, rotary positions and `ds_attn.attention`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_attn._deepspeed.parameters import mark_split
from ds_attn.config.section import Section
from ds_attn.config.settings import Settings, check_sizes, checked
from ds_attn.nn import fused
from ds_attn.nn.attend import LayerAttention, attend
from ds_attn.nn.linear import ColumnLinear, RowLinear
from ds_attn.nn.norm import RmsNorm
from ds_attn.nn.positions import Positions, positions_of
from ds_attn.nn.rotary import Rotary
from ds_attn.nn.sharding import Shardable, Split, shard_all
from ds_attn.ops import BlockLayout, Packing
from ds_attn.parallel.collectives import size_of
from ds_attn.parallel.mesh import Mesh


class Attention(Shardable):
    """Self-attention over `[batch, seq, hidden_size]`, with grouped heads and packed documents.

    `settings` are keys of the "ds_attn" JSON section: `backend`, `deterministic`, `sm_margin`, `window`,
    `softcap`, `dropout`, `sparsity`, `sinks`, `alibi` and `branches`. One given here, even as None, beats it.
    `layout` is `sparsity` as a ready `BlockLayout`. `layer_index` picks the entry of the section's `layers`;
    `ds_attn.initialize` counts the layers that have none.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        causal: bool = True,
        scale: float | None = None,
        rotary: Rotary | None = Rotary(),  # noqa: B008 (it is immutable)
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        zero_centered_norm: bool = False,
        layout: BlockLayout | None = None,
        layer_index: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.head_dim = _head_dim(hidden_size, num_heads, self.num_kv_heads, head_dim, rotary)
        self.causal = causal
        self.scale = scale
        self.rotary = rotary
        self.layer_index = layer_index

        q_size, kv_size = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.qkv_proj = ColumnLinear(hidden_size, (q_size, kv_size, kv_size), qkv_bias)
        self.o_proj = RowLinear(q_size, hidden_size, out_bias)
        self.q_norm = RmsNorm(self.head_dim, norm_eps, zero_centered_norm) if qk_norm else None
        self.k_norm = RmsNorm(self.head_dim, norm_eps, zero_centered_norm) if qk_norm else None
        self.sinks: nn.Parameter | None
        self.register_parameter("sinks", None)

        if layout is not None and "sparsity" in settings:
            raise ValueError("Give either layout or sparsity, not both")
        self._given_layout = layout
        self.given = checked(Settings, settings, other_keys=Attention.__init__.__kwdefaults__ or ())
        self._adopt(Settings(), Mesh())

    def configure_ds_attn(self, section: Section, mesh: Mesh) -> None:
        """Take what the constructor left open from the JSON section. Called by `ds_attn.initialize`."""
        if self.num_kv_heads % size_of(mesh.tensor):
            raise ValueError(
                f'"ds_attn.tensor_parallel_size" ({size_of(mesh.tensor)}) must divide the key-value heads '
                f"({self.num_kv_heads})"
            )
        self._adopt(section.settings_of_layer(self.layer_index or 0), mesh)
        if mesh.tensor is not None:
            shard_all(self, mesh.tensor)

    def _adopt(self, defaults: Settings, mesh: Mesh) -> None:
        self.settings = settings = defaults.overridden_by(self.given)
        self._layer = LayerAttention(self.num_heads, settings, mesh, self._given_layout)
        if settings.sinks and self.sinks is None:
            self.sinks = nn.Parameter(
                self.o_proj.weight.new_zeros(self.num_heads // size_of(self.tensor_group))
            )
            if self.tensor_group is not None:
                mark_split(self.sinks)

    @property
    def sequence_group(self) -> ProcessGroup | None:
        return self._layer.mesh.sequence

    @property
    def is_one_call(self) -> bool:
        """Whether `attend` is one call of `attention`, in which only q, k and v have gradients."""
        return self.sequence_group is None and self._parameters["sinks"] is None

    def splits(self) -> dict[str, Split]:
        return {} if self.sinks is None else {"sinks": Split(0, (self.num_heads,))}

    def forward(
        self, hidden: Tensor, position_ids: Tensor | None = None, *, packing: Packing | None = None
    ) -> Tensor:
        """A document starts wherever a position is not the previous one plus 1, and -1 is padding.

        A `packing`, such as spans, says who sees whom in their place; the positions then only rotate. Under
        sequence parallelism the tensors are this rank's slice of each row, and `packing` covers whole rows.
        """
        if hidden.ndim != 3 or hidden.shape[-1] != self.hidden_size:
            raise ValueError(f"hidden must be [batch, seq, {self.hidden_size}], not {list(hidden.shape)}")
        positions = positions_of(position_ids, hidden, self.sequence_group, self.settings.branches)
        return self.o_proj(self.attend(*self._project(hidden, positions), positions, packing).flatten(2))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Positions, packing: Packing | None
    ) -> Tensor:
        """The step between the projections."""
        own: dict[str, Any] = {"causal": self.causal, "scale": self.scale, "sinks": self.sinks}
        return attend(q, k, v, positions, self._layer, training=self.training, packing=packing, **own)

    def _project(self, hidden: Tensor, positions: Positions) -> tuple[Tensor, Tensor, Tensor]:
        ranks = size_of(self.tensor_group)
        heads = [self.num_heads // ranks, self.num_kv_heads // ranks, self.num_kv_heads // ranks]
        q, k, v = self.qkv_proj(hidden).unflatten(-1, (sum(heads), self.head_dim)).split(heads, dim=2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary is not None:
            tables = positions.rotary_tables(self.rotary, self.head_dim, fused.at_least_float32(q.dtype))
            q, k = fused.rotate(q, k, *tables)
            v = v.contiguous()  # as a view it would keep the unrotated q and k until backward
        return q, k, v

    def call_options(self, device: torch.device | None = None) -> dict[str, Any]:
        """The keyword arguments that this layer gives to `ds_attn.attention`."""
        options = self._layer.options(device or self.o_proj.weight.device, self.training)
        return options | {"causal": self.causal, "scale": self.scale, "sinks": self.sinks}

    def extra_repr(self) -> str:
        shown = {"heads": self.num_heads, "kv_heads": self.num_kv_heads, "head_dim": self.head_dim}
        shown |= self.settings.model_dump(exclude_defaults=True)
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def _head_dim(hidden_size: int, heads: int, kv_heads: int, given: int | None, rotary: Rotary | None) -> int:
    check_sizes(hidden_size=hidden_size, num_heads=heads, num_kv_heads=kv_heads)
    if heads % kv_heads:
        raise ValueError(f"num_kv_heads ({kv_heads}) must divide num_heads ({heads})")
    if given is None and hidden_size % heads:
        raise ValueError(
            f"num_heads ({heads}) must divide hidden_size ({hidden_size}) unless head_dim is given"
        )
    head_dim = hidden_size // heads if given is None else given
    check_sizes(head_dim=head_dim)
    if rotary is not None:
        if not isinstance(rotary, Rotary):
            raise TypeError(f"rotary must be a ds_attn.nn.Rotary or None, not {rotary!r}")
        if (width := int(head_dim * rotary.fraction)) % 2 or not width:
            raise ValueError(f"rotary needs an even number of entries, not {width} of head_dim {head_dim}")
    return head_dim
