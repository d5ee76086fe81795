"""The trainer's flags."""

import argparse
import codecs
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_attn.data.columns import NAMEABLE
from ds_attn.data.formats.record import parse_json
from ds_attn.errors import UsageError

DESCRIPTION = "Fine-tune a Transformers model, or train a small decoder from scratch."
LATEST = Path("latest")

# A flag on the left means nothing without the one on the right.
_NEEDS = {
    "lora_rank": "model",
    "adapter": "model",
    "new_tokens": "model",
    "chat_template": "model",
    "chat_template_kwargs": "model",
    "trust_remote_code": "model",
    "weights": "data",
    "allow_pickle": "model",
    "ignore_fields": "model",
    "lora_alpha": "lora_rank",
    "lora_dropout": "lora_rank",
    "lora_targets": "lora_rank",
    "freeze_old_tokens": "new_tokens",
}
_FROM_SCRATCH = ("layers", "hidden_size", "heads")
_LARGEST_WEIGHT = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    _add_training_arguments(parser.add_argument_group("training").add_argument)
    _add_output_arguments(parser.add_argument_group("output").add_argument)
    # Launchers and Transformers users' habits add these.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say what is trained, and on what."""
    add = add_model_arguments(parser).add_argument
    add("--allow-pickle", action="store_true", help="load a model that has only .bin weights")
    add("--trust-remote-code", action="store_true", help="run the code that the model's tokenizer brings")
    _add_adaptation_arguments(parser.add_argument_group("LoRA and new tokens").add_argument)
    _add_objective_arguments(parser.add_argument_group("objective").add_argument)
    _add_data_arguments(parser.add_argument_group("data").add_argument)


def add_model_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Adds the flags that decide which kernels a run needs, and returns their group."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add(
        "--deepspeed_config",
        "--deepspeed-config",
        type=Path,
        metavar="FILE",
        help="DeepSpeed's JSON file (default: configs/auto.json)",
    )
    add(
        "--model",
        metavar="DIR_OR_NAME",
        help="a Transformers model to fine-tune (default: a new decoder whose tokens are bytes)",
    )
    add("--ignore-fields", nargs="+", metavar="NAME", help="fields of the model's config.json to pass over")
    add("--layers", type=COUNT, metavar="N", help="layers of a new decoder (default: 4)")
    add("--hidden-size", type=COUNT, metavar="N", help="width of a new decoder (default: 128)")
    add("--heads", type=COUNT, metavar="N", help="heads of a new decoder (default: one for each 64 of width)")
    return group


def _add_adaptation_arguments(add: Callable[..., Any]) -> None:
    add("--lora-rank", type=COUNT, metavar="N", help="train a LoRA adapter of this rank")
    add("--lora-alpha", type=POSITIVE, metavar="X", help="the adapter's scale (default: twice the rank)")
    add("--lora-dropout", type=SHARE, metavar="P", help="dropout on the adapter's input (default: 0)")
    add(
        "--lora-targets", nargs="+", metavar="NAME", help="such as q_proj v_proj (default: all linear layers)"
    )
    add(
        "--adapter",
        metavar="DIR_OR_NAME",
        help="train this LoRA adapter of --model further, with its tokenizer",
    )
    add("--merge-lora", action="store_true", help="write the merged model in place of the adapter")
    add("--new-tokens", nargs="+", metavar="TOKEN", help="add these to the tokenizer and the embedding")
    add(
        "--freeze-old-tokens",
        action="store_true",
        help="keep the embedding and head rows of all other tokens as they are (LoRA always does)",
    )


def _add_objective_arguments(add: Callable[..., Any]) -> None:
    add(
        "--objective",
        choices=("sft", "dpo"),
        default="sft",
        help="learn the answers, or which of two is preferred (default: %(default)s)",
    )
    add("--beta", type=POSITIVE, metavar="X", help="how near DPO keeps to the starting model (default: 0.1)")


def _add_data_arguments(add: Callable[..., Any]) -> None:
    add(
        "--data",
        nargs="+",
        action="extend",
        type=Path,
        metavar="PATH",
        help="files, folders of them, saved data sets or names on the Hub (default: Python's help texts)",
    )
    add(
        "--weights",
        nargs="+",
        action="extend",
        type=_number(
            float, lambda value: 0 < value <= _LARGEST_WEIGHT, f"a number above 0, up to {_LARGEST_WEIGHT}"
        ),
        metavar="X",
        help="for each of --data, how often an epoch has each of its rows (default: 1)",
    )
    add("--eval-data", nargs="+", action="extend", type=Path, metavar="PATH", help="held-out data, as --data")
    add(
        "--held-out",
        type=SHARE,
        default=0.05,
        metavar="SHARE",
        help="without --eval-data, hold out this share of the rows, at most 1,000 (default: %(default)s)",
    )
    add(
        "--seq-len",
        type=_number(int, lambda value: value >= 2, "a whole number of at least 2"),
        metavar="N",
        help="tokens in a packed row (default: 256, or with --model its context up to 2,048)",
    )
    add(
        "--columns",
        nargs="+",
        type=_column,
        metavar="OURS=YOURS",
        help="your names for the columns, such as prompt=question completion=answer",
    )
    add(
        "--split-text",
        choices=("line", "paragraph", "file"),
        default="line",
        help="what makes a document in a plain text file (default: %(default)s)",
    )
    add(
        "--encoding",
        type=_encoding,
        default="utf-8",
        metavar="NAME",
        help="of files without a byte-order mark (default: %(default)s)",
    )
    add(
        "--csv-quotes",
        choices=("yes", "no"),
        help="whether a quote at the start of a CSV or TSV cell quotes it (default: yes, but stop in doubt)",
    )
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help='variables for the template, such as {"enable_thinking": false}; a row\'s own beat them',
    )
    add(
        "--skip-bad-rows",
        action="store_true",
        help="skip and count the rows that would stop the run, such as those that the template cannot write",
    )
    add(
        "--workers",
        type=COUNT,
        metavar="N",
        help="processes that prepare the data (default: one a core, up to 32)",
    )
    add("--data-cache", type=Path, metavar="DIR", help="keep the packed rows here, for other runs to reuse")


