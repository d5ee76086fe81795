"""`ds-attn precompile`: compile the CUDA kernels that a training run will ask for. It needs no GPU."""

import argparse
from typing import Any

from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.train import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ds_attn.backends import cuda
    from ds_attn.backends.cuda.compiler import nvrtc_version

    try:
        version = nvrtc_version()
    except RuntimeError as error:
        raise UsageError(error) from None
    files = set()
    with as_usage_errors():
        for dtype, head_dim, options, alibi in kernel_variants(args):
            files.update(cuda.precompile(dtype, head_dim, options, alibi=alibi))
    print(f"{len(files)} kernels for jobs with NVRTC {version} are ready in {cuda.cache_folder()}")
    return 0


def kernel_variants(args: argparse.Namespace) -> list[tuple[Any, ...]]:
    """`(dtype, head_dim, options, alibi)` of each distinct call, in training and in evaluation."""
    import torch

    from ds_attn.config.auto_values import fill_precision
    from ds_attn.config.deepspeed_json import precision_of
    from ds_attn.config.section import parse_section
    from ds_attn.ops.arguments import Arguments
    from ds_attn.train.config import deepspeed_config
    from ds_attn.train.inputs import read_model

    config = deepspeed_config(args)
    fill_precision(config, has_bf16=True)
    dtype = getattr(torch, precision_of(config))
    if dtype == torch.float32:
        raise UsageError(
            'The CUDA kernels need half precision, and the config enables neither "bf16" nor "fp16"'
        )
    section = parse_section(config.get("ds_attn"))
    variants = []
    for call in read_model(args)[1].attention_calls(section):
        keywords = dict(call.options)
        alibi = keywords.pop("alibi_slopes") is not None
        if keywords.pop("backend") in ("auto", "cuda"):
            q, v = (
                torch.empty(1, call.heads, size, device="meta") for size in (call.head_dim, call.value_dim)
            )
            variants.append((dtype, call.head_dim, Arguments(q, q, v, **keywords).options(), alibi))
    if not variants:
        raise UsageError(
            'The config\'s "ds_attn.backend" is not "cuda" or "auto", so there is nothing to compile'
        )
    return list(dict.fromkeys(variants))
