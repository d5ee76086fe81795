"""The process in which one contender trains, from random weights, with ZeRO-1 and AdamW."""

import json
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_attn.cli.bench.training_cases import TrainingCase

_ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
_NO_LABEL = -100
_MEDIAN_DOCUMENT = 1024
_INITIAL_STD = 0.02


@dataclass(frozen=True)
class TrainingJob:
    case: TrainingCase
    ours: bool
    attention: str  # Our backend, or Transformers' `attn_implementation`.
    liger: bool
    device: str
    dtype: str
    rounds: int
    profile: bool

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.case.micro_batches,
            "zero_optimization": {"stage": 1},
            "gradient_clipping": 1.0,
            "steps_per_print": 10**9,
            **({} if self.dtype == "fp32" else {self.dtype: {"enabled": True}}),
        }


class PackedRow(NamedTuple):
    """On the host, as a data loader gives it. The first three are `[1, length]`."""

    tokens: Tensor
    positions: Tensor
    labels: Tensor  # Not shifted; a document's first token has none.
    offsets: Tensor


Step = Callable[[list[PackedRow]], Tensor]


def draw_row(job: TrainingJob, generator: np.random.Generator) -> PackedRow:
    """Documents of log-normal lengths, and tokens by Zipf's law, so that the loss falls."""
    length = job.case.row_length
    typical = min(_MEDIAN_DOCUMENT, length / 4)
    ends = np.ceil(generator.lognormal(math.log(typical), 1.0, length)).astype(np.int64).cumsum()
    offsets = np.concatenate(
        ([0], ends[: 0 if job.case.is_one_document else ends.searchsorted(length)], [length])
    )
    positions = np.arange(length) - np.repeat(offsets[:-1], np.diff(offsets))
    tokens = (job.case.model["vocab_size"] ** generator.random(length)).astype(np.int64)
    arrays = (
        tokens[None],
        positions[None],
        np.where(positions, tokens, _NO_LABEL)[None],
        offsets.astype(np.int32),
    )
    tensors = map(torch.from_numpy, arrays)
    return PackedRow(*(tensor.pin_memory() if job.device == "cuda" else tensor for tensor in tensors))


