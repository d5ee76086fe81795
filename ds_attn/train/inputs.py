"""The model and the tokenizer that the flags ask for."""

import datetime
from argparse import Namespace
from pathlib import Path
from typing import Any

from ds_attn._deepspeed.public import PipelineModule
from ds_attn.data.tokens import ByteTokenizer, PretrainedTokenizer, Tokenizer
from ds_attn.errors import UsageError, as_usage_errors, require
from ds_attn.losses.causal_lm import causal_lm_loss
from ds_attn.losses.dpo import DpoLoss
from ds_attn.models import Lora, from_config, from_pretrained, read_adapter, read_model_config
from ds_attn.models.architecture import read_architecture
from ds_attn.models.files import locate
from ds_attn.models.interface import Architecture
from ds_attn.models.stop_tokens import read_stop_tokens

_HEAD_SIZE = 64
_TOKENIZER_CONFIG = "tokenizer_config.json"


def paths_read(args: Namespace) -> list[Path]:
    named = [args.model, args.adapter, args.deepspeed_config, *(args.data or ()), *(args.eval_data or ())]
    return [Path(name) for name in named if name]


def read_model(args: Namespace) -> tuple[dict[str, Any], Architecture]:
    """The model's `config.json`, checked before any time is spent on the data."""
    if not args.model:
        return (config := new_decoder(args)), read_architecture(config, args.ignore_fields or ())
    require("transformers", "--model")
    with as_usage_errors("--model: "):
        config = read_model_config(args.model)
        architecture = read_architecture(config, args.ignore_fields or ())
    # A file may omit these, or nest them.
    sizes = {"vocab_size": architecture.vocab_size, "hidden_size": architecture.hidden_size}
    return config | sizes, architecture


def new_decoder(args: Namespace) -> dict[str, Any]:
    hidden_size = args.hidden_size or 128
    heads = args.heads or max(hidden_size // _HEAD_SIZE, 1)
    if hidden_size % (2 * heads):
        raise UsageError(f"--hidden-size {hidden_size} does not split into {heads} --heads of an even size")
    return {
        "model_type": "llama",
        "vocab_size": ByteTokenizer.size,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": args.layers or 4,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 0,
    }


def load_tokenizer(args: Namespace, today: datetime.date | None = None) -> Tokenizer:
    if not args.model:
        return ByteTokenizer()
    with as_usage_errors("--model: "):
        stops = read_stop_tokens(args.model)
    # An adapter's own tokenizer has the tokens and the template that it was trained with.
    with as_usage_errors("--adapter: "):
        has_own = args.adapter and (locate(args.adapter, [_TOKENIZER_CONFIG]) / _TOKENIZER_CONFIG).is_file()
    return PretrainedTokenizer(
        args.adapter if has_own else args.model,
        args.new_tokens or (),
        args.chat_template,
        stops=stops,
        variables=args.chat_template_kwargs,
        today=today,
        trust_remote_code=args.trust_remote_code,
    )


def build_model(
    args: Namespace,
    model: dict[str, Any],
    tokenizer: Tokenizer,
    config: dict[str, Any],
    trains_spare_rows: bool = False,
) -> PipelineModule:
    """This rank's part of the model. Spare rows are those of the vocabulary that no token has."""
    loss_fn = DpoLoss(args.beta or 0.1) if args.objective == "dpo" else causal_lm_loss
    if not isinstance(tokenizer, PretrainedTokenizer):
        return from_config(model, config=config, loss_fn=loss_fn, seed=args.seed)
    freeze = args.new_tokens and (args.freeze_old_tokens or args.lora_rank or args.adapter)
    return from_pretrained(
        args.model,
        config=config,
        loss_fn=loss_fn,
        lora=lora_of(args) if args.lora_rank else None,
        adapter=args.adapter,
        vocab_size=tokenizer.size if args.new_tokens and tokenizer.size > model["vocab_size"] else None,
        frozen_tokens=tokenizer.old_size if freeze else None,
        used_tokens=tokenizer.size if freeze and not trains_spare_rows else None,
        seed=args.seed,
        allow_pickle=args.allow_pickle,
        ignore_fields=args.ignore_fields or (),
    )


def lora_of(args: Namespace) -> Lora | None:
    """The new adapter's settings, or those of the one that is trained further."""
    if args.adapter:
        with as_usage_errors("--adapter: "):
            return read_adapter(args.adapter).lora
    if not args.lora_rank:
        return None
    return Lora(
        args.lora_rank, args.lora_alpha or 2 * args.lora_rank, args.lora_dropout or 0.0, args.lora_targets
    )
