"""What DeepSpeed's accelerator and its settings decide about a job's process group."""

import datetime
import importlib
import os

import deepspeed
import torch
from deepspeed.constants import default_pg_timeout

from ds_attn._deepspeed.internals import replaced

VERSION: str = deepspeed.__version__
COLLECTIVE_TIMEOUT: datetime.timedelta = default_pg_timeout  # ten minutes, or those of DEEPSPEED_TIMEOUT


def start(port: int) -> None:
    """`deepspeed.init_distributed`, which on CPU ranks would first compile an op for over a minute."""
    with replaced(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
        deepspeed.init_distributed(distributed_port=port, verbose=False)


def backend_name() -> str:
    return deepspeed.get_accelerator().communication_backend_name()


def visible_cards() -> tuple[list[str], int]:
    """The UUIDs of the GPUs that this rank could train on, and the index of the current one."""
    if deepspeed.get_accelerator().device_name() != "cuda":
        return [], 0
    cards = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    return cards, torch.cuda.current_device()


def use_device(index: int) -> None:
    """Also for engines to come, which take their device from the environment."""
    os.environ["LOCAL_RANK"] = str(index)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # an engine asserts that the two agree
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(index)
    deepspeed.get_accelerator().set_device(index)
