"""The `ds-attn` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ds_attn.advice import nearest
from ds_attn.errors import UsageError

_COMMANDS = {
    "train": "train or fine-tune on this machine's GPUs, or on its CPU",
    "data": "show what training would learn from the data, without a GPU or the weights",
    "plan": "list the settings under which a model fits some GPUs, and write the best as a config",
    "export": "turn a training checkpoint into a Transformers folder",
    "bench": "time the kernels, or a training step, against what else is installed",
    "report": "print the versions, the GPU, the backend that would run and the kernel cache",
    "precompile": "fill the kernel cache for a model and a config, ahead of a job",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = _parser(argv[:1])
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        advice = f" Did you mean {nearest(unknown[0], args.flags)}?" if unknown[0].startswith("--") else ""
        parser.exit(2, f"ds-attn {argv[0]}: error: unrecognized arguments: {' '.join(unknown)}.{advice}\n")
    del args.flags
    args.argv = argv[1:]
    try:
        return importlib.import_module(f"{__name__}.{argv[0]}").run(args)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser(loaded: Sequence[str]) -> argparse.ArgumentParser:
    """Imports only the subcommands in `loaded`, so that `--help` is quick."""
    parser = argparse.ArgumentParser("ds-attn", description="Fast, exact attention for DeepSpeed training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in loaded:
            importlib.import_module(f"{__name__}.{name}").add_arguments(command)
            command.set_defaults(flags=list(command._option_string_actions))
    return parser
