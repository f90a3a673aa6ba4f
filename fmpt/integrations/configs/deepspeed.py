"""What a DeepSpeed config means, as of DeepSpeed 0.20.3."""

from fmpt.errors import ConfigError, require_count, require_number, shown
from fmpt.integrations.configs import optimizers, warmups
from fmpt.integrations.configs.config import Config, made
from fmpt.integrations.configs.section import Section
from fmpt.optim.schedules import Rate
from fmpt.transforms.amp import amp

_IGNORED = """
    prescale_gradients gradient_predivide_factor *communication_data_type data_types zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer compile steps_per_print wall_clock_breakdown activation_checkpointing aio
"""
_REFUSED = """
    compression_training quantize_training sparse_attention progressive_layer_drop curriculum_learning data_efficiency
    elasticity hybrid_engine amp expert_parallel moe
"""
_ZERO_IGNORED = """
    *_bucket_size overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients
    sub_group_size stage3_* load_from_fp32_weights zero_hpz_partition_size max_live_parameters max_reuse_distance
    param_persistence_threshold model_persistence_threshold module_granularity_threshold gather_*_weights_on_model_save
    cpu_offload_param* cpu_offload_use_pin_memory elastic_checkpoint ignore_unused_parameters legacy_stage1 mics_*
    memory_efficient_linear use_multi_rank_bucket_allreduce use_all_reduce_for_fetch_params override_module_apply
    pipeline_loading_checkpoint log_trace_cache_warnings leaf_module enable_sanity_checks save_muon_* pin_memory
    allgather_sequential compute_grad_norm retain_gpu_grad_partition_until_step parameter_alignment reflow
"""
_OFFLOAD_IGNORED = "pin_memory nvme_path buffer_* max_in_cpu pipeline* fast_init ratio super_offload cpuadam_cores_perc"
_PIPELINE_IGNORED = "partition seed_layers activation_checkpoint_interval *_partitioned use_reentrant dynamic_shape"
_HALF_STATE = "*_master_weights_and_grads bf16_optimizer_states"


