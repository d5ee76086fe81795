"""A rank's environment, set before torch starts CUDA or its threads."""

import os
import sys

from ds_attn.cluster.launchers import Launch
from ds_attn.data.workers import usable_cores


def prepare_rank() -> None:
    launch = Launch.read()
    if launch.is_on_one_host and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # The pipeline's schedule sends and receives in one fixed order, so NCCL loses nothing by keeping it.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
    cores = usable_cores()
    if not ("slurm" in launch.launchers and "SLURM_CPUS_PER_TASK" in os.environ):  # then they are its own
        cores //= launch.local_size or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores, 1)))
    choose_device()


def choose_device() -> int:
    """Returns the number of GPUs. With none it tells DeepSpeed so, which would otherwise search and warn."""
    import torch

    if os.environ.get("DS_ACCELERATOR") != "cpu" and (gpus := torch.cuda.device_count()):
        return gpus
    os.environ["DS_ACCELERATOR"] = "cpu"
    return 0
