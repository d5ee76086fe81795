"""The engine of a model without stages. The pipeline engine builds on it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils import _pytree as pytree

from ds_attn._deepspeed.engine import ExactEngine
from ds_attn._deepspeed.experts import spread_experts
from ds_attn._deepspeed.optimizers import apply_rates, without_shortcut
from ds_attn._deepspeed.parameters import is_split
from ds_attn.anchors import also_reaching
from ds_attn.checkpoints.portable import PortableCheckpoints
from ds_attn.config.section import Section
from ds_attn.losses.added import collect_losses, total_of
from ds_attn.parallel.collectives import rank_in, size_of
from ds_attn.parallel.mesh import Mesh
from ds_attn.runtime.checkpointing import CheckpointSettings
from ds_attn.runtime.frozen_rows import are_any_rows_frozen


class Engine(ExactEngine):
    """What `ds_attn.initialize` returns for a model without pipeline stages.

    The ranks of one replica (its stages, model ranks and sequence ranks) take the same batches, so
    index the data by `replica_rank` and `replica_count`. `added_loss` is what the layers gave
    `ds_attn.add_loss` in the last forward pass.
    """

    def __init__(self, *, mesh: Mesh, section: Section, **arguments: Any) -> None:
        # First, because DeepSpeed's constructor calls the overrides below.
        self.mesh, self.replica_rank, self.replica_count = mesh, mesh.replica, mesh.replicas
        storage = arguments["config"].get("activation_checkpointing", {})
        self._checkpointing = CheckpointSettings(storage, mesh.tensor, section.keep_attention)
        self._portable = PortableCheckpoints(mesh, section)
        super().__init__(**arguments)
        self.added_loss = torch.zeros((), device=self.device)
        self._checkpointing.become_default()

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        with super().in_charge(), self._checkpointing.in_force():
            yield

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.run_users_hooks_first()
        kind = f"forward {torch.is_grad_enabled()}"
        with self.in_charge(), self.recovering(discard=False), self.one_pass(kind), collect_losses() as added:
            outputs = super().forward(*inputs, **kwargs)
        if (loss := total_of(added)) is None:
            self.added_loss = torch.zeros((), device=self.device)
            return outputs
        self.added_loss = loss.detach()
        return self._carrying(outputs, loss) if loss.requires_grad and self.basic_optimizer else outputs

    def _carrying(self, outputs: Any, loss: Tensor) -> Any:
        """The outputs, such that any backward pass from them also differentiates `loss`."""
        root = self.with_loss_scale(loss / self.gradient_accumulation_steps())
        root.register_hook(torch.ones_like)
        values, structure = pytree.tree_flatten(outputs)
        floats = [
            at for at, value in enumerate(values) if isinstance(value, Tensor) and value.is_floating_point()
        ]
        if not floats:
            raise TypeError(
                "a model whose layers call add_loss must return a float tensor, alone or in tuples, lists or "
                f"dicts, not {type(outputs).__name__}"
            )
        for at in [at for at in floats if values[at].requires_grad] or floats:
            values[at] = also_reaching(root, values[at])
        return pytree.tree_unflatten(values, structure)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        if isinstance(loss, Tensor) and not loss.requires_grad and self.mesh.data is not None:
            # This replica has used no trained parameter, but the others wait for its share.
            loss = also_reaching(torch.zeros((), device=loss.device, requires_grad=True), loss)
        self.run_users_hooks_first()
        with self.in_charge(), self.recovering(discard=True), self.one_pass("backward"):
            return super().backward(loss, retain_graph, scale_wrt_gas)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        with self.in_charge(), self.recovering(discard=False):
            super().step(lr_kwargs)

    def allreduce_gradients(self, *args: Any, **kwargs: Any) -> None:
        with self.in_charge():
            super().allreduce_gradients(*args, **kwargs)

    def around_update(self) -> contextlib.AbstractContextManager[None]:
        self._checkpointing.store.end_step()
        return without_shortcut(self.optimizer) if are_any_rows_frozen() else contextlib.nullcontext()

    def destroy(self) -> None:
        self._checkpointing.retire()
        super().destroy()

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool = True,
    ) -> bool:
        """In the section's "checkpoint_format". Without `wait`, our files are written in the background."""
        arguments = save_dir, tag, client_state or {}, save_latest, exclude_frozen_parameters
        if self._portable.is_chosen:
            self._portable.save(self, *arguments, wait=wait)
            return True
        if not wait:
            raise ValueError('wait=False needs "ds_attn.checkpoint_format": "portable"')
        with self.in_charge():
            saved: bool = super().save_checkpoint(*arguments)
        self._portable.give_way(self, save_dir, tag)
        return saved

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is whole, or raises the OSError that has kept it from being."""
        self._portable.wait()

    def load_checkpoint(
        self, load_dir: str | os.PathLike[str], tag: object = None, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        """In whichever format the folder has."""
        if folder := self._portable.find(load_dir, tag):
            return str(folder), self._portable.load(self, folder, *args, **kwargs)
        with self.in_charge():
            path, state = super().load_checkpoint(load_dir, tag, *args, **kwargs)
        # DeepSpeed returns the parts that it has not loaded. The rates would have come with the optimizer's.
        if path is not None and "optimizer" in state and "lr_scheduler" not in state:
            apply_rates(self.lr_scheduler)
        return path, state

    def save_16bit_model(self, *args: Any, **kwargs: Any) -> bool:
        is_cut = self.mesh.tensor is not None and any(map(is_split, self.module.parameters()))
        if is_cut or spread_experts(self):
            raise RuntimeError(
                "save_16bit_model would write only the first rank's part of the weights that model ranks or "
                "experts' ranks share. Use save_checkpoint, or ds_attn.pipeline.save_pretrained."
            )
        return super().save_16bit_model(*args, **kwargs)

    # DeepSpeed answers these from groups that only its own tensor parallelism makes.

    def get_data_parallel_rank(self) -> int:
        return super().get_data_parallel_rank() if self.autotp_size() > 1 else self.replica_rank

    def get_tensor_parallel_rank(self) -> int:
        return super().get_tensor_parallel_rank() if self.autotp_size() > 1 else rank_in(self.mesh.tensor)

    def get_model_parallel_rank(self) -> int:
        return self.get_tensor_parallel_rank()

    def get_sequence_parallel_group(self) -> ProcessGroup | None:
        if self.sequence_parallel_size > 1:
            return super().get_sequence_parallel_group()
        return self.mesh.sequence

    # To DeepSpeed each sequence rank is a replica; to users it holds a part of one replica's samples.

    def count_samples_by_replica(self) -> None:
        self.report_batch_size(self.train_batch_size() // size_of(self.mesh.sequence))

    def set_train_batch_size(self, train_batch_size: int) -> None:
        super().set_train_batch_size(train_batch_size * size_of(self.mesh.sequence))
        self.count_samples_by_replica()

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        super().set_train_micro_batch_size(micro_batch_size)
        self.count_samples_by_replica()

    def deepspeed_io(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mesh.sequence is not None and len(args) < 4:  # the fourth would be the sampler
            given = kwargs.get("data_sampler")
            if given is None or type(given) is torch.utils.data.DistributedSampler:
                shuffle = given.shuffle if given else kwargs.get("route", "train") == "train"
                kwargs["data_sampler"] = torch.utils.data.DistributedSampler(
                    dataset, self.replica_count, self.replica_rank, shuffle=shuffle
                )
        return super().deepspeed_io(dataset, *args, **kwargs)
