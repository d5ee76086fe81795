import base64
import json
from pathlib import Path

import pytest

from ds_attn.cli import main

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("gpus", "visible", "flags", "slots", "shared"),
    [
        (0, None, [], "-1,-1", False),
        (1, None, [], "0,-1", True),
        (1, None, ["--model", "m"], "0", False),
        (3, None, [], "0,1,2", False),
        (2, "5,7", [], "5,7", False),
        (4, None, ["--num_gpus", "2"], "0,1", False),
        (7, None, ["--stages", "3"], "0,1,2,3,4,5", False),
        (2, None, ["--deepspeed_config", str(CONFIGS / "tensor_parallel.json")], "0,1,-1,-1", True),
    ],
)
def test_the_ranks_fit_the_config_and_the_visible_gpus(monkeypatch, gpus, visible, flags, slots, shared):
    command = []
    monkeypatch.setattr("os.execv", lambda program, words: command.extend(words))
    monkeypatch.setattr("ds_attn.cli.train.choose_device", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    main(["train", *flags, "--output", "a b; c"])

    (hosts,) = (word.partition("=")[2] for word in command if word.startswith("--world_info"))
    assert json.loads(base64.urlsafe_b64decode(hosts)) == {"localhost": slots.split(",")}
    passed_on = [] if "--num_gpus" in flags else flags
    expected = [*passed_on, "--output", "a b; c", *["--share-gpu"] * shared]
    assert command[command.index("ds_attn.pipeline.train") + 1 :] == expected
