"""The names that other trainers give to our keys, for the message about an unknown key."""

# The names in transformers' Trainer, TRL, PEFT, Megatron-LM, torchtitan, Axolotl, LLaMA-Factory and nanoGPT.
_NAMES = {
    "run.dir": "output_dir out_dir save_dir dump_folder",
    "run.seed": "random_seed data_seed",
    "run.init_from": "resume_from_checkpoint initial_load_path pretrained_checkpoint",
    "model.source": "model_name_or_path base_model pretrained_model_name_or_path model_id",
    "model.dim": "hidden_size d_model n_embd hidden_dim",
    "model.n_layers": "num_layers num_hidden_layers n_layer layers depth",
    "model.n_heads": "num_heads num_attention_heads n_head heads",
    "model.n_kv_heads": "num_key_value_heads num_kv_heads num_query_groups",
    "model.head_size": "head_dim kv_channels",
    "model.ffn_dim": "intermediate_size ffn_hidden_size d_ff",
    "model.init_std": "initializer_range init_method_std",
    "model.qk_norm": "qk_layernorm use_qk_norm",
    "loss.z_weight": "z_loss z_loss_multiplier z_loss_weight",
    "model.tie_embeddings": "tie_word_embeddings",
    "model.norm_eps": "rms_norm_eps norm_epsilon layer_norm_epsilon",
    "model.rope_theta": "rotary_base",
    "model.max_positions": "max_position_embeddings n_positions",
    "adapter.rank": "r lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.targets": "target_modules lora_target lora_target_modules",
    "data.path": "dataset datasets dataset_name dataset_path data_path train_file data_files",
    "data.weights": "probabilities interleave_probs",
    "data.tokenizer": "tokenizer_name tokenizer_path tokenizer_model",
    "data.seq_len": "seq_length sequence_len sequence_length max_seq_len max_seq_length max_length block_size "
    "cutoff_len context_length",
    "data.val_fraction": "val_size val_set_size validation_split test_size",
    "data.val_path": "validation_file eval_dataset valid_data_path",
    "train.steps": "max_steps train_iters max_iters num_steps total_steps",
    "train.tokens": "max_tokens train_tokens total_tokens",
    "train.epochs": "num_train_epochs num_epochs max_epochs",
    "train.global_batch": "batch batch_size global_batch_size train_batch_size",
    "train.micro_batch": "micro_batch_size per_device_train_batch_size local_batch_size",
    "train.batch_ramp": "rampup_batch_size",
    "train.compile": "torch_compile",
    "train.recompute": "gradient_checkpointing activation_checkpoint activation_checkpointing recompute_granularity",
    "optim.lr": "learning_rate max_lr peak_lr",
    "optim.schedule": "lr_scheduler lr_scheduler_type lr_decay_style lr_schedule scheduler decay_type",
    "optim.warmup_steps": "warmup lr_warmup_iters warmup_iters num_warmup_steps",
    "optim.decay_fraction": "decay_ratio",
    "optim.min_lr_fraction": "min_lr_factor min_lr_rate min_lr_ratio",
    "optim.beta1": "adam_beta1",
    "optim.beta2": "adam_beta2",
    "optim.eps": "adam_epsilon adam_eps epsilon",
    "optim.weight_decay": "wd",
    "optim.grad_clip": "max_grad_norm clip_grad max_norm gradient_clipping gradient_clip_val",
    "eval.every": "eval_steps eval_interval val_check_interval",
    "eval.max_samples": "max_eval_samples",
    "parallel.tp": "tensor_parallel_size tensor_model_parallel_size tensor_parallel_degree",
    "parallel.cp": "context_parallel_size context_parallel_degree sequence_parallel_degree",
    "parallel.ep": "expert_parallel_size expert_model_parallel_size expert_parallel_degree",
    "parallel.pp": "pipeline_parallel_size pipeline_model_parallel_size pipeline_parallel_degree",
    "checkpoint.shared.every": "save_steps save_interval checkpoint_interval",
    "checkpoint.shared.keep": "save_total_limit keep_latest_k",
    "checkpoint.shared.keep_best": "metric_for_best_model load_best_model_at_end",
    "launcher.nodes": "nnodes num_nodes",
    "launcher.procs_per_node": "nproc_per_node",
    "wandb.project": "wandb_project",
    "wandb.name": "run_name wandb_name",
}
# Advice for other trainers' keys that have no equivalent here with the same unit and meaning.
_ADVICE = {
    "gradient_accumulation_steps grad_accum": "It follows from train.global_batch and train.micro_batch.",
    "warmup_ratio lr_warmup_fraction": "Give the warm-up in steps, as optim.warmup_steps.",
    "min_lr": "Give it as a fraction of optim.lr, in optim.min_lr_fraction.",
    "betas": "Give optim.beta1 and optim.beta2.",
    "bf16 fp16 dtype mixed_precision": "Choose precision=fp32, precision=bf16, precision=fp8, mxfp8 or nvfp4.",
}


def hint(key: str) -> str:
    """A sentence on what `key` is called here, or an empty string if no other trainer has it either."""
    leaf = key.rpartition(".")[2].lower().replace("-", "_")
    for ours, theirs in _NAMES.items():
        if leaf in theirs.split():
            return f" Did you mean {ours}?"
    return next((f" {advice}" for theirs, advice in _ADVICE.items() if leaf in theirs.split()), "")
