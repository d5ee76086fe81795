"""`ds-attn plan`: which settings fit, from a model's config alone."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.train.arguments import COUNT, POSITIVE
from ds_attn.train.launch import choose_device

_SHOWN = 6
_ROWS_PER_CARD, _FEWEST_ROWS = 4, 8  # as the trainer's default has them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("work").add_argument
    add("--model", metavar="DIR_OR_NAME", help="a Transformers model, or its config.json")
    add("--ignore-fields", nargs="+", metavar="NAME", help="fields of the model's config.json to pass over")
    for flag, meaning in (("--layers", "layers"), ("--hidden-size", "width"), ("--heads", "heads")):
        add(
            flag, type=COUNT, metavar="N", help=f"without --model, the {meaning} of the trainer's new decoder"
        )
    add("--seq-len", type=COUNT, default=2048, metavar="N", help="tokens in a row (default: %(default)s)")
    add("--lora-rank", type=COUNT, metavar="N", help="plan for a LoRA adapter of this rank")
    add(
        "--lora-targets", nargs="+", metavar="NAME", help="such as q_proj v_proj (default: all linear layers)"
    )
    add("--batch-size", type=COUNT, metavar="N", help="rows in a step (default: 4 a card, and at least 8)")
    add("--micro-batch-size", type=COUNT, default=1, metavar="N", help="rows in a micro-batch (default: 1)")
    add("--stages", type=COUNT, metavar="N", help="consider only this number of stages")
    add = parser.add_argument_group("cards").add_argument
    add("--num_gpus", "--num-gpus", type=COUNT, metavar="N", help="on all hosts (default: this host's, or 1)")
    add("--gpu-memory", type=POSITIVE, metavar="GIB", help="of each card (default: this host's, or 80)")
    add("--gpus-per-host", type=COUNT, default=8, metavar="N", help="that fast links join (default: 8)")
    add("--host-memory", type=POSITIVE, default=128, metavar="GIB", help="for each card (default: 128)")
    add = parser.add_argument_group("output").add_argument
    add(
        "--all",
        action="store_true",
        help="also list the slower ways to shard, and every division of the cards",
    )
    add(
        "--output",
        type=Path,
        default=Path("plan.json"),
        metavar="FILE",
        help="for the best (default: plan.json)",
    )
    add("--overwrite", action="store_true", help="replace that file")


def run(args: argparse.Namespace) -> int:
    visible = choose_device()  # first: DeepSpeed reads the environment on import
    import torch

    from ds_attn.config.deepspeed_json import load_config
    from ds_attn.models import Lora, read_architecture
    from ds_attn.planning import report, search
    from ds_attn.planning.footprints import Model
    from ds_attn.planning.settings import GIB, Cards, Work
    from ds_attn.train.config import DEFAULT_CONFIG

    count = args.num_gpus or visible or 1
    own_memory = torch.cuda.get_device_properties(0).total_memory if visible else 80 * GIB
    memory = args.gpu_memory * GIB if args.gpu_memory else own_memory
    cards = Cards(count, memory, args.host_memory * GIB, args.gpus_per_host)
    rows = args.batch_size or max(_ROWS_PER_CARD * count, _FEWEST_ROWS) * args.micro_batch_size
    if args.lora_targets and not args.lora_rank:
        raise UsageError("--lora-targets needs --lora-rank")
    with as_usage_errors("--model: "):
        architecture = read_architecture(_model_config(args), args.ignore_fields or ())
        lora = Lora(args.lora_rank, targets=args.lora_targets) if args.lora_rank else None
        work = Work(Model.of(architecture, lora), args.seq_len, rows, args.micro_batch_size)
    if not search.can_divide(work, cards, args.stages):
        raise UsageError(
            f"{count} cards cannot be divided into {args.stages or 'any'} stages and into replicas that "
            f"share {rows} rows in micro-batches of {args.micro_batch_size}. Change --batch-size"
        )
    if not (plans := search.plans_for(work, cards, args.stages)):
        raise UsageError(report.describe_misfit(work, cards, architecture, args.stages))

    shown = plans if args.all else search.fastest_by_division(plans)[:_SHOWN]
    rows_shown = [report.row_of(plan, plans[0]) for plan in shown]
    table = Table(*rows_shown[0], box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for row in rows_shown:
        table.add_row(*row.values())
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 130)
    console.print(f"{report.describe_question(work, cards)}.")
    console.print(table)
    best = plans[0].setting.applied_to(load_config(DEFAULT_CONFIG))
    _write(args.output, json.dumps(best, indent=2) + "\n", args.overwrite)
    print(f"Wrote the first to {args.output}: {report.describe_setting(plans[0].setting)}")
    return 0


def _model_config(args: argparse.Namespace) -> dict[str, Any]:
    from ds_attn.models.files import read_json, read_model_config
    from ds_attn.train.inputs import new_decoder

    if bool(args.model) == bool(args.layers or args.hidden_size or args.heads):
        raise ValueError("give either a model, or a new decoder's --layers, --hidden-size and --heads")
    if not args.model:
        return new_decoder(args)
    return read_json(Path(args.model)) if Path(args.model).is_file() else read_model_config(args.model)


def _write(path: Path, text: str, overwrite: bool) -> None:
    with as_usage_errors("--output: "):
        if path.exists() and not overwrite and path.read_bytes() != text.encode():
            raise ValueError(f"{path} holds something else. Pass --overwrite, or name another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
