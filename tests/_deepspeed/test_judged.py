"""Every public method of DeepSpeed's engines and every key of its config, each judged for our engines.

When DeepSpeed gains one, read it. Then make it right, refuse it by name, or list it in docs/deepspeed.md.
"""

import re
from pathlib import Path

import deepspeed
import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

METHODS = {
    "right": """
        allreduce_gradients backward clip_fp32_gradients coalesce_grad_reduction deepspeed_io destroy
        empty_partition_cache eval eval_batch forward get_additional_losses get_data_parallel_rank
        get_global_grad_norm get_lr get_model_parallel_rank get_mom get_pipeline_parallel_rank
        get_sequence_parallel_group get_tensor_parallel_rank get_type get_wall_clock_timers is_first_stage
        is_gradient_accumulation_boundary is_last_stage load_checkpoint no_sync save_16bit_model
        save_checkpoint save_fp16_model scale set_batch_fn set_dataiterator set_dataloader
        set_gradient_accumulation_boundary set_train_batch_size set_train_micro_batch_size step train
        train_batch was_step_applied zero_grad""",
    "only reads a setting": """
        aio_config autotp_size autotuning_enabled autotuning_end_profile_step autotuning_metric
        autotuning_metric_path autotuning_model_info_path autotuning_profile_model_info
        autotuning_start_profile_step bf16_master_weights_and_gradients bf16_optimizer_states bfloat16_enabled
        checkpoint_serialization_enabled checkpoint_tag_validation_enabled checkpoint_tag_validation_fail
        checkpoint_writer_enabled communication_data_type compile_autosp compile_autotp
        compile_zero_optimization_stage cpuadam_cores_perc curriculum_learning_config
        curriculum_learning_enabled data_efficiency_config data_efficiency_enabled data_sampling_config
        data_sampling_enabled dataloader_drop_last dump_state dynamic_loss_scale dynamic_loss_scale_args
        flops_profiler_detailed flops_profiler_enabled flops_profiler_module_depth flops_profiler_output_file
        flops_profiler_profile_step flops_profiler_recompute_fwd_factor flops_profiler_top_modules
        fp16_auto_cast fp16_enabled fp16_master_weights_and_gradients get_data_types
        gradient_accumulation_steps gradient_clipping gradient_predivide_factor initial_dynamic_scale
        is_compiled is_deepcompile_active is_deepcompile_enabled is_first_weights_partition_group
        is_iterable_style_dataset is_map_style_dataset is_sanity_checks_enabled load_universal_checkpoint
        log_level loss_scale managed_gradient_accumulation memory_breakdown optimizer_legacy_fusion
        optimizer_name optimizer_params postscale_gradients quantized_format_enabled random_ltd_config
        random_ltd_enabled scheduler_name scheduler_params steps_per_print super_offload swap_tensor_config
        tensor_parallel_config torch_autocast_dtype torch_autocast_enabled
        torch_autocast_lower_precision_safe_modules train_batch_size train_micro_batch_size_per_gpu
        use_node_local_storage uses_parallelization_pass_only wall_clock_breakdown zenflow_config
        zero_allgather_bucket_size zero_allgather_partitions zero_allgather_sequential
        zero_allow_untested_optimizer zero_compute_grad_norm zero_contiguous_gradients zero_cpu_offload
        zero_elastic_checkpoint zero_force_ds_cpu_optimizer zero_gather_16bit_weights_on_model_save
        zero_hpz_partition_size zero_ignore_unused_parameters zero_legacy_stage1 zero_load_from_fp32_weights
        zero_log_trace_cache_warnings zero_max_live_parameters zero_max_reuse_distance
        zero_model_persistence_threshold zero_module_granularity_threshold zero_multi_rank_bucket_allreduce
        zero_nvme_offload_optimizer zero_offload_optimizer zero_offload_param zero_optimization
        zero_optimization_partition_gradients zero_optimization_partition_weights zero_optimization_stage
        zero_overlap_comm zero_param_persistence_threshold zero_parameter_alignment zero_partial_offload
        zero_prefetch_bucket_size zero_quantized_gradients zero_quantized_nontrainable_weights
        zero_quantized_weights zero_reduce_bucket_size zero_reduce_scatter
        zero_retain_gpu_grad_partition_until_step zero_round_robin_gradients
        zero_save_muon_momentum_buffer_in_memory zero_sub_group_size zero_use_cpu_optimizer""",
    "a step of another method": """
        all_gather_scalar allreduce_and_copy allreduce_bucket allreduce_no_retain buffered_allreduce_fallback
        get_autosp_backend get_autotp_backend get_compile_time get_deepcompile_backend
        get_deepspeed_compile_backend get_optimizer_configuration log_for_device print_forward_breakdown
        sparse_all_gather sparse_allreduce sparse_allreduce_bucket sparse_allreduce_no_retain tput_log""",
    "passed": """
        collect_python_gc compile get_batch_info load_module_state_dict load_moe_state_dict module_state_dict
        offload_states random_ltd_initialize register_compile_pass reload_states reset_activation_shape
        set_custom_curriculum_learning_schedule set_data_post_process_func set_has_attention_mask""",
}
SECTIONS = {
    "right": """
        activation_checkpointing bf16 bfloat16 communication_data_type data_types fp16
        gradient_accumulation_steps gradient_clipping managed_gradient_accumulation optimizer pipeline
        scheduler steps_per_print torch_autocast train_batch_size train_micro_batch_size_per_gpu
        use_data_before_expert_parallelism wall_clock_breakdown zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer zero_optimization""",
    "refused by DeepSpeed": """
        amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula
        low_precision progressive_layer_drop quantize_training sparse_attention sparse_gradients""",
    "passed": """
        aio autotuning checkpoint comet comms_logger compile csv_monitor data_efficiency dataloader_drop_last
        datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state expert_parallel
        flops_profiler gradient_allreduce_op gradient_predivide_factor hybrid_engine log_level
        memory_breakdown prescale_gradients quantization seq_parallel_communication_data_type tensor_parallel
        tensorboard timers vocabulary_size wandb weight_quantization hifloat8""",
}
ZERO_KEYS = {
    "right": """
        allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients cpu_offload
        cpu_offload_param cpu_offload_use_pin_memory ignore_unused_parameters leaf_module offload_optimizer
        offload_param overlap_comm parameter_alignment reduce_bucket_size reduce_scatter round_robin_gradients
        stage stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save
        stage3_gather_fp16_weights_on_model_save stage3_max_live_parameters stage3_max_reuse_distance
        stage3_model_persistence_threshold stage3_module_granularity_threshold
        stage3_param_persistence_threshold stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params
        sub_group_size use_multi_rank_bucket_allreduce""",
    "refused by DeepSpeed": """
        legacy_stage1""",
    "passed": """
        elastic_checkpoint enable_sanity_checks load_from_fp32_weights log_trace_cache_warnings
        memory_efficient_linear override_module_apply pipeline_loading_checkpoint reflow
        retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory zenflow
        zero_hpz_partition_size zero_quantized_gradients zero_quantized_nontrainable_weights
        zero_quantized_weights""",
}


class Watched(dict):
    """A config that notes the keys that are looked for."""

    def __init__(self):
        super().__init__(train_batch_size=1)
        self.asked = set()

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def keys(self):
        return self


def methods():
    names = {*vars(deepspeed.DeepSpeedEngine), *vars(deepspeed.PipelineEngine)}
    return {name for name in names if not name.startswith("_") and not name.isupper()}


def sections():
    DeepSpeedConfig(config := Watched())
    return config.asked


def zero_keys():
    return {field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()}


@pytest.mark.parametrize(
    ("found", "judged"), [(methods, METHODS), (sections, SECTIONS), (zero_keys, ZERO_KEYS)]
)
def test_each_is_judged_and_the_manual_names_what_is_passed_on(found, judged):
    assert len(found()) > 30
    assert found() - set(" ".join(judged.values()).split()) == set()
    manual = (Path(__file__).parents[2] / "docs" / "deepspeed.md").read_text(encoding="utf-8")
    passed = manual.partition("## What stays DeepSpeed's")[2].partition("\n## ")[0]
    assert set(judged["passed"].split()) - set(re.findall(r"\w+", passed)) == set()
