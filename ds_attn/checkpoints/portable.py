"""`engine.save_checkpoint` and `load_checkpoint` in format 2, with DeepSpeed's tags and arguments."""

import logging
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ds_attn._deepspeed import engine_state
from ds_attn._deepspeed.optimizers import apply_rates
from ds_attn._deepspeed.public import DeepSpeedEngine
from ds_attn.checkpoints.folder import LATEST_FILE, MANIFEST, Checkpoint, Position, surviving, write_latest
from ds_attn.checkpoints.loading import Loader, check_together
from ds_attn.checkpoints.names import entries_of
from ds_attn.checkpoints.pieces import Entry
from ds_attn.checkpoints.reading import INDEX, OPTIMIZER, STATE, VALUES, WEIGHTS, file_of
from ds_attn.checkpoints.saving import save_engine
from ds_attn.checkpoints.writing import Saving
from ds_attn.cluster import agreement, waiting
from ds_attn.config.section import Section
from ds_attn.parallel.mesh import Mesh

logger = logging.getLogger("ds_attn")

_WITHOUT_OPTIMIZER = (INDEX, STATE, WEIGHTS.rstrip("/"), VALUES.rstrip("/"))


class PortableCheckpoints:
    """One engine's. It is given the engine with each call, so as not to keep it alive."""

    def __init__(self, mesh: Mesh, section: Section) -> None:
        self.is_chosen = section.checkpoint_format == "portable"
        self._mesh, self._we_split = mesh, section.tensor_parallel_size > 1
        self._saving: Saving | None = None

    def save(
        self,
        engine: DeepSpeedEngine,
        parent: str | os.PathLike[str],
        tag: object,
        client_state: dict[str, Any],
        save_latest: bool,
        exclude_frozen: bool,
        *,
        wait: bool,
    ) -> None:
        self.wait()
        name = _name_of(engine, tag)
        folder = Path(parent, name).absolute()  # the program may change its directory meanwhile
        agreement.check_same({"The checkpoint's folder": os.path.join(parent, name)}, "The ranks disagree")
        if Path(name).name in ("", ".."):
            raise ValueError(f"tag must name a folder of its own, and cannot be {name!r}")
        entries = self._entries(engine)
        if exclude_frozen:
            entries = [e for e in entries if e.tensor.requires_grad or not isinstance(e.tensor, nn.Parameter)]
        root = Path(parent).absolute()
        self._saving = save_engine(
            engine,
            self._mesh,
            entries,
            Checkpoint(folder, Position(engine.global_steps, engine.global_samples)),
            own_values=client_state,
            scheduler_state=engine.lr_scheduler and engine.lr_scheduler.state_dict(),
            then=lambda: write_latest(root, name) if save_latest else None,
            in_background=not wait,
        )

        def report(outcome: Future[None]) -> None:  # the program may never ask
            if outcome.exception() and dist.get_rank() == 0:
                logger.error("%s could not be written: %s", folder, outcome.exception())

        if wait:
            self.wait()
        else:
            self._saving.outcome.add_done_callback(report)

    def give_way(self, engine: DeepSpeedEngine, parent: str | os.PathLike[str], tag: object) -> None:
        """After DeepSpeed has saved under a tag. Our older files there would be loaded in place of its."""
        folder = Path(parent, _name_of(engine, tag))

        def remove() -> None:
            if (folder / MANIFEST).exists() and (folder / INDEX).exists():
                tensors = (file_of(kind, rank="?????") for kind in (WEIGHTS, OPTIMIZER, VALUES))
                for pattern in (MANIFEST, INDEX, STATE, *tensors):
                    for path in folder.glob(pattern):
                        path.unlink()

        waiting.on_first_rank(remove, "the checkpoint")

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def find(self, parent: str | os.PathLike[str], tag: object) -> Path | None:
        """The checkpoint that `load_checkpoint` is asked for, if it is in our format."""
        self.wait()
        if tag is None and not Path(parent, LATEST_FILE).is_file():
            return None
        name = Path(parent, LATEST_FILE).read_text().strip() if tag is None else str(tag)
        folder = surviving(Path(parent, name))
        return folder if (folder / MANIFEST).exists() or (folder / INDEX).exists() else None

    def load(
        self,
        engine: DeepSpeedEngine,
        folder: Path,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: object = None,
    ) -> dict[str, Any]:
        """Returns the client's state. Nothing changes unless the files are whole and fit."""
        if custom_load_fn is not None:
            raise ValueError(f"custom_load_fn takes DeepSpeed's files, and {folder} is a portable checkpoint")
        checkpoint = Checkpoint.find(folder)
        if checkpoint.settings:
            raise ValueError(f"{folder} is the trainer's: resume it with the trainer, or export it")
        with_optimizer = load_optimizer_states and not load_module_only
        check_together(checkpoint, "" if with_optimizer else _WITHOUT_OPTIMIZER)
        loader = Loader(engine, self._entries(engine), checkpoint)
        loader.check_weights(load_module_strict)
        if with_optimizer and (obstacle := loader.optimizer_obstacle()):
            raise ValueError(
                f"{folder}: {obstacle}. Pass load_optimizer_states=False to load the weights and start the "
                "optimizer afresh."
            )
        loader.load(optimizer=with_optimizer, options=True)
        if not load_module_only:
            engine_state.set_progress(engine, loader.progress)
            scheduler = engine.lr_scheduler if load_lr_scheduler_states else None
            if scheduler is not None and (state := loader.scheduler_state) is not None:
                scheduler.load_state_dict(state)
                apply_rates(scheduler)
        return loader.own_values

    def _entries(self, engine: DeepSpeedEngine) -> list[Entry]:
        if engine_state.keeps_state_on_nvme(engine):
            raise ValueError(
                'With offload to "nvme", checkpoints need "ds_attn.checkpoint_format": "deepspeed"'
            )
        return entries_of(engine.module, self._mesh.tensor, self._we_split)


def _name_of(engine: DeepSpeedEngine, tag: object) -> str:
    return f"global_step{engine.global_steps}" if tag is None else str(tag)
