import pytest
import transformers

from ds_attn.models.transformers.experts import expert_weights, find_swiglu_experts
from tests.models.every_type import small_config


@pytest.mark.parametrize(
    ("model_type", "fields", "is_swiglu"),
    [
        ("qwen3_moe", {}, True),
        ("mixtral", {}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
        ("gpt_oss", {}, False),
        ("deepseek_v4", {}, False),  # it clamps
    ],
)
def test_only_experts_that_compute_plain_swiglu_are_replaced(model_type, fields, is_swiglu):
    config = small_config(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    assert any(map(expert_weights, model.modules()))
    assert bool(find_swiglu_experts(model)) == is_swiglu
