"""The trainer: `deepspeed --num_gpus 2 --module ds_attn.pipeline.train --help`. Start reading at `loop`."""