def _add_training_arguments(add: Callable[..., Any]) -> None:
    add(
        "--steps", type=COUNT, metavar="N", help="optimizer steps (default: one epoch, or 120 without --data)"
    )
    add("--epochs", type=POSITIVE, metavar="X", help="passes over the data, in place of --steps")
    add(
        "--learning-rate",
        type=POSITIVE,
        metavar="X",
        help="beats the JSON file (default: 2e-5, with LoRA 2e-4, for a new decoder 3e-3; DPO takes 1/20)",
    )
    add(
        "--micro-batch-size",
        type=COUNT,
        metavar="N",
        help="rows in a micro-batch; beats the JSON file (default: 1, for a new decoder 4)",
    )
    add(
        "--accumulation-steps",
        type=COUNT,
        metavar="N",
        help="micro-batches in a step; beats the JSON file (default: 8, for a new decoder 4)",
    )
    add(
        "--no-decay-on-norms",
        action="store_true",
        help="exempt norms and biases from weight decay, as Trainer does",
    )
    add("--stages", type=COUNT, metavar="N", help="pipeline stages; beats the JSON file")
    add(
        "--seed",
        type=_number(int, lambda value: 0 <= value < 2**31, "a whole number from 0 to 2**31 - 1"),
        default=0,
        metavar="N",
        help="of new weights, dropout and the order of the data (default: %(default)s)",
    )
    add("--share-gpu", action="store_true", help="run all of a host's ranks on its first GPU")


def _add_output_arguments(add: Callable[..., Any]) -> None:
    add("--output", type=Path, metavar="DIR", help="where the results go (default: a new folder under runs/)")
    add("--overwrite", action="store_true", help="replace the model, checkpoints and metrics in --output")
    add(
        "--resume",
        nargs="?",
        type=Path,
        const=LATEST,
        metavar="CHECKPOINT",
        help="go on from this checkpoint, or from the latest in --output",
    )
    for flag, default, meaning in (
        ("--save-every", 500, "steps between checkpoints; 0 saves only at the end and on a signal"),
        ("--keep-checkpoints", 2, "how many of the latest checkpoints to keep; 0 writes none"),
        ("--eval-every", 100, "steps between held-out losses; 0 takes only the first and the last"),
    ):
        add(flag, type=COUNT_OR_ZERO, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add(
        "--wait-for-saves",
        action="store_true",
        help="pause while a checkpoint is written, which spares memory",
    )


def check_arguments(args: argparse.Namespace) -> None:
    check_input_arguments(args)
    if args.steps and args.epochs:
        raise UsageError("Give --steps or --epochs, not both")
    if args.resume == LATEST and (args.overwrite or not args.output):
        raise UsageError("--resume without a checkpoint needs --output, and cannot go with --overwrite")


def check_input_arguments(args: argparse.Namespace) -> None:
    """Refuses flags that would be ignored."""
    for name, needed in _NEEDS.items():
        if getattr(args, name) and not getattr(args, needed):
            raise UsageError(f"{flag_of(name)} needs {flag_of(needed)}")
    for name in _FROM_SCRATCH:
        if getattr(args, name) and args.model:
            raise UsageError(f"{flag_of(name)} shapes a new decoder, and cannot go with --model")
    if args.adapter and args.lora_rank:
        raise UsageError("--adapter brings its own rank, alpha and targets, and cannot go with --lora-rank")
    if args.merge_lora and not (args.lora_rank or args.adapter):
        raise UsageError("--merge-lora needs --lora-rank or --adapter")
    if args.beta and args.objective != "dpo":
        raise UsageError("--beta needs --objective dpo")
    if args.objective == "dpo" and not args.data:
        raise UsageError('--objective dpo needs --data, with "prompt", "chosen" and "rejected"')
    if args.weights and len(args.weights) != len(args.data):
        raise UsageError(
            f"--weights has {len(args.weights)} numbers, and --data has {len(args.data)} sources"
        )
    if args.chat_template and not args.chat_template.is_file():
        raise UsageError(f"--chat-template {args.chat_template}: no such file")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _number(kind: type, is_valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if is_valid(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


COUNT = _number(int, lambda value: value > 0, "a whole number above 0")
COUNT_OR_ZERO = _number(int, lambda value: value >= 0, "a whole number of at least 0")
POSITIVE = _number(float, lambda value: 0 < value < math.inf, "a number above 0")
SHARE = _number(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")


def _column(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if ours not in NAMEABLE or not theirs:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COLUMN with one of {', '.join(NAMEABLE)}")
    return ours, theirs


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := parse_json(text, "it"), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r:.60} is not an object in JSON")


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding") from None
