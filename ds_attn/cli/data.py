"""`ds-attn data`: what `train` would learn from the same flags, without a GPU or the weights."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ds_attn.errors import UsageError
from ds_attn.train import arguments
from ds_attn.train.launch import choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_own_arguments(parser)
    arguments.add_input_arguments(parser)


def add_own_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--show",
        type=arguments.COUNT_OR_ZERO,
        default=3,
        metavar="N",
        help="documents to print (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write every document as a line of JSON")


def run(args: argparse.Namespace) -> int:
    arguments.check_input_arguments(args)
    choose_device()  # before DeepSpeed is imported
    from ds_attn.data.documents import CELL, PAIR_CELL
    from ds_attn.data.encoder import Encoded
    from ds_attn.data.preview import documents_in, marked_text
    from ds_attn.train import data, inputs
    from ds_attn.train.config import deepspeed_config
    from ds_attn.train.display import Display

    config, (_, model) = deepspeed_config(args), inputs.read_model(args)
    tokenizer, display = inputs.load_tokenizer(args), Display(enabled=True)
    preparation = data.plan_preparation(args, config, model, tokenizer)
    parts = [part for source in (*preparation.sources, *preparation.held_out) for part in source.parts]
    read = {path.resolve() for path in (*(Path(part.name) for part in parts), *inputs.paths_read(args))}
    if args.output and args.output.resolve() in read:
        raise UsageError(f"--output {args.output} would replace an input: choose another file")
    display.say("\n".join(data.describe_sources(preparation, config, model)))
    kind, left_to_show = PAIR_CELL if args.objective == "dpo" else CELL, args.show

    def watch(example: Encoded, is_held_out: bool) -> None:
        nonlocal left_to_show
        shows = left_to_show > 0 and not is_held_out
        for piece in example.pieces if file or shows else ():
            shows = shows and left_to_show > 0
            left_to_show -= shows
            for document in documents_in(piece, kind) if file or shows else ():
                if shows:
                    display.say(f"\n{example.place}: {len(document['input_ids']):,} tokens")
                    display.show(marked_text(document, tokenizer))
                if file:
                    file.write(json.dumps(document | ({"held_out": True} if is_held_out else {})) + "\n")

    with _replacing(args.output) as file, display.progress("Preparing the data") as report:
        if args.data_cache:
            summary = preparation.pack(args.data_cache / preparation.key(), report, watch).summary
        else:
            summary = preparation.run([len, len], report, watch)
    display.say("\n".join(["", *summary.describe(), *([f"Documents: {args.output}"] if args.output else [])]))
    return 0


@contextlib.contextmanager
def _replacing(path: Path | None) -> Iterator[IO[str] | None]:
    """A file that gets its name only once it is whole."""
    if path is None:
        yield None
        return
    is_special = path.exists() and not path.is_file()  # such as /dev/stdout, which must not be renamed over
    partial = path if is_special else path.resolve().with_name(f".{path.name}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w") as file:
            yield file
        if not is_special:
            partial.replace(path.resolve())
    except OSError as error:
        raise UsageError(f"{path} could not be written: {error.strerror}") from error
    finally:
        if not is_special:
            partial.unlink(missing_ok=True)
