import json
import shutil

import peft
import pytest
import torch
import transformers

import ds_attn
from ds_attn.models import export_tensors, files, save_description
from ds_attn.models.decoder import decoder_of
from ds_attn.pipeline import Lora, from_config, from_pretrained, load_weights, save_pretrained
from tests.models.every_type import BATCHES, EXACT, VOCAB, load, reference_update, save_small, small_config
from tests.models.tiny import assert_same_bits, stored
from tests.pipeline.decoders import config_for, train_step
from tests.ranks import run_ranks
from tests.sgd import difference, update_error, weights_of

pytestmark = pytest.mark.distributed

WITH_IMAGES = transformers.AutoModelForImageTextToText


def round_trips(source, folder):
    config = config_for()
    engine, *_ = ds_attn.initialize(model=from_pretrained(source, 1, config), config=config)
    save_description(engine, folder / "description")
    readers = {slot.names[0]: slot.tensor.detach for slot in decoder_of(engine).slots()}
    export_tensors(folder / "description", readers, folder / "without ranks")
    shutil.move(source, folder / "moved")
    train_step(engine, BATCHES)
    save_pretrained(engine, folder / "trained")
    load_weights(engine, folder / "moved")
    save_pretrained(engine, folder / "reloaded")

    image = json.loads((folder / "moved/config.json").read_text())
    (ids, positions), _ = BATCHES[1]
    with pytest.raises(ValueError, match="leave out images"):
        engine.module((ids, positions, torch.zeros(1, 3, 16, 16)))
    with pytest.raises(ValueError, match="stands for an image"):
        engine.module(
            (
                ids.index_fill(1, torch.tensor(3), image.get("image_token_id") or image["image_token_index"]),
                positions,
            )
        )


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_moe", "llama4"])
def test_an_export_keeps_the_vision_tower_and_the_files_own_names(tmp_path, model_type):
    source = tmp_path / "source"
    load(save_small(tmp_path / "fp32", model_type, WITH_IMAGES), WITH_IMAGES).bfloat16().save_pretrained(
        source
    )
    before = stored(source)
    run_ranks(1, round_trips, source, tmp_path)
    for name in "reloaded", "without ranks":
        assert_same_bits(stored(tmp_path / name), before)
    trained = stored(tmp_path / "trained")
    moved = {name for name in before if not torch.equal(trained[name].float(), before[name].float())}
    assert moved == {name for name in before if "language_model" in name or name == "lm_head.weight"}
    load(tmp_path / "trained", WITH_IMAGES)


def export_in_bf16(source, output):
    config = config_for(zero=1) | {"bf16": {"enabled": True}}
    engine, *_ = ds_attn.initialize(model=from_pretrained(source, 1, config), config=config)
    train_step(engine, BATCHES)
    save_pretrained(engine, output, dtype=torch.float32)


def test_a_router_s_constant_bias_keeps_its_bits_in_bf16(tmp_path):
    source = save_small(tmp_path / "source", "ernie4_5_moe")
    run_ranks(1, export_in_bf16, source, tmp_path / "output")
    before, after = (
        {name: tensor for name, tensor in stored(folder).items() if "correction_bias" in name}
        for folder in (source, tmp_path / "output")
    )
    assert before
    assert_same_bits(after, before)


def names_read(source, config):
    names, read = [], files.StoredTensors.read
    files.StoredTensors.read = lambda self, name: names.append(name) or read(self, name)
    from_pretrained(source, 2, config)
    return names


def test_each_stage_reads_only_its_own_experts(tmp_path):
    source = save_small(tmp_path, "mixtral")
    first, last = run_ranks(2, names_read, source, config_for(zero=3))
    assert sorted(first + last) == sorted(stored(source))
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in first


def save_random(folder, stages):
    save_pretrained(from_config(small_config("gemma3"), stages, seed=3), folder)


def test_random_weights_are_transformers_kind_and_depend_on_no_topology(tmp_path):
    for stages in 1, 2:
        run_ranks(stages, save_random, tmp_path / str(stages), stages)
    assert_same_bits(stored(tmp_path / "1"), stored(tmp_path / "2"))
    weights = weights_of(load(tmp_path / "1"))
    for name in "language_model.layers.3.mlp.up_proj.weight", "language_model.embed_tokens.weight":
        assert weights[f"model.{name}"].std() == pytest.approx(0.02, rel=0.1)


