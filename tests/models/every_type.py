"""Every causal-LM type of Transformers at a tiny size, trained for a step in stages and without them.

    python -m tests.models.every_type [--processes N] [TYPE ...]

prints what became of each type, and the lists that docs/models.md holds.
"""

import argparse
import collections
import concurrent.futures
import copy
import multiprocessing
import os
import re
import resource
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ds_attn
import ds_attn.models.transformers.architecture  # the ranks then find it imported
import ds_attn.startup.initialize
from ds_attn.models import read_architecture, read_model_config
from ds_attn.pipeline import from_pretrained, save_pretrained
from tests.pipeline.decoders import RATE, config_for, train_step
from tests.ranks import run_ranks
from tests.sgd import difference, plain_update, update_error, weights_of

IN_FULL = bool(os.environ.get("DS_ATTN_EVERY_TYPE"))  # otherwise the tests run a sample
TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB, LAYERS = 96, 4
FIRST_PLAIN_TOKEN, FIRST_MEDIA_TOKEN = 4, 80
EXACT = 2e-4
MOST_MEMORY = 4 * 2**30  # of a process, in case the table misses one of a model's sizes

# A field that a config has gets the value of the first pattern that matches its name. Windows and the like
# are shorter than the documents, so that they act.
SMALL = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": VOCAB,
    r"(num_hidden|num|decoder|encoder|num_decoder|num_encoder|n)_layers?|depth|num_blocks": LAYERS,
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 32,
    r"(in|out)put_embedding_size": 32,
    r"attention_hidden_size|lru_width|out_hidden_size|output_proj_dims|ffn_hidden_size": 32,
    r"hidden_size_per_layer_input|laurel_rank": 8,
    r".*intermediate_size(_mlp)?|.*ffn_dim|d_ff|dff|n_inner|d_inner|dim_ff|.*_ffn_hidden_size": 24,
    r"(linear_)?num_(global_|swa_)?key_(value_)?heads|swa_num_key_value_heads|kv_n_heads|num_kv_heads": 2,
    r"mamba_(n|num)_heads|mamba_d_head|mamba_head_?dim|n_mamba_heads": 8,
    r".*attention_heads|num_heads|n_heads?|linear_num_(value_)?heads|index_n_heads": 4,
    r"qk_head_dim|index_head_dim": 16,
    r".*head_dim|kv_channels|dim_head|d_head": 8,
    r"rotary_dim": 4,
    r".*lora_rank|adapter_rank": 16,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(num_local|n_routed|num|moe_num|zero_expert)_(experts|num)": 4,
    r"n_groups?|topk_groups?|num_expert_group|o_groups|mamba_n_?groups|first_k_dense_replace": 1,
    r"num_dense_layers|num_hash_layers": 1,
    r"(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size|block_size": 8,
    r"mamba_d_ssm": 64,
    r"sliding_window(_size)?|attention_chunk_size|window_size|attention_window_size|local_attention": 6,
    r"floor_scale|index_topk": 4,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 64,
    r"image_size": 16,
    r"patch_size|mm_tokens_per_image": 4,
    r"pad_token_id": 0,
    r"bos_token_id|decoder_start_token_id": 1,
    r"eos_token_id": 2,
    r"is_decoder|causal": True,
    r".*dropout.*|.*pdrop|.*layerdrop|.*jitter.*": 0.0,
}
_LATENT = {"num_key_value_heads": 4}
_WIDE_ATTENTION = {"attention_hidden_size": 64, "attention_head_dim": 16}
OTHER_FIELDS = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"], _LATENT),
    **dict.fromkeys(["axk1", "axk2", "kimi_linear", "longcat_flash", "minicpm3"], _LATENT),
    **dict.fromkeys(
        ["bailing_hybrid", "dots3_note_text", "sarvam_mla"], _LATENT | {"swa_num_key_value_heads": 4}
    ),
    "zamba": _WIDE_ATTENTION,
    "zamba2": _WIDE_ATTENTION | {"hybrid_layer_ids": [1, 3]},
    "llama4_vision_model": dict.fromkeys(
        ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32
    ),
    "youtu": _LATENT | {"pad_token_id": None},  # Transformers zeroes that token's row whenever it loads
    "dots3_note": _LATENT | {"swa_num_key_value_heads": 4},
    "dots1": {"n_shared_experts": 1},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "zaya": {"num_experts_per_tok": 1},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "mamba": {"intermediate_size": 64},
    "falcon_mamba": {"intermediate_size": 64},
    "mamba2": {"num_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(fields):
    """`fields` is a config as a dictionary, or one of its parts."""
    layers = next((fields[key] for key in fields if re.fullmatch(r"(num_hidden|n|num)_layers?", key)), None)
    small = {}
    for key, value in fields.items():
        size = next((size for pattern, size in SMALL.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config") and key != "per_layer_config":
            small[key] = shrunk(value)
        elif isinstance(value, list) and len(value) == layers and not key.endswith(("_ids", "_id")):
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            small[key] = (kinds * LAYERS)[:LAYERS] if size is None else [size] * LAYERS
        elif (
            size is not None and not isinstance(value, list | dict | str) and (value or not _is_optional(key))
        ):
            small[key] = size
        elif re.search("token_(id|index)$", key) and isinstance(value, int) and value >= VOCAB:
            small[key] = FIRST_MEDIA_TOKEN + zlib.crc32(key.encode()) % (VOCAB - FIRST_MEDIA_TOKEN)
        elif key != "per_layer_config":
            small[key] = value
    return small | OTHER_FIELDS.get(fields.get("model_type"), {})


def _is_optional(key):
    """Whether leaving it unset turns something off."""
    return bool(re.search("window|drop|rotary_dim|per_layer|ssm|chunk", key))


def small_config(model_type, **text_fields):
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = shrunk(kind().to_dict())
    (fields.get("text_config") or fields).update(copy.deepcopy(text_fields))
    return kind.from_dict(fields)


@torch.no_grad()
def save_small(folder, model_type, kind=transformers.AutoModelForCausalLM, **fields):
    """Every weight is random and large enough to matter, which Transformers' initial values are not."""
    torch.manual_seed(0)
    with torch.device("meta"):
        size = sum(p.numel() for p in kind.from_config(small_config(model_type, **fields)).parameters())
    if size > 5e6:
        raise MemoryError(f"it still has {size:,} parameters")
    model = kind.from_config(small_config(model_type, **fields))
    buffers = dict(model.named_buffers())  # most only work with their proper values
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (name not in buffers or name.endswith(("_bias", "_scalar"))):
            noise = torch.randn(tensor.shape)
            is_matrix = tensor.ndim > 1
            tensor.copy_(
                noise / tensor.shape[-1] ** 0.5 if is_matrix else noise / 8 + ("bias" not in name) / 2
            )
    model.save_pretrained(folder)
    return folder


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.float()


def packed(rows, seed):
    """A micro-batch whose rows have documents of these lengths, and then padding."""
    length = max(map(sum, rows)) + 1
    positions = torch.full((len(rows), length), -1)
    for row, lengths in zip(positions, rows, strict=True):
        row[: sum(lengths)] = torch.cat([torch.arange(count) for count in lengths])
    return with_tokens(positions, seed)


def with_tokens(positions, seed):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(
        FIRST_PLAIN_TOKEN, FIRST_MEDIA_TOKEN, (2, *positions.shape), generator=generator
    )
    return (ids, positions), labels.masked_fill(positions < 0, -100)


BATCHES = [packed([[14, 3], [5, 12]], seed=0), packed([[9, 8, 2]], seed=1)]


class OneByOne(torch.nn.Module):
    """Runs Transformers' model on each document, or each path through a tree, by itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        rows = []
        for ids, positions in zip(*inputs, strict=True):
            paths, path, logits = [], [], {}
            for place, position in enumerate(positions.tolist()):
                if position >= 0:
                    if position != len(path):
                        paths.append(path)
                    path = [*path[:position], place]
            paths.append(path)
            for path in paths:
                logits |= dict(
                    zip(path, self.model(input_ids=ids[path][None], use_cache=False).logits[0], strict=True)
                )
            padding = torch.zeros_like(logits[0])
            rows.append(torch.stack([logits.get(place, padding) for place in range(len(ids))]))
        return torch.stack(rows)


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def reference_update(model, batches):
    update = plain_update(
        OneByOne(model), [batches], cross_entropy, lr=RATE, weigh=lambda labels: (labels >= 0).sum()
    )
    return {name.removeprefix("model."): value for name, value in update.items()}


def train_and_export(source, output, stages, config, batches):
    """Returns the refusal, if there is one."""
    try:
        model = from_pretrained(source, stages, config)
    except ValueError as error:
        return str(error)
    engine, *_ = ds_attn.initialize(model=model, config=config)
    train_step(engine, batches)
    save_pretrained(engine, output)
    return None


def error_of_export(source, output, batches):
    model = load(source)
    got = difference(weights_of(load(output)), weights_of(model))
    return update_error(got, reference_update(model, batches))


def outcome(model_type):
    """`(kind, detail)`. "Not shrunk" means that Transformers cannot train what the table makes of it."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "source"), Path(name, "output")
        try:
            model = load(save_small(source, model_type))
            before, want = weights_of(model), reference_update(model, BATCHES)
            assert all(update.isfinite().all() for update in want.values())
        except Exception as error:
            return "not shrunk", repr(error)[:200]
        try:
            refusal = run_ranks(2, train_and_export, source, output, 2, config_for(), BATCHES, timeout=100)[0]
            if refusal:
                return "refused", refusal
            error = update_error(difference(weights_of(load(output)), before), want)
            reason = read_architecture(read_model_config(source)).why_no_trees
        except Exception as error:
            return "crashed", str(error)[-1500:]
    return ("wrong" if error > EXACT else "regrouped" if reason else "packed"), f"{error:.1e} {reason or ''}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    from tests.models.every_type import outcome  # under the name by which the ranks find this module

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    kinds = collections.defaultdict(list)
    with concurrent.futures.ProcessPoolExecutor(args.processes, multiprocessing.get_context("fork")) as pool:
        for model_type, (kind, detail) in zip(args.types, pool.map(outcome, args.types), strict=True):
            kinds[kind].append(model_type)
            print(f"{model_type}: {kind}: {detail}", flush=True)
    for kind, types in sorted(kinds.items()):
        print(f"\n{kind} ({len(types)}) with Transformers {transformers.__version__}: {', '.join(types)}")


if __name__ == "__main__":
    main()
