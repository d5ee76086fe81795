"""What a resumed run must share with its checkpoint. Paths are left out, since files move."""

import dataclasses
import datetime
import hashlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ds_attn.checkpoints.folder import Checkpoint
from ds_attn.data.packed import Summary
from ds_attn.data.prepare import LABELLING_VERSION
from ds_attn.errors import UsageError
from ds_attn.models.files import locate
from ds_attn.train.config import deepspeed_config
from ds_attn.train.inputs import lora_of

# What the first release's checkpoints imply. "begun_by" stays with a run, for the defaults that have changed.
_OF_RELEASE_0_1 = {"objective": "sft", "labelling": 1, "begun_by": "0.1"}


def run_settings(
    args: Namespace, model: dict[str, Any], data: Summary, date: datetime.date, start: Checkpoint | None
) -> dict[str, Any]:
    shape = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    lora, saved = lora_of(args), _saved_in(start) if start else {}
    settings = {
        "objective": args.objective,
        "model": {key: model.get(key) for key in shape},
        "model_name": args.model and Path(args.model).resolve().name,
        "lora": lora and dataclasses.asdict(lora),
        "new_tokens": args.new_tokens,
        "freeze_old_tokens": args.freeze_old_tokens,
        "seed": args.seed,
        "seq_len": data.seq_len,
        "data": data.train.digest,
        "labelling": LABELLING_VERSION,
        "begun_by": saved.get("begun_by"),
    }
    if data.pairs:
        settings["reference"] = saved.get("reference") or _reference_name(args, settings)
    return settings | {"date": date.isoformat()}


def _saved_in(checkpoint: Checkpoint) -> dict[str, Any]:
    implied = {} if "labelling" in checkpoint.settings else _OF_RELEASE_0_1
    return implied | checkpoint.settings


def _reference_name(args: Namespace, settings: dict[str, Any]) -> str:
    """Stands for the model that a run begins with, so that no run takes another model's reference."""
    folders = [locate(name, ["*config.json"]).resolve() for name in (args.model, args.adapter) if name]
    paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(json.dumps([files, deepspeed_config(args), settings]).encode()).hexdigest()[:16]


def check_resumable(start: Checkpoint, settings: dict[str, Any], steps: int, args: Namespace) -> str | None:
    """Raises unless the run may go on from `start`. Returns what the user must know, if anything."""
    saved, was_asked_for = _saved_in(start), bool(args.resume)
    if args.no_decay_on_norms and start.format_version == 1:
        raise UsageError(
            f"{start.folder} has format 1, which cannot regroup its optimizer's state. "
            "Add --no-decay-on-norms after the next checkpoint"
        )
    if (objective := saved["objective"]) != settings["objective"]:
        raise UsageError(
            f"{start.folder} is of a run with --objective {objective}. To change the objective, give that "
            "run's model as --model, with another --output"
        )
    if start.position.step > steps:
        raise UsageError(f"{start.folder} is past step {steps}. --steps counts from the start of the run")
    # Under other rules of labelling, a digest cannot tell whether the data or only its labels differ.
    excused = {"data", "labelling"} if saved["labelling"] != LABELLING_VERSION else set()
    if was_asked_for:  # a model can be renamed, but without --resume another name means another model
        excused.add("model_name")
    for name, was in start.settings.items():
        if name not in excused and was != settings[name]:
            change = "its tokens differ" if name == "data" else f"its {name} is {was}, not {settings[name]}"
            raise UsageError(
                f"{start.folder} is of another run: {change}. "
                "Repeat that run's flags, or pass --overwrite to start anew"
            )
    if saved["data"] == settings["data"]:
        return None
    cause = (
        f"The data or its labelling has changed since {start.folder} was saved: "
        "this release labels some chats and prompts otherwise than the one that began the run."
    )
    if not was_asked_for:
        raise UsageError(f"{cause} Pass --resume to go on at step {start.position.step} with the new rows")
    return (
        f"{cause} The run goes on at step {start.position.step}, and may repeat or miss rows in this epoch."
    )