def train(source, output, config, batches=BATCHES, **options):
    engine, *_ = ds_attn.initialize(model=from_pretrained(source, 2, config, **options), config=config)
    train_step(engine, batches)
    save_pretrained(engine, output)


@pytest.mark.filterwarnings("ignore:config.json cannot hold")
def test_a_window_in_the_json_file_reaches_the_model(tmp_path):
    source = save_small(tmp_path / "source", "mixtral")
    run_ranks(2, train, source, tmp_path / "output", config_for(window=3))
    model = load(source)
    model.config.sliding_window = 3
    got = difference(weights_of(load(tmp_path / "output")), weights_of(model))
    assert update_error(got, reference_update(model, BATCHES)) <= EXACT


def test_new_tokens_grow_every_table_with_a_row_for_each(tmp_path):
    source = save_small(tmp_path / "source", "gemma4_text")
    batches = [
        ((ids.index_fill(1, torch.tensor(1), VOCAB), positions), labels)
        for (ids, positions), labels in BATCHES
    ]
    run_ranks(
        2,
        train,
        source,
        tmp_path / "output",
        config_for(),
        batches,
        vocab_size=VOCAB + 1,
        frozen_tokens=VOCAB,
    )
    before, after = weights_of(load(source)), weights_of(load(tmp_path / "output"))
    for name in "model.embed_tokens.weight", "model.embed_tokens_per_layer.weight":
        assert torch.equal(after[name][:VOCAB], before[name])
        assert (after[name][VOCAB] - before[name].mean(0)).abs().max() > 1e-4


def test_lora_on_tensor_ranks_continues_pefts_adapter(tmp_path):
    source = save_small(tmp_path / "source", "granite", attention_bias=True, mlp_bias=True)
    lora = peft.LoraConfig(
        r=4, target_modules="all-linear", layers_to_transform=None, init_lora_weights=False
    )
    model = peft.get_peft_model(load(source), lora)
    model.save_pretrained(tmp_path / "adapter")
    config = config_for(zero=1, tensor_parallel_size=2)
    run_ranks(4, train, source, tmp_path / "output", config, adapter=tmp_path / "adapter")
    trained = peft.PeftModel.from_pretrained(load(source), tmp_path / "output")
    got = difference(weights_of(trained), weights_of(model))
    assert update_error(got, reference_update(model, BATCHES)) <= EXACT


@pytest.mark.parametrize(
    ("lora", "section", "message"),
    [
        (Lora(dropout=0.1), {}, "no dropout on the experts"),
        (Lora(targets=["w_q"]), {}, "'w_q' is not among Qwen3MoeForCausalLM's"),
        (None, {"tensor_parallel_size": 4}, r"tensor_parallel_size.*must divide its key-value heads"),
        (None, {"sinks": True}, "ds_attn.sinks"),
    ],
)
def test_what_cannot_apply_is_named_before_any_rank_builds(lora, section, message):
    with pytest.raises(ValueError, match=message):
        from_config(small_config("qwen3_moe"), config={"ds_attn": section}, lora=lora)


GPT2 = "openai-community/gpt2"
SENTENCE = "The pipeline has two stages, and each stage holds half of the blocks."


def fine_tune(folder, ids):
    config = config_for(1) | {"optimizer": {"type": "AdamW", "params": {"lr": 3e-4}}}
    engine, *_ = ds_attn.initialize(model=from_pretrained(GPT2, 2, config), config=config)
    batch = ids[:, :-1], ids[:, 1:]
    first = float(engine.eval_batch(iter([batch])))
    for _ in range(4):
        engine.train_batch(iter([batch]))
    save_pretrained(engine, folder)
    return first, float(engine.eval_batch(iter([batch])))


def test_real_gpt2_weights_start_at_transformers_loss_improve_and_generate(tmp_path):
    try:
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(GPT2), load(GPT2)
    except OSError:
        pytest.skip(f"needs {GPT2}")
    ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
    first, last = run_ranks(2, fine_tune, tmp_path, ids)[0]
    print(f"the loss falls from {first:.4f} to {last:.4f}")
    assert first == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
    assert last < first / 3
    generated = load(tmp_path).generate(ids[:, :4], max_length=ids.shape[1], do_sample=False)
    assert tokenizer.decode(generated[0]) == SENTENCE
