"""Read a DeepSpeed config as people write it, and refuse what DeepSpeed would silently misread."""

import base64
import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import hjson

from ds_attn.config.deepspeed_keys import check_keys
from ds_attn.config.paths import MOST_LEVELS, is_too_deep, leaves

DeepSpeedJson = dict[str, Any]
ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

# Hjson reads an unquoted word, and the rest of its line, as a string; any such string counts as true.
_WORD_AS_STRING = re.compile(r"\s*((?i:true|false)|None|NULL)\s*(?:$|[,;}\]#/])")
_UNQUOTED_WORD = re.compile(
    r"^(?!\s*(?:#|//)).*?(\w+)[\"']?\s*:\s*(True|False|None|TRUE|FALSE)\b", re.MULTILINE
)


def load_config(source: ConfigSource) -> DeepSpeedJson:
    """A checked copy of a config given as a dict, a path, or the launcher's base64 text."""
    try:
        config = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(source)
    except RecursionError:
        config = None
    if config is None or is_too_deep(config):
        raise ValueError(f"config: lists and objects are nested more than {MOST_LEVELS} deep")
    for path, section, key in leaves(config):
        if isinstance(value := section[key], str) and (word := _WORD_AS_STRING.match(value)):
            raise ValueError(_word_message(path, value, word[1]))
    check_keys(config)
    return config


def zero_stage_of(config: DeepSpeedJson) -> int:
    zero = config.get("zero_optimization", {})
    stage = zero.get("stage", 0) if isinstance(zero, Mapping) else zero
    if stage not in range(4):
        raise ValueError(f'config: "zero_optimization.stage" must be 0, 1, 2 or 3, not {stage!r}')
    return int(stage)


def precision_of(config: DeepSpeedJson) -> str:
    """The name in torch of the dtype that the model's parameters will have."""
    if config.get("fp16", {}).get("enabled"):
        return "float16"
    bf16: DeepSpeedJson = config.get("bf16") or config.get("bfloat16") or {}
    return "bfloat16" if bf16.get("enabled") else "float32"


def _read(source: str | os.PathLike[str]) -> DeepSpeedJson:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config must be a dict or a path, not {type(source).__name__}")
    if os.path.exists(source):
        return _parse(Path(source).read_bytes(), str(source))
    installed = Path(__file__).parents[1] / source
    if Path(source).parent == Path("configs") and os.path.isfile(installed):
        return _parse(installed.read_bytes(), str(source))
    try:
        return _parse(base64.urlsafe_b64decode(str(source)), "config")
    except ValueError:
        raise FileNotFoundError(f"the config file {os.fspath(source)!r} does not exist") from None


def _parse(data: bytes, name: str) -> DeepSpeedJson:
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except ValueError as error:
        if word := _UNQUOTED_WORD.search(text):
            raise ValueError(f"{name}: {_word_message(word[1], word[2], word[2])}") from None
        raise ValueError(f"{name} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict) or not config:
        raise ValueError(f"{name} must hold one JSON object with DeepSpeed's settings")
    return config


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> DeepSpeedJson:
    result: DeepSpeedJson = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'the key "{key}" appears twice')
        result[key] = value
    return result


def _word_message(path: str, value: str, word: str) -> str:
    spelling = word.lower() if word.lower() in ("true", "false") else "null"
    return f'config: "{path}" is read as the string {value!r}. Write {spelling}: lower case, no quotes.'
