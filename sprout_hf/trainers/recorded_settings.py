"""Which settings a run records and a resume must match, and how they are written, since the record is published."""

import hashlib
import json
from dataclasses import Field
from enum import Enum
from fnmatch import fnmatchcase

# A resume compares every setting but those that match one of these patterns.
_MAY_DIFFER = {
    "logging": "log_* logging_* report_to run_name project trackio_* disable_tqdm debug skip_memory_metrics "
    "include_* num_completions_to_print",
    "validation": "eval_* *_full_eval per_device_eval_batch_size batch_eval_metrics prediction_loss_only "
    "generate_during_eval do_train do_eval do_predict",
    "saving and resuming": "save_* load_best_model_at_end metric_for_best_model greater_is_better resume* stop_after "
    "enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    "paths and the Hub": "*_dir *_path *_url hub_* push_to_hub license trust_remote_code",
    "hardware": "use_cpu device_name tf32 full_determinism local_rank ddp_* fsdp* deepspeed ds3_* parallelism_config "
    "accelerator_config vllm_mode vllm_model_impl vllm_server_* vllm_group_port vllm_tensor_parallel_size",
    "speed and memory": "micro_batch_tokens *_checkpointing* activation_offloading auto_find_batch_size torch_* "
    "*liger_kernel* use_cache padding_free pad_to_multiple_of precompute_ref_* dataset_num_proc dataloader_*workers "
    "dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context vllm_enable_sleep_mode "
    "vllm_gpu_memory_utilization vllm_max_model_length transformers_continuous_batching_config",
    # The record has the rows in an update, the precision, the rewards' names, and hashes of the rows and the weights.
    "compared in another form": "per_device_train_batch_size gradient_accumulation_steps steps_per_generation dtype "
    "reward reward_funcs dataset_text_field dataset_kwargs model_init_kwargs",
}

# Some releases took these settings without recording them, so a record that lacks one says nothing about its value.
_ONCE_UNRECORDED = (
    "remove_unused_columns dataloader_in_order label_names eos_token pad_token padding_value is_encoder_decoder "
    "cast_lm_head_to_fp32 cache_implementation max_tool_calling_iterations use_transformers_* "
    "vllm_importance_sampling_* vllm_structured_outputs_regex"
)

# The text of these settings is recorded as it is. Any other text could be a path or a secret, so only its hash is.
_PUBLIC_TEXT = (
    "lr_scheduler_* optim optim_args optim_target_modules train_sampling_strategy length_column_name truncation_mode "
    "packing_strategy average_over dataset_preparation eos_token pad_token loss_type f_divergence_type "
    "generation_kwargs chat_template_kwargs cache_implementation importance_sampling_level scale_rewards "
    "multi_objective_aggregation vllm_importance_sampling_mode"
)
_HASH_PREFIX = "sha256:"


def may_differ(name: str) -> bool:
    return any(_matches(name, patterns) for patterns in _MAY_DIFFER.values())


def was_once_unrecorded(name: str) -> bool:
    return _matches(name, _ONCE_UNRECORDED)


def recorded_value(field: Field, value: object) -> object:
    """Return a setting's value as the record holds it, which is JSON with nothing private in it."""
    if isinstance(value, Enum):
        return value.value
    if _has_no_text(value) or _matches(field.name, _PUBLIC_TEXT):
        return value
    if isinstance(value, str) and value == field.default:
        return value
    # An object that is not JSON counts by its type, because its `repr` may differ in every process.
    text = json.dumps(value, sort_keys=True, default=lambda item: type(item).__name__)
    return _HASH_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]


def is_hashed(value: object) -> bool:
    """Return whether a recorded value is only a hash, which a resume can compare but cannot take."""
    return isinstance(value, str) and value.startswith(_HASH_PREFIX)


def _has_no_text(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(_has_no_text(item) for item in value)
    return value is None or isinstance(value, bool | int | float)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
