"""Types that no Transformers has yet, each with a trap."""

import pytest
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

from ds_attn.config.section import parse_section
from ds_attn.models import read_architecture
from ds_attn.models.interface import Changes
from tests.models.every_type import small_config
from tests.models.tiny import SIZES


class LaterConfig(LlamaConfig):
    model_type = "later_type"


class LaterForCausalLM(LlamaForCausalLM):
    config_class = LaterConfig

    def __init__(self, config):
        super().__init__(config)
        for index, block in enumerate(self.model.layers):
            block.mlp = Trap(block.mlp, config.trap, index)

    def forward(self, input_ids, position_ids=None, **others):
        positions = None if self.config.trap == "ignores positions" else position_ids
        output = super().forward(input_ids, position_ids=positions, **others)
        if self.config.trap == "masks logits":
            output.logits[..., -1] = -1e9
        return output


class Trap(torch.nn.Module):
    def __init__(self, mlp, kind, index):
        super().__init__()
        self.mlp, self.kind, self.index, self.calls = mlp, kind, index, 0

    def forward(self, hidden):
        if self.kind == "sums the past":
            hidden = hidden + hidden.cumsum(1) / 8
        if self.kind == "sees the future":
            hidden = hidden + hidden.mean(1, keepdim=True)
        if self.kind == "scales late tokens":
            hidden = hidden * (1 + torch.arange(hidden.shape[1]) // 8192)[:, None]
        if self.kind == "has a state":
            self.calls += 1
        return self.mlp(hidden) * (1 + self.calls)


@pytest.fixture(scope="module", autouse=True)
def registered():
    transformers.AutoConfig.register("later_type", LaterConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(LaterConfig, LaterForCausalLM, exist_ok=True)


def read(trap):
    return read_architecture({"model_type": "later_type", "trap": trap, **SIZES})


def test_a_type_without_a_trap_takes_trees():
    assert read(None).why_no_trees is None


@pytest.mark.parametrize("trap", ["sums the past", "ignores positions", "scales late tokens"])
def test_one_that_cannot_keep_documents_apart_has_them_regrouped(trap):
    architecture = read(trap)
    assert architecture.why_no_trees
    for key, value in ("branches", True), ("sequence_parallel_size", 2), ("context_parallel_size", 2):
        with pytest.raises(ValueError, match=f'"ds_attn.{key}" cannot apply to this later_type'):
            architecture.changed(Changes(architecture.vocab_size, section=parse_section({key: value})))


@pytest.mark.parametrize(
    ("trap", "reason"),
    [
        ("sees the future", "not causal"),
        ("has a state", "results change"),
        ("masks logits", "more to its logits"),
    ],
)
def test_one_that_cannot_be_split_is_refused_with_the_reason(trap, reason):
    with pytest.raises(
        ValueError, match=f"later_type model cannot be split into stages.*{reason}.*Without stages"
    ):
        read(trap)


def test_an_encoder_is_told_which_field_makes_it_a_decoder():
    with pytest.raises(ValueError, match=r"not causal.*is_decoder"):
        read_architecture(small_config("bert", is_decoder=False).to_dict())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen3_mo"}, r"no \"model_type\" 'qwen3_mo'.*'qwen3_moe'"),
        ({"model_type": "t5"}, "only causal language models"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}, "here GPT2LMHeadModel"),
        ({"model_type": "gpt2", "n_head": "many"}, "n_head"),
    ],
)
def test_a_config_of_something_else_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(config)


def test_keys_for_our_attention_are_refused_where_a_model_has_its_own():
    architecture = read_architecture(small_config("bloom").to_dict())
    with pytest.raises(ValueError, match=r'"ds_attn.window" cannot apply to this bloom'):
        architecture.changed(
            Changes(architecture.vocab_size, section=parse_section({"layers": [{}, {"window": 4}]}))
        )


def test_a_model_of_full_size_is_tried_without_its_weights_and_costs_only_its_active_experts():
    config, state = transformers.MixtralConfig(num_hidden_layers=2), torch.get_rng_state()
    _, opening, first, second, closing, head = read_architecture(config.to_dict()).costs(1)
    size, width = config.hidden_size, config.intermediate_size
    projections, router, experts, scores = 2.5 * size**2, 8 * size, 2 * 3 * size * width, 2 * 1024 * size
    assert (opening, closing, head) == (0, 0, config.vocab_size * size)
    assert first == second == projections + router + experts + scores
    assert torch.equal(torch.get_rng_state(), state)