@torch.no_grad()
def _draw_weights(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Values that depend on the name alone, so that all contenders start from the same."""
    for name, tensor in tensors:
        if tensor.ndim > 1 and ".lora_B." not in name:
            generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            tensor.copy_(torch.randn(tensor.shape, generator=generator, device=tensor.device) * _INITIAL_STD)


def _our_step(job: TrainingJob) -> Step:
    import ds_attn
    from ds_attn.models import Lora, from_config
    from ds_attn.models.decoder import decoder_of

    case = job.case
    config = job.deepspeed_config | case.our_config | {"optimizer": {"type": "AdamW", "params": _ADAMW}}
    config["ds_attn"] = config.get("ds_attn", {}) | {"backend": job.attention}
    config["pipeline"] = {"activation_checkpoint_interval": 2 * case.recomputes}  # attention and MLP
    lora = Lora(case.lora_rank, alpha=2 * case.lora_rank) if case.lora_rank else None
    model = from_config(case.model, num_stages=1, config=config, lora=lora)
    _draw_weights(piece for slot in decoder_of(model).slots() for piece in slot.pieces(slot.tensor).items())
    engine = ds_attn.initialize(model=model, config=config)[0]

    def step(rows: list[PackedRow]) -> Tensor:
        return engine.train_batch(((row.tokens, row.positions), row.labels.roll(-1)) for row in rows)

    return step


def _transformers_model(job: TrainingJob) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    case = job.case
    if job.liger:
        patches = import_module("liger_kernel.transformers.monkey_patch")
        # Transformers' grouped matmul is as fast as Liger's expert kernels, which tune for minutes.
        getattr(patches, f"apply_liger_kernel_to_{case.model['model_type']}")(
            swiglu="num_experts" not in case.model
        )
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[job.dtype]
    with torch.device(job.device):
        config = AutoConfig.for_model(**case.model, use_cache=False)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=job.attention)
    if case.recomputes:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if case.lora_rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=case.lora_rank, lora_alpha=2 * case.lora_rank, target_modules="all-linear")
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    added_by_peft = re.compile(r"^base_model\.model\.|\.base_layer|\.default")
    _draw_weights((added_by_peft.sub("", name), tensor) for name, tensor in model.named_parameters())
    return model.train()


def _transformers_step(job: TrainingJob) -> Step:
    from ds_attn._deepspeed.initialize import stock_initialize

    model = _transformers_model(job)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **_ADAMW, fused=True)  # The one that ours runs.
    engine = stock_initialize(model=model, optimizer=optimizer, config=job.deepspeed_config)[0]

    def micro_step(row: PackedRow) -> Tensor:
        tokens, positions, labels, offsets = (tensor.to(job.device, non_blocking=True) for tensor in row)
        packing: dict[str, Any] = {}
        if job.attention.startswith("flash"):
            # What the flattening collator adds, to spare each layer the work.
            packing = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
            packing |= dict.fromkeys(("max_length_q", "max_length_k"), int(row.offsets.diff().max()))
        loss = engine(input_ids=tokens, position_ids=positions, labels=labels, **packing).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return lambda rows: torch.stack([micro_step(row) for row in rows]).mean()


def train(job: TrainingJob) -> dict[str, Any]:
    torch.manual_seed(0)
    step = (_our_step if job.ours else _transformers_step)(job)
    generator = np.random.default_rng(0)
    on_gpu = job.device == "cuda"
    losses, seconds = [], []
    warm_up = 1 if job.case.is_one_document else 2  # New packings may need other kernels.
    for _ in range(warm_up + job.rounds):
        rows = [draw_row(job, generator) for _ in range(job.case.micro_batches)]
        start = time.perf_counter()
        losses.append(float(step(rows)))
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"the losses were {losses}")
    return {
        "tokens_per_second": len(rows) * job.case.row_length / median(seconds[warm_up:]),
        "peak_gib": (torch.cuda.max_memory_allocated() + _idle_in_graphs()) / 2**30 if on_gpu else None,
        "step_seconds": seconds,
        "losses": losses,
        "profile": _profile(step, rows, on_gpu, seconds[-1]) if job.profile and job.ours else None,
    }


def _idle_in_graphs() -> int:
    """Bytes that CUDA graphs keep for themselves, which torch does not count as allocated."""
    private = (one for one in torch.cuda.memory_snapshot() if any(one["segment_pool_id"]))
    return sum(one["total_size"] - one["allocated_size"] for one in private)


def _profile(step: Step, rows: list[PackedRow], on_gpu: bool, seconds: float) -> str:
    """The kernels of a step that took `seconds`, the most costly first. On a CPU, the operators."""
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        step(rows)
        if on_gpu:
            torch.cuda.synchronize()
    costs = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
    ]
    lines = [
        f"{us / 1e3:9.2f} {count:6}  {name[:130]}" for us, count, name in sorted(costs, reverse=True)[:35]
    ]
    busy = sum(cost[0] for cost in costs) / 1e3
    return "\n".join(
        [f"{'ms':>9} {'calls':>6}  in one step, busy for {busy:.1f} of {1e3 * seconds:.1f} ms", *lines]
    )


def main(device: str, result_file: str, *slow_imports: str) -> None:
    """Gets ready while the other contenders do, and starts when its job arrives on standard input."""
    os.environ["DS_ACCELERATOR"] = device
    from ds_attn.cluster.joining import init_distributed

    for name in slow_imports:
        import_module(name)
    init_distributed()
    torch.distributed.all_reduce(torch.zeros(1, device=device))  # Starts CUDA and NCCL.
    fields = json.load(sys.stdin)
    result = train(TrainingJob(**fields | {"case": TrainingCase(**fields["case"])}))
    Path(result_file).write_text(json.dumps(result))
    os._exit(0)  # The next contender waits for this one's memory, and a tidy exit takes seconds.


if __name__ == "__main__":
    main(*sys.argv[1:])
