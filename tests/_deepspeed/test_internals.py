"""The private names of DeepSpeed that we lean on: they stay behind the door, and DeepSpeed still has them."""

import ast
import importlib
import inspect
import re
import warnings
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE

import ds_attn
from ds_attn._deepspeed import engine, pipeline_engine, pipeline_module, stage_engine
from ds_attn._deepspeed.internals import TESTED_VERSIONS, warn_if_untested
from ds_attn._deepspeed.optimizers import HalfPrecisionOptimizer
from tests.own_layers import TIED
from tests.ranks import run_ranks
from tests.runs import start, train_step

PACKAGE = Path(ds_attn.__file__).parent
DOOR = PACKAGE / "_deepspeed"
MODULES = [
    "comm.torch",
    "runtime.zero.parameter_offload",
    "runtime.zero.partitioned_param_coordinator",
    "utils.groups",
]
SUBCLASSES = [
    engine.ExactEngine,
    stage_engine.ExactStageEngine,
    pipeline_engine.StockSteps,
    pipeline_module.StockModule,
    pipeline_module.BuildingModule,
    HalfPrecisionOptimizer,
]
ONLY_IN_SOME_VERSIONS = {
    "_can_copy_back_from_cpu_adam",
    "_fill_missing_grad_partitions",
    "_offload_unpublished_param_ids",
    "_offload_partition_only_param_ids",
}
ONLY_IN_SOME_MODES = {"_zero_padding", "ds_grad_is_ready"}
IS_PRIVATE = re.compile(r"(_[A-Za-z]|ds_(?!attn))\w*").fullmatch


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def taken_by(path):
    """The private names that a file reads or writes, as attributes or as strings, and does not define."""
    nodes = nodes_of(path)
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return set(filter(IS_PRIVATE, used)) - defined_by(path)


def defined_by(path):
    nodes = nodes_of(path)
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    return own | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def names_on_stock_objects():
    """Every attribute that DeepSpeed's own engines, and all that hangs on them, have after a step."""
    objects = [importlib.import_module(f"deepspeed.{module}") for module in MODULES]
    for stages, zero in ((1, 1), (0, 2), (0, 3)):
        run = TIED.but(stages=stages, zero=zero, offload=zero == 2, stock=True)
        stock = start(run.but(config={"zero_force_ds_cpu_optimizer": False}))
        train_step(run, stock, 0)
        stock._curr_ckpt_path = None  # only while it saves
        objects += [stock, stock.optimizer, *stock.module.modules(), *stock.module.parameters()]
    hooks = stock.optimizer.parameter_offload
    leaf = deepspeed.utils.set_z3_leaf_modules(MoE(2, torch.nn.Linear(2, 2)), [MoE])
    objects += [hooks, hooks.get_param_coordinator(), stock.module._parameters, *leaf]
    scheduled = torch.optim.lr_scheduler.ConstantLR(torch.optim.Adam([torch.zeros(1)])).optimizer
    return {name for value in (*objects, scheduled, scheduled.step) for name in dir(value)}


@pytest.fixture(scope="module")
def deepspeed_names():
    return run_ranks(1, names_on_stock_objects)[0]


def names_of_torch():
    owners = (torch, torch._C, torch.Tensor, torch.nn.Module(), torch.distributed.distributed_c10d, object)
    return {name for owner in owners for name in dir(owner)} | {"_replace", "_make", "_asdict", "_fields"}


@pytest.mark.distributed
def test_deepspeeds_objects_have_each_private_name_that_the_door_takes(deepspeed_names):
    files = list(DOOR.glob("*.py"))
    taken = set().union(*map(taken_by, files)) - set().union(*map(defined_by, files))
    assert len(taken & deepspeed_names) > 30
    foreign = {name for name in taken - names_of_torch() if not name.startswith(("_ds_attn", "_EXPERT_"))}
    assert foreign - deepspeed_names - ONLY_IN_SOME_VERSIONS - ONLY_IN_SOME_MODES == set()


@pytest.mark.distributed
def test_no_private_name_of_deepspeed_is_taken_outside_the_door(deepspeed_names):
    files = [path for folder in (PACKAGE, PACKAGE / "pipeline") for path in folder.rglob("*.py")]
    theirs = deepspeed_names - names_of_torch()
    taken = {path.name: taken_by(path) & theirs for path in files if path.parent != DOOR}
    assert {name: found for name, found in taken.items() if found} == {}


@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_each_private_method_that_nothing_of_ours_calls_overrides_one_of_deepspeeds(subclass):
    """Otherwise DeepSpeed has renamed it, and ours is dead."""
    stock = [base for base in subclass.__mro__ if base.__module__.startswith("deepspeed.")]
    source = inspect.getsource(subclass)
    methods = [
        name for name, value in vars(subclass).items() if inspect.isfunction(value) and IS_PRIVATE(name)
    ]
    overrides = [name for name in methods if f"self.{name}" not in source]
    assert [name for name in overrides if not any(hasattr(base, name) for base in stock)] == []


def test_an_untested_version_gets_a_warning():
    with pytest.warns(UserWarning, match=r"tested with 0\.19\.8, .*not with 0\.99\.0"):
        warn_if_untested("0.99.0")
    with warnings.catch_warnings(action="error"):
        warn_if_untested(f"{TESTED_VERSIONS[0]}+local")


def test_initialize_gives_the_warning(monkeypatch):
    monkeypatch.setattr(deepspeed, "__version__", "0.99.0")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"0\.99\.0"):
        ds_attn.initialize(model=torch.nn.Linear(1, 1), config={"train_batch_size": 1})
