import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from ds_attn.config.section import parse_section
from ds_attn.data.tokens import ByteTokenizer
from ds_attn.models import read_architecture
from ds_attn.train import loop
from ds_attn.train.flops import StepFlops, peak_flops
from ds_attn.train.metrics import read_metrics
from tests.train.runs import TINY, train_on

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
MODEL = {
    "model_type": "mistral",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": None,
} | SIZES


def flops_of(positions, section=None, **changes):
    return StepFlops(read_architecture(MODEL | changes), parse_section(section), False).count(
        np.array(positions)
    )


def test_a_step_has_the_products_that_torch_counts():
    config = transformers.AutoConfig.for_model(**MODEL)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        for _ in range(5):  # in a document of one token, eager attention multiplies no hidden pair
            model(torch.zeros(1, 1, dtype=torch.long)).logits.sum().backward()
    assert flops_of([[0, 0, -1], [0, 0, 0]]) == pytest.approx(counter.get_total_flops(), rel=0.005)


def test_attention_counts_the_visible_pairs():
    def pairs(positions, *args, **kwargs):
        alone = flops_of([0] * len(positions))
        return len(positions) + (flops_of(positions, *args, **kwargs) - alone) / (12 * 256 * 2)

    assert pairs([0, 1, 2, 3, 2]) == 13
    assert pairs([0, 1, 2, 3, 2], sliding_window=2) == pairs([0, 1, 2, 3, 2], {"window": 2}) == 9
    assert pairs([0, 1, 2, 3, 2], {"layers": [{"window": 2}, {}]}) == 11


def test_cards_are_known_by_whole_words():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"]
    assert list(map(peak_flops, names)) == [989e12, 756e12, 312e12, None]


def on_a_slow_card():
    loop.peak_of_this_card = lambda precision: 1e9


@pytest.mark.distributed
def test_the_trainer_shows_and_records_its_share(tmp_path):
    shown = train_on(1, *TINY, "--steps", 1, "--stages", 1, "--output", tmp_path, fault=on_a_slow_card)
    (record,) = (record for record in read_metrics(tmp_path / "metrics.jsonl") if "loss" in record)
    per_token = 1e9 * record["share_of_peak_flops"] / record["tokens_per_second"]
    weights = 2 * (4 * 16 * 16 + 3 * 16 * 48) + 16 * ByteTokenizer.size
    assert 6 * weights < per_token < 6 * weights + 12 * 16 * 2 * 32
    assert f"{record['share_of_peak_flops']:.1%} of peak FLOP/s" in shown