def read(top: Section, config: Config, ranks: int) -> None:
    """Fill `config` from the top of a DeepSpeed file, for a run on so many `ranks`."""
    keywords = config.keywords
    keywords["amp"] = _precision(top)
    keywords["zero"], keywords["offload"] = _zero(top)
    if "gradient_clipping" not in top.values:
        config.notes.append(
            "gradient_clipping is absent, so it is 1.0, as from DeepSpeed 0.19.3 on. Before that it was off."
        )
    keywords["clip"] = top.get("gradient_clipping", float, 1.0) or None
    parallel = top.section("tensor_parallel")
    tp = keywords["tp"] = parallel.get("autotp_size", int, 1) or 1
    parallel.close(strict=False)
    pp = _stages(top)
    cp = top.get("sequence_parallel_size", int, 1)
    if top.get("gradient_allreduce_op", str, "mean").lower() not in ("mean", "avg"):
        top.refuse("gradient_allreduce_op", "gradients are always averaged")
    _optimizer(top, config)
    sizes = _sizes(top)
    top.close(_IGNORED, _REFUSED, strict=False)
    top.findings.settle()
    require_count("tensor_parallel.autotp_size", tp)
    require_count("pipeline.stages", pp)
    require_count("sequence_parallel_size", cp)
    if pp > 1:
        keywords["pp"] = pp
    if cp > 1:
        keywords["cp"] = cp
    config.micro_batch, keywords["accum"] = _batch(sizes, max(ranks // (tp * pp * cp), 1))


def _stages(top: Section) -> int:
    pipeline = top.section("pipeline")
    if not pipeline.values:
        return 1
    if pipeline.values.get("stages", "auto") == "auto":
        top.refuse("pipeline", 'it leaves the number of stages to a PipelineModule; give that number as "stages"')
        return 1
    stages = pipeline.get("stages", int, 1)
    pipeline.close(_PIPELINE_IGNORED)
    return stages


def _precision(top: Section) -> object:
    fp16 = top.section("fp16", quoted_flags=True)
    autocast = top.section("torch_autocast")
    bf16_key = "bfloat16" if "bfloat16" in top.values else "bf16"
    bf16 = top.section(bf16_key, quoted_flags=True)
    on = [name for name, block in (("fp16", fp16), ("bf16", bf16)) if block.get("enabled", bool, False)]
    if autocast.get("enabled", bool, False):
        dtype = autocast.get("dtype", str, "").removeprefix("torch.")
        on.append({"float16": "fp16", "half": "fp16", "bfloat16": "bf16"}.get(dtype, dtype))
        if on[-1] not in ("fp16", "bf16"):
            autocast.refuse("dtype", 'set it to "float16" or "bfloat16"')
    if len(set(on)) > 1:
        raise ConfigError(f"{' and '.join(name[:80] for name in on)} are both enabled. Enable one.")
    fixed = fp16.get("loss_scale", float, 0)
    power = fp16.get("initial_scale_power", int, 16)
    rules = {
        "init_scale": 2 ** min(max(power, -200), 200),
        "growth_interval": fp16.get("loss_scale_window", int, 1000),
        "hysteresis": fp16.get("hysteresis", int, 2) or 1,
        "min_scale": fp16.get("min_loss_scale", float, 1) or 2**-24,
    }
    fp16.close("auto_cast consecutive_hysteresis", _HALF_STATE)
    bf16.close("immediate_grad_update check_grad_overflow", _HALF_STATE)
    autocast.close("dtype lower_precision_safe_modules")
    if "fp16" in on and fixed:
        return made(amp, "fp16", loss_scale=fixed)
    if "fp16" in on:
        return made(amp, "fp16", **rules)
    return "bf16" if on else None


def _zero(top: Section) -> tuple[int, bool]:
    if isinstance(top.values.get("zero_optimization"), bool):
        return int(top.get("zero_optimization", bool)), False
    zero = top.section("zero_optimization", quoted_flags=True)
    level = zero.get("stage", int, 0)
    offload = zero.get("cpu_offload", bool, False)
    if level not in range(4):
        raise ConfigError(f"zero_optimization.stage is {shown(level)}. Use 0, 1, 2 or 3.")
    for key in ("offload_optimizer", "offload_param"):
        block = zero.section(key)
        device = block.get("device", str, "none")
        if device not in ("none", "cpu"):
            block.refuse("device", f'{shown(device)} is not supported, so use "cpu"')
        elif device == "cpu" and key == "offload_param":
            block.findings.ignored.append(f"{block.path}device")
        elif device == "cpu":
            offload = True
        block.close(_OFFLOAD_IGNORED)
    zero.close(_ZERO_IGNORED, "zero_quantized_* zeropp_loco_param zenflow")
    return level, offload


def _optimizer(top: Section, config: Config) -> None:
    block = top.section("optimizer")
    name = block.get("type", str)
    params = block.section("params")
    block.close("legacy_fusion")
    warmup = warmups.read(top.section("scheduler"))
    if not block.values:
        _without_an_optimizer(top, config, warmup)
        return

    def rate_of(own: float) -> Rate:
        return warmup(own) if warmup else own

    rate = rate_of(params.get("lr", float, 1e-3))
    if warmup:
        config.schedule = rate
    if str(name).lower() in ("adam", "adamw"):
        from_torch = params.get("torch_adam", bool, False)
        decoupled = params.get("adam_w_mode", bool, True) or name.lower() == "adamw"
        decay = 0.01 if decoupled and from_torch else 0.0
        config.keywords["optimizer"] = optimizers.adam(params, rate, decoupled, decay)
    elif name == "SGD":
        config.keywords["optimizer"] = optimizers.sgd(params, rate)
    elif str(name).lower() == "lamb":
        config.keywords["optimizer"] = optimizers.deepspeeds_lamb(params, rate)
    elif str(name).lower() == "lion":
        config.keywords["optimizer"] = optimizers.lion(params, rate)
    elif str(name).lower() == "muon":
        config.keywords["optimizer"] = optimizers.deepspeeds_muon(params, rate_of)
    else:
        optimizers.unknown(block, name, ["SGD", "Adam", "AdamW", "Lamb", "Lion", "Muon"])


def _without_an_optimizer(top: Section, config: Config, warmup: warmups.Warmup | None) -> None:
    config.notes.append("The file names no optimizer. Pass your own to build_step.")
    if warmup is None:
        return
    config.keywords["scheduler"] = warmup
    peak = warmup.high
    if peak is None:
        peak = top.findings.auto.get("optimizer.params.lr")
        require_number("optimizer.params.lr", peak or 0)
    if peak is not None:
        config.schedule = warmup(peak)


def _sizes(top: Section) -> list[int | None]:
    """The three batch sizes. One that is "auto" need not be supplied if accumulation is known without it."""
    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    top.known.update(keys)
    if not any(top.values.get(key) is not None for key in keys[:2]):
        raise ConfigError(f"The file has neither {keys[0]} nor {keys[1]}. Set one of them.")
    sizes = [None if top.is_auto(key) else top.get(key, int) for key in keys]
    for key, size in zip(keys, sizes, strict=True):
        if size is not None:
            require_count(key, size)
    total, micro, accum = sizes
    if accum is None and None in (total, micro):
        top.findings.missing += [key for key in keys if top.is_auto(key)]
    return sizes


def _batch(sizes: list[int | None], ranks: int) -> tuple[int | None, int]:
    total, micro, accum = sizes
    if not accum and total and micro:
        accum = total // (micro * ranks)
    accum = accum or 1
    if not micro and total:
        micro = max(total // (accum * ranks), 1)
    if total and micro and total != micro * accum * ranks:
        raise ConfigError(
            f"train_batch_size {total} is not {micro} rows x {accum} accumulation steps x {ranks} data rank(s). "
            "Pass ranks= with the number of ranks that the file was written for, or change the sizes."
        )
    return micro, accum
