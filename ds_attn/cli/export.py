"""`ds-attn export`: a checkpoint becomes a Transformers folder, with no GPU and no ranks."""

import argparse
import shutil
from pathlib import Path

from ds_attn.checkpoints.folder import MODEL, Checkpoint
from ds_attn.errors import UsageError, as_usage_errors
from ds_attn.train.launch import choose_device
from ds_attn.train.output import OutputFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a run's output folder for its latest")
    add("output", type=Path, help="the folder to write")
    add(
        "--adapter", action="store_true", help="of a LoRA run, write the adapter in place of the merged model"
    )
    add("--allow-pickle", action="store_true", help="merge into a base model that has only .bin weights")
    add("--overwrite", action="store_true", help="write into a folder that is not empty")


def run(args: argparse.Namespace) -> int:
    choose_device()
    checkpoint, folder = Checkpoint.find(args.checkpoint), args.output
    checkpoint.check_files(MODEL)
    has_lora = bool(checkpoint.settings.get("lora"))
    if args.adapter and not has_lora:
        raise UsageError(f"--adapter: {checkpoint.folder} was not trained with LoRA")
    if folder.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise UsageError(f"{folder} lies inside the checkpoint: choose another folder")
    output = OutputFolder(folder)
    with as_usage_errors(), output.locked():
        output.check_unused(args.overwrite)
        unmerged = output.work / "adapter"
        for stale in (output.staged_model, unmerged):
            shutil.rmtree(stale, ignore_errors=True)
        if has_lora and not args.adapter:
            from ds_attn.models import merge_adapter

            _write_as_trained(checkpoint, unmerged)
            shutil.copytree(unmerged, output.staged_model, ignore=shutil.ignore_patterns("adapter_*"))
            merge_adapter(unmerged, output.staged_model, allow_pickle=args.allow_pickle)
        else:
            _write_as_trained(checkpoint, output.staged_model)
        output.publish_model()
    print(f"Wrote the model of {checkpoint.folder} to {folder}")
    return 0


def _write_as_trained(checkpoint: Checkpoint, folder: Path) -> None:
    """The model or its adapter, with the tokenizer. Of an engine's own checkpoint, just the tensors."""
    if checkpoint.format_version == 1:
        shutil.copytree(checkpoint.folder / MODEL, folder)
        return
    from ds_attn.checkpoints.reading import weight_readers
    from ds_attn.models import export_tensors
    from ds_attn.models.export import DESCRIPTION
    from ds_attn.models.files import MODEL_WEIGHTS
    from ds_attn.models.shards import write_tensors

    readers = weight_readers(checkpoint)
    if checkpoint.settings:
        shutil.copytree(checkpoint.folder / MODEL, folder, ignore=shutil.ignore_patterns(DESCRIPTION))
        export_tensors(checkpoint.folder / MODEL, readers, folder)
    else:
        write_tensors(folder, MODEL_WEIGHTS, ((name, read()) for name, read in readers.items()))
