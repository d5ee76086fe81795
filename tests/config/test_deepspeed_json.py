import base64
import json
from pathlib import Path

import pytest

from ds_attn.config.auto_values import fill_auto, resolve_auto
from ds_attn.config.deepspeed_json import load_config

WANT = {"train_batch_size": 8, "bf16": {"enabled": False}, "pipeline": {"stages": 2}}
TEXT = json.dumps(WANT, indent=2)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("{\n", "{ // größer: False\n# more\n", 1).encode("cp1252"),
        TEXT.replace("2\n", "2,\n").replace('"pipeline"', "pipeline").encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "comments", "loose"],
)
def test_files_as_editors_save_them(tmp_path, data):
    (tmp_path / "c.json").write_bytes(data)
    assert load_config(tmp_path / "c.json") == load_config(str(tmp_path / "c.json")) == WANT


def test_a_dict_is_copied_and_base64_is_decoded():
    assert load_config(WANT)["pipeline"] is not WANT["pipeline"]
    assert load_config(base64.urlsafe_b64encode(TEXT.encode()).decode()) == WANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{\n"bf16": {\n"enabled": False,\n}\n}',
            r'"bf16\.enabled" is read as the string .False,.\. Write false',
        ),
        (
            '{\n"zero_optimization": {\n"overlap_comm": True\n}\n}',
            r'"zero_optimization\.overlap_comm".*Write true',
        ),
        ('{"fp16": {"enabled": False}, "train_batch_size": 8}', '"enabled".*Write false'),
        ('{"fp16": {"enabled": "false"}}', r'"fp16\.enabled".*no quotes'),
        ('{\n"optimizer": None,\n}', '"optimizer".*Write null'),
        (
            '{"pipeline": {"activation_checkpoint_intervall": 1}}',
            'intervall" is unknown.*"activation_checkpoint_interval"',
        ),
        (
            '{"activation_checkpointing": {"partition_activation": true}}',
            'Did you mean "partition_activations"',
        ),
        ('{"activation_checkpointing": {"use_reentrant": false}}', 'use_reentrant.*belongs under "pipeline"'),
        ('{"activation_checkpointing": true}', '"activation_checkpointing" must be an object'),
        ('{"pipeline": {"stages": "2"}}', r'"pipeline\.stages" must be a whole number'),
        ('{"pipeline": {"activation_checkpoint_interval": true}}', "must be a whole number"),
        ('{"zero_optimisation": {"stage": 3}}', '"zero_optimisation". Did you mean "zero_optimization"'),
        ('{\n"gradient_clipping": NaN,\n}', '"gradient_clipping" must be a number'),
        ('{"optimizer": {"type": "Adam", "params": {"lr": "1e-4"}}}', r'params\.lr" must be a number'),
        ('{"optimizer": {"params": {}}}', r'"optimizer\.type" is missing'),
        ('{"bf16": true}', '"bf16" must be an object'),
        ('{"bf16": {"enabled": "no"}}', "must be true or false"),
        ('{"schedule": "zbv"}', '"schedule". It belongs under "ds_attn"'),
        ('{"pipeline": {"schedule": "zbv"}}', 'It belongs under "ds_attn"'),
        ('{"ds-attn": {}}', 'Did you mean "ds_attn"'),
        ('{"bf16": {}, "bf16": {}}', '"bf16" appears twice'),
        ('{"train_batch_size": 8,\n"bf16": {', "cannot be read as JSON.*line 2"),
        ('{"bf16": "auto"}', '"bf16" must be an object'),
        ('{"optimizer": {"type": "Adam", "params": 3}}', r'"optimizer\.params" must be an object'),
        pytest.param('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "more than 100 deep", id="very deep"),
        pytest.param('{"a": ' * 101 + "1" + "}" * 101, "more than 100 deep", id="too deep"),
        ("[]", "one JSON object"),
        ("", "one JSON object"),
    ],
)
def test_what_deepspeed_would_misread_is_named(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "c.json")


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match=r"nowhere/c\.json"):
        load_config(Path("nowhere/c.json"))


def test_values_that_only_look_wrong_pass():
    config = {"zero_optimization": {"offload_param": {"device": "none"}}, "wandb": {"project": "true north"}}
    assert load_config(config | {"bfloat16": {}, "gradient_checkpointing": True}).items() >= config.items()


def transformers_config():
    return {
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
        },
        "scheduler": {
            "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
        },
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": "auto"},
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "pipeline": {"stages": "auto"},
        "ds_attn": {"backend": "auto"},
    }


def test_auto_is_filled_from_what_is_known():
    known = {
        "optimizer.params.lr": 0.5,
        "scheduler.params.warmup_num_steps": 3,
        "train_micro_batch_size_per_gpu": 2,
    }
    config = fill_auto(transformers_config(), known)
    resolve_auto(config, {"hidden_size": 10})
    assert config == {
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": 0.5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0},
        },
        "scheduler": {"params": {"warmup_min_lr": 0, "warmup_max_lr": 0.5, "warmup_num_steps": 3}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100},
        "gradient_clipping": 1.0,
        "train_micro_batch_size_per_gpu": 2,
        "pipeline": {"stages": "auto"},
        "ds_attn": {"backend": "auto"},
    }


@pytest.mark.parametrize("section", ["optimizer", "scheduler"])
def test_params_may_be_null(section):
    written = {section: {"type": "Adam", "params": None}}
    resolve_auto(config := load_config(written), {})
    assert config == written


def test_every_auto_that_is_not_known_is_named():
    with pytest.raises(ValueError, match="nothing to take the value from") as caught:
        resolve_auto(transformers_config(), {})
    for key in ("optimizer.params.lr", "scheduler.params.warmup_num_steps", "train_micro_batch_size_per_gpu"):
        assert f'"{key}"' in str(caught.value)


def test_a_key_of_our_section_at_the_top_level_gets_a_warning():
    with pytest.warns(UserWarning, match='"branches" does nothing here. It belongs under "ds_attn"'):
        load_config({"branches": True})
