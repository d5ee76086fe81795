"""Public names, signatures, flags and JSON keys stay as public_surface.json has them. They may only grow.

`python -m tests.test_public_surface` records additions, and refuses any other change.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import torch

from ds_attn import cli
from ds_attn.advice import EXTRAS
from ds_attn.config.section import Section
from ds_attn.ops.sparsity_section import _MODES

RECORD = Path(__file__).with_name("public_surface.json")
MODULES = ("ds_attn", "ds_attn.nn", "ds_attn.pipeline", "ds_attn.compat.flash_attn")


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            members = vars(value) if inspect.isclass(value) else {}
            # A class with named constructors keeps its plain one to itself.
            if not any(isinstance(member, staticmethod) for member in members.values()):
                yield path, signature_of(value)
            if members and issubclass(value, torch.nn.Module):
                members = {"forward": value.forward}  # a layer's other methods serve the engine
            for key, member in members.items():
                if not key.startswith("_"):
                    yield f"{path}.{key}", signature_of(member) if callable(member) else "attribute"


def flags():
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"ds_attn.cli.{command}").add_arguments(parser)
        yield command, "command"
        places = iter(range(1, len(parser._actions) + 1))
        for action in parser._actions:
            default = "required" if action.required else f"default {action.default}"
            for flag in action.option_strings or [f"argument {next(places)}"]:
                yield f"{command} {flag}", f"takes {1 if action.nargs is None else action.nargs}, {default}"
                yield from ((f"{command} {flag} {choice}", "choice") for choice in action.choices or ())


def json_keys():
    for key, field in Section.model_fields.items():
        yield f"ds_attn.{key}", f"default {json.dumps(field.default)}"
        if get_origin(field.annotation) is Literal:
            yield from ((f"ds_attn.{key} {choice}", "choice") for choice in get_args(field.annotation))
    for mode, build in _MODES.items():
        yield f"ds_attn.sparsity.mode {mode}", signature_of(build)


def shipped():
    yield from ((f"ds-attn[{extra}]", "extra") for extra in EXTRAS)
    for path in sorted((RECORD.parents[1] / "configs").glob("*.json")):
        yield f"configs/{path.name}", "file"


def surface():
    parts = {"Python": python_names, "Command line": flags, "JSON": json_keys, "Installation": shipped}
    return {title: dict(entries()) for title, entries in parts.items()}


def parse(signature):
    """The positional names in order, every name's default (None if it has none), and the catch-alls."""
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [item.arg for item in (*arguments.posonlyargs, *arguments.args)]
    given = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = positional + [item.arg for item in arguments.kwonlyargs]
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, given, strict=True)}
    return positional, defaults, {kind for kind in ("vararg", "kwarg") if getattr(arguments, kind)}


def is_compatible(old, new):
    """Whether every call that `old` took means the same to `new`."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    (old_order, old_defaults, old_rest), (order, defaults, rest) = parse(old), parse(new)
    return (
        (order if "vararg" in old_rest else order[: len(old_order)]) == old_order
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(value is not None or name in old_defaults for name, value in defaults.items())
        and old_rest <= rest
    )


def breaches(recorded, current):
    for title, entries in recorded.items():
        now = current[title]
        for name, old in entries.items():
            if not is_compatible(old, now.get(name, "gone")):
                yield f"{name}: {old} is now {now.get(name, 'gone')}"
        for name in now.keys() - entries.keys():
            if now[name].endswith("required") and name.split()[0] in entries:
                yield f"{name} is new, and required"


def test_nothing_recorded_has_changed():
    assert list(breaches(json.loads(RECORD.read_text(encoding="utf-8")), surface())) == []


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, d=3, *, c=2, e=4, **more)", True),
        ("(a, b=1, c=2)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, b=2, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("gone", False),
    ],
)
def test_only_compatible_changes_pass(new, allowed):
    assert is_compatible("(a, b=1, *, c=2)", new) == allowed


if __name__ == "__main__":
    if RECORD.exists() and (found := list(breaches(json.loads(RECORD.read_bytes()), surface()))):
        sys.exit("\n".join(found))
    RECORD.write_text(json.dumps(surface(), indent=1) + "\n", encoding="utf-8")
