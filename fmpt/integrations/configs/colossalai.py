"""What a ColossalAI config.py means, in the dialect of v0.0.2 and in that of v0.1.0 and later."""

from typing import Any

from fmpt.errors import ConfigError, require_count, shown
from fmpt.integrations.configs import optimizers
from fmpt.integrations.configs.config import Config, made
from fmpt.integrations.configs.section import Section
from fmpt.transforms.amp import amp

KEYS = ("fp16", "zero", "parallel", "gradient_accumulation", "clip_grad_norm", "optimizer")
_OLD_ZERO_IGNORED = """
    overlap_comm *_bucket_size contiguous_gradients reduce_scatter verbose postscale_gradients gradient_predivide_factor
    allreduce_always_fp32 ignore_unused_parameters round_robin_gradients offload_param_config sub_group_size aio_config
    max_reuse_distance max_live_parameters param_persistence_threshold elastic_checkpoint partition_grad
"""
_MODEL_IGNORED = """
    shard_strategy reuse_fp16_shard reduce_scatter_bucket_size_mb fp32_reduce_scatter gradient_predivide_factor
    use_memory_tracer
"""
_DECOUPLED = {"Adam": False, "AdamW": True, "FusedAdam": True, "CPUAdam": True, "HybridAdam": True}


def read(top: Section, config: Config) -> None:
    """Fill `config` from the names that a ColossalAI file assigns."""
    if not any(key in top.values for key in (*KEYS, "BATCH_SIZE")):
        top.known.update(KEYS)
        top.close(strict=False)
        raise ConfigError(f"It sets none of {', '.join(KEYS)}. Is it a ColossalAI config?")
    keywords = config.keywords
    keywords |= {"amp": _precision(top.section("fp16")), "zero": 0, "offload": False}
    keywords["clip"] = top.get("clip_grad_norm", float) or None
    zero = top.section("zero")
    if "level" in zero.values:
        _old_zero(zero, config)
    elif zero.values:
        _new_zero(zero, config)
    keywords |= _parallel(top.section("parallel"))
    keywords["accum"] = top.get("gradient_accumulation", int, 1)
    require_count("gradient_accumulation", keywords["accum"])
    if "pp" in keywords:
        _pipeline(top, config)
    if type(top.values.get("BATCH_SIZE")) is int:
        config.micro_batch = top.values["BATCH_SIZE"]
    _optimizer(top, config)
    if "lr_scheduler" in top.values:
        config.notes.append("lr_scheduler is the script's to build, and is not applied. Use one of fmpt.schedules.")
    top.close("[A-Z]* lr_scheduler", "moe", strict=False)
    top.findings.settle()


def _scaler(block: Section, first: str, scale: float, interval: int, hysteresis: int) -> dict[str, Any]:
    return {
        "init_scale": block.get(first, float, scale),
        "growth_factor": block.get("growth_factor", float, 2.0),
        "backoff_factor": block.get("backoff_factor", float, 0.5),
        "growth_interval": block.get("growth_interval", int, interval),
        "hysteresis": block.get("hysteresis", int, hysteresis),
        "min_scale": block.get("min_scale", float, 1.0),
    }


def _precision(fp16: Section) -> object:
    mode = str(fp16.get("mode", str)).upper()
    if mode not in ("NONE", "TORCH", "NAIVE", "APEX"):
        raise ConfigError(f"fp16.mode is {mode[:80]}. Use AMP_TYPE.TORCH, AMP_TYPE.NAIVE, AMP_TYPE.APEX or None.")
    if mode == "NONE" or not fp16.get("enabled", bool, True):
        return None
    if mode == "APEX":
        return _apex_precision(fp16)
    if mode == "TORCH":
        rules = _scaler(fp16, "init_scale", scale=2**16, interval=2000, hysteresis=1)
    else:
        rules = _scaler(fp16, "initial_scale", scale=2**16, interval=1000, hysteresis=2)
    fp16.close("max_scale verbose log_num_zeros_in_grad", "clip_grad clip_grad_norm")
    return made(amp, "fp16", **rules)


def _apex_precision(fp16: Section) -> object:
    fixed = None
    if fp16.values.get("loss_scale") != "dynamic":
        fixed = fp16.get("loss_scale", float)
    level = fp16.get("opt_level", str, "O1")
    fp16.close(strict=False)
    if level == "O0":
        return None
    if fixed:
        return made(amp, "fp16", loss_scale=fixed)
    return made(amp, "fp16")


