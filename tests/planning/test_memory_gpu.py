"""Planned peaks against measured ones. The table in docs/planning.md is what this prints."""

import pytest
import torch

import ds_attn
import ds_attn.pipeline.engine
import ds_attn.startup.initialize
from ds_attn.cli.bench.training_cases import TRAINING_CASES
from ds_attn.models import Lora, from_config, read_architecture
from ds_attn.pipeline.schedules import Schedule
from ds_attn.planning.footprints import Model
from ds_attn.planning.memory import memory_of_stages
from ds_attn.planning.settings import GIB, Cards, Offload, Recompute, Setting, Work
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu

LLAMA_1B, LLAMA_8B, QWEN, EXPERTS = (
    TRAINING_CASES[name].model for name in ("1b", "8b-lora", "qwen3-0.6b", "moe-stage")
)
GRANITE = LLAMA_1B | {"model_type": "granite", "num_hidden_layers": 8, "vocab_size": 49152}
TWO_STAGES, LORA = Schedule("1f1b", 2, 1), Lora(16)
# The model, its adapter, the row's length, the rows of a step, the ranks, and the rest of the setting.
CASES = {
    "llama-1b": (LLAMA_1B, None, 8192, 2, 1, {}),
    "llama-8b-lora": (LLAMA_8B, LORA, 2048, 2, 1, {}),
    "llama-8b-lora-long": (LLAMA_8B, LORA, 32768, 1, 1, {"recompute": Recompute.BUT_ATTENTION_FROM_HOST}),
    "qwen-recomputed": (QWEN, None, 32768, 2, 1, {"recompute": Recompute.ALL}),
    "qwen-stages": (QWEN, None, 4096, 4, 2, {"schedule": TWO_STAGES}),
    "qwen-zbv": (QWEN, None, 4096, 4, 2, {"schedule": Schedule("zbv", 2, 2)}),
    "llama-1b-lora-interleaved": (LLAMA_1B, LORA, 2048, 4, 2, {"schedule": Schedule("interleaved", 2, 2)}),
    "qwen-zero3": (QWEN, None, 4096, 4, 2, {"zero": 3, "recompute": Recompute.ALL}),
    "qwen-zero2": (QWEN, None, 2048, 4, 2, {"zero": 2}),
    "qwen-offload": (QWEN, None, 4096, 2, 1, {"zero": 2, "offload": Offload.OPTIMIZER}),
    "qwen-sequence": (QWEN, None, 4096, 2, 2, {"row_ranks": 2}),
    "granite": (GRANITE, None, 8192, 2, 1, {}),
    "experts": (EXPERTS | {"num_hidden_layers": 2, "vocab_size": 32000}, None, 16384, 2, 1, {}),
}


def measure(model_config, lora, config, row_length):
    model = from_config(model_config, config=config, lora=lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = ds_attn.initialize(model=model, model_parameters=trained, config=config)[0]
    peaks = [torch.cuda.max_memory_allocated()]
    tokens, positions = torch.randint(500, (1, row_length)), torch.arange(row_length)[None] % 1024
    for _ in range(2):  # the first step ends by making Adam's moments
        engine.train_batch(iter([((tokens, positions), tokens)] * engine.micro_batches))
        peaks.append(torch.cuda.max_memory_allocated())
    return engine.stage_id, [*peaks, torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved()]


@pytest.mark.parametrize("name", CASES)
def test_each_stage_s_peak_is_within_a_tenth_of_the_plan_s(name):
    model, lora, row_length, rows, ranks, choices = CASES[name]
    work = Work(Model.of(read_architecture(model), lora), row_length, rows)
    setting = Setting(
        work, Cards(ranks, 80 * GIB, 128 * GIB), **{"schedule": Schedule("1f1b", 1, 1)} | choices
    )
    config = setting.applied_to(
        {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}}
    )
    config["ds_attn"]["cuda_graphs"] = False  # they take only memory that is left over
    measured = dict(run_ranks(ranks, measure, model, lora, config, row_length, gpu=True))
    planned = [stage.card / GIB for stage in memory_of_stages(setting)]
    for stage, peaks in sorted(measured.items()):
        start, first, peak, rest, reserved = (f"{size / GIB:.2f}" for size in peaks)
        print(f"\n{name}, stage {stage}: planned {planned[stage]:.2f} GiB, measured {peak}", end="")
        print(f" (start {start}, first step {first}, between steps {rest}, reserved {reserved})")
    assert planned == pytest.approx([measured[stage][2] / GIB for stage in sorted(measured)], rel=0.1)
