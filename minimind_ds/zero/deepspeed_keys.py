"""The keys of a DeepSpeed 0.20 JSON file and their types, so that linting need not import DeepSpeed.

A value is a type (`int` takes 5e8 too), a tuple of choices, a nested section, or `dict` for a section left unchecked.
"""

from __future__ import annotations

from typing import Any


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# The `type` of the two blocks, and the flag's value that it stands for.
OPTIMIZER_TYPES = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon"}
SCHEDULER_TYPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
DTYPES = ("fp32", "fp16", "bf16")
_OFFLOAD = {"device": ("none", "cpu", "nvme"), "nvme_path": str, "buffer_count": int, "pin_memory": bool}
_STAGE3 = {
    **_all(int, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_all(int, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **_all(bool, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"),
}
_BF16 = _all(
    bool, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)

ZERO = {
    "stage": (0, 1, 2, 3),
    **_all(int, "reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_all(bool, "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions"),
    **_all(bool, "overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights"),
    **_all(bool, "elastic_checkpoint cpu_offload_param cpu_offload_use_pin_memory cpu_offload legacy_stage1"),
    **_all(bool, "stage3_gather_fp16_weights_on_model_save ignore_unused_parameters round_robin_gradients"),
    **_all(bool, "parameter_alignment zero_quantized_weights zero_quantized_nontrainable_weights"),
    **_all(bool, "zero_quantized_gradients memory_efficient_linear pipeline_loading_checkpoint"),
    **_all(bool, "override_module_apply log_trace_cache_warnings enable_sanity_checks"),
    "save_muon_momentum_buffer_in_memory": bool,
    **_all(dict, "zenflow reflow leaf_module"),
    **_STAGE3,
    **{f"stage3_{key}": kind for key, kind in _STAGE3.items()},
    "offload_param": {**_OFFLOAD, **_all(int, "buffer_size max_in_cpu")},
    "offload_optimizer": {
        **_OFFLOAD,
        **_all(bool, "pipeline_read pipeline_write fast_init super_offload"),
        **_all(float, "ratio cpuadam_cores_perc"),
    },
}

# Features that would take the batch, the model or the update out of our hands.
UNSUPPORTED_SECTIONS = (
    *("amp", "autotuning", "compile", "compression_training", "curriculum_learning", "data_efficiency"),
    *("elasticity", "expert_parallel", "hybrid_engine", "pipeline", "tensor_parallel", "weight_quantization"),
)
# Sections that we leave out of the engine's config, with what takes their place.
REPLACED_SECTIONS = {
    "activation_checkpointing": "use --gradient-checkpointing",
    "checkpoint": "checkpoints have a format of their own; see --save-every",
    "tensorboard": "use --report-to",
    "wandb": "use --report-to",
    "comet": "use --report-to",
    "csv_monitor": "metrics.jsonl has every step",
}

# They only change when the gradient is divided by the rank count, and ZeRO refuses the first. We leave them out.
SCALING_KEYS = ("prescale_gradients", "gradient_predivide_factor")

SCHEMA: dict[str, Any] = {
    **_all(int, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print"),
    **_all(float, "gradient_clipping gradient_predivide_factor"),
    **_all(bool, "managed_gradient_accumulation dump_state disable_python_gc disable_allgather prescale_gradients"),
    **_all(bool, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown memory_breakdown"),
    **_all(bool, "dataloader_drop_last sparse_gradients"),
    **_all(str, "log_level gradient_allreduce_op"),
    **_all(dict, "comms_logger flops_profiler timers aio"),
    **dict.fromkeys((*UNSUPPORTED_SECTIONS, *REPLACED_SECTIONS), dict),
    "communication_data_type": DTYPES,
    "zero_optimization": ZERO,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": {
        **_all(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
        **_all(int, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
        "loss_scale": float,
    },
    "torch_autocast": {
        "enabled": bool,
        "dtype": ("bfloat16", "bf16", "torch.bfloat16", "float16", "fp16", "half", "torch.float16"),
        "lower_precision_safe_modules": list,
    },
    "data_types": {"grad_accum_dtype": DTYPES},
    "optimizer": {
        "type": str,
        "legacy_fusion": bool,
        "params": {
            **_all(float, "lr eps weight_decay momentum muon_lr adam_lr"),
            **_all(bool, "torch_adam adam_w_mode bias_correction amsgrad"),
            "betas": list,
        },
    },
    "scheduler": {
        "type": str,
        "params": {
            **_all(float, "warmup_min_lr warmup_max_lr warmup_min_ratio cos_min_ratio"),
            **_all(int, "warmup_num_steps total_num_steps"),
            "warmup_type": ("log", "linear"),
        },
    },
}