def _old_zero(zero: Section, config: Config) -> None:
    keywords = config.keywords
    level = zero.get("level", int)
    if level not in (1, 2, 3):
        raise ConfigError(f"zero.level is {shown(level)}. Use 2 or 3.")
    clip = zero.get("clip_grad", float)
    fixed = zero.get("static_loss_scale", float, 1.0)
    if clip and keywords["clip"] not in (None, clip):
        raise ConfigError("zero.clip_grad and clip_grad_norm disagree. Keep one.")
    given = zero.section("dynamic_loss_args")
    if not zero.get("dynamic_loss_scale", bool, False):
        if keywords["amp"]:
            config.notes.append(f"zero sets the loss scale, which is fixed at {fixed:g}. The fp16 block's is not used.")
        keywords["amp"] = made(amp, "fp16", loss_scale=fixed)
    elif given.values or not keywords["amp"]:
        rules = {
            "init_scale": given.get("init_scale", float, 2**32),
            "min_scale": given.get("min_scale", float, 1.0),
            "growth_interval": given.get("scale_window", int, 1000),
            "hysteresis": given.get("delayed_shift", int, 1),
        }
        given.close("consecutive_hysteresis")
        keywords["amp"] = made(amp, "fp16", **rules)
    block = zero.section("offload_optimizer_config")
    default_device = "cpu" if block.values else "none"
    device = block.get("device", str, default_device)
    if device not in ("cpu", "none"):
        block.refuse("device", f'{shown(device)} is not supported, so use "cpu"')
    block.close(strict=False)
    keywords |= {
        "zero": level,
        "clip": clip or keywords["clip"],
        "offload": zero.get("cpu_offload", bool) or device == "cpu",
    }
    zero.close(_OLD_ZERO_IGNORED)


def _new_zero(zero: Section, config: Config) -> None:
    model = zero.section("model_config")
    scaler = zero.section("optimizer_config")
    if model.values.get("tensor_placement_policy") == "auto":
        policy = "cpu"
    else:
        policy = model.get("tensor_placement_policy", str, "cuda")
    if policy not in ("cuda", "cpu"):
        raise ConfigError(f'zero.model_config.tensor_placement_policy is {shown(policy)}. Use "cuda", "cpu" or "auto".')
    offload = policy == "cpu" or model.section("offload_config").get("device", str) == "cpu"
    offload |= scaler.get("cpu_offload", bool, False)
    rules = _scaler(scaler, "initial_scale", scale=2**32, interval=1000, hysteresis=2)
    # ColossalAI refuses an fp16 block beside zero, but people write one, and it is then their only word on the scale.
    keep = config.keywords["amp"] and not set(scaler.values) & {"initial_scale", *rules}
    if model.get("bf16", bool):
        precision: object = "bf16"
    elif keep:
        precision = config.keywords["amp"]
    else:
        precision = made(amp, "fp16", **rules)
    config.keywords |= {"amp": precision, "zero": 3, "offload": offload}
    model.known.add("tensor_placement_policy")
    model.close(_MODEL_IGNORED)
    scaler.close("max_scale gpu_margin_mem_ratio verbose")
    zero.known.add("level")
    zero.close()


def _parallel(parallel: Section) -> dict[str, Any]:
    def block(key: str) -> Section:
        if isinstance(parallel.values.get(key), dict):
            return parallel.section(key)
        return Section({"size": parallel.get(key, int)}, parallel.findings, f"{parallel.path}{key}.")

    tensor = block("tensor")
    size = tensor.get("size", int, 1)
    mode = tensor.get("mode", str, "1d").lower()
    pipeline = block("pipeline")
    stages = pipeline.get("size", int, 1)
    require_count("parallel.pipeline", stages)
    if mode not in ("1d", "2d", "sequence") and size > 1:
        tensor.refuse("mode", f'{shown(mode)} is not supported, so use "1d", "2d" or "sequence"')
    tensor.close("depth")
    pipeline.close()
    parallel.close("data")
    keywords = {"tp": size, "tp_mode": "1d"}
    if size > 1 and mode == "sequence":
        keywords |= {"tp": 1, "cp": size}
    elif size > 1:
        keywords["tp_mode"] = mode
    if stages > 1:
        keywords["pp"] = stages
    return keywords


def _pipeline(top: Section, config: Config) -> None:
    """ColossalAI cuts each of the loader's batches into microbatches, and accumulates over whole batches."""
    pieces = top.get("NUM_MICRO_BATCHES", int, 1)
    require_count("NUM_MICRO_BATCHES", pieces)
    config.pieces = pieces
    config.keywords["accum"] *= pieces
    if config["accum"] < config["pp"]:
        config.notes.append(f"NUM_MICRO_BATCHES is {pieces}, too few to keep {config['pp']} stages busy. Raise it.")


def _optimizer(top: Section, config: Config) -> None:
    if not isinstance(top.values.get("optimizer"), dict):
        config.notes.append("The file names no optimizer that can be read. Pass your own to build_step.")
        return
    block = top.section("optimizer")
    name = block.get("type", str)
    lr = block.get("lr", float, 1e-3)
    if name == "SGD":
        config.keywords["optimizer"] = optimizers.sgd(block, lr)
    elif name in _DECOUPLED:
        decoupled = block.get("adamw_mode", bool, _DECOUPLED[name])
        decay = 0.01 if name == "AdamW" else 0.0
        config.keywords["optimizer"] = optimizers.adam(block, lr, decoupled, decay)
    elif name == "Lamb":
        config.keywords["optimizer"] = optimizers.colossalais_lamb(block, lr)
    else:
        optimizers.unknown(block, name, ["SGD", *_DECOUPLED, "Lamb"])
