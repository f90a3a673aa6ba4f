"""Every argument of every public function: a bad value gives an `fmpt.Error` that names the argument."""

import functools
import inspect
import math
import re

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fmpt
from tests import models
from tests.programs import ROOT

NUMBERS = [math.nan, math.inf, -1, -0.5, 10**400, 1e300]
CONTAINERS = [[], {}, (), [None], {1: 2}]
STRANGE = [object(), 1j, b"\xff", np.ones(2), torch.ones(2)]
WORDS = ["", "no", "\0" * 3, "x" * 100_000]
JUNK = [*NUMBERS, *CONTAINERS, *STRANGE, *WORDS]

# The bad values for each kind of argument. An optional one takes None, which is added for the others.
NUMBER = [*JUNK, True]
SIGNED = [value for value in NUMBER if not isinstance(value, int | float) or not -2 < value < 0]
POSITIVE = [*NUMBER, 0]
COUNT = [*NUMBER, 0, 2.5, 10**30]
FLAG = [*JUNK, 2]
OBJECT = [*JUNK, 3, True]  # a function, a state, a step and so on
PATH = [*NUMBERS, *CONTAINERS, *STRANGE, "", "\0", "x" * 100_000]
MANY = [*NUMBERS, *WORDS, object(), b"\xff", {1: 2}, torch.ones(2)]  # a loader, or a list
PATTERNS = [*NUMBERS, [None], {1: 2}, *STRANGE, ""]
MODEL = [*NUMBERS, *CONTAINERS, *WORDS, object(), np.ones(2)]
MAPPING = [*NUMBERS, *STRANGE, *WORDS, [], [None]]
TUPLE = [*NUMBERS, *STRANGE, *WORDS, {}]
ANY = None  # such as a batch, which is whatever the loss takes

STEP = fmpt.build_step(models.mse)
BATCH = models.points(1)[0]
RATES = {"lr": NUMBER, "weight_decay": NUMBER, "lr_scale": NUMBER}
ADAM = {**RATES, "betas": JUNK, "eps": NUMBER}
HOOKS = "layout init split forward block adjust update write finish prepare bind gradients reduce regroup rearrange"
HOOKS += " schedule context"
FIELDS = {"lr_factor": NUMBER, "step": NUMBER, "calls": NUMBER, "rng": NUMBER, "scaler": JUNK, "opt_state": JUNK}
FIELDS |= {name: [*MAPPING, {1: 2}] for name in ("master", "params", "extras", "buffers")}
WATCHING = {"metric": [*NUMBERS, *CONTAINERS, *STRANGE], "mode": OBJECT}
ONE_STEP = {"state": OBJECT, "batch": ANY, "args": ANY}

ARGUMENTS = {
    "Attached.apply": {"fn": OBJECT, "args": ANY, "kwargs": ANY},
    "Attached.backward": {"loss_fn": OBJECT, "batch": ANY, "divisor": POSITIVE, "last": FLAG},
    "Attached.load_optimizer_state_dict": {"saved": JUNK, "optimizer": OBJECT},
    "Attached.optimizer_state_dict": {"optimizer": OBJECT, "keep": FLAG},
    "Attached.run": {"fn": OBJECT, "batch": ANY, "last": FLAG},
    "Attached.clip_grad_norm_": {
        "parameters": [*NUMBERS, [None], object(), "no"],
        **dict.fromkeys(["max_norm", "norm_type"], (-1, float("nan"), "no", [], object(), torch.ones(2))),
    },
    "Attached.regrouped": {"batches": MANY},
    "Attached.whole_weights": {"base": FLAG},
    **{f"Attached.{name}": {} for name in ("detach", "detach_after_an_error", "reattach", "share_error", "step")},
    "attach": {
        "model": MODEL,
        "optimizer": [*NUMBERS, [None], {}, *STRANGE, *WORDS],
        "transforms": ANY,
        "keywords": [1],
    },
    "integrations.lightning.FmptStrategy.__init__": {"args": ANY, "keywords": [1]},
    "integrations.transformers.with_fmpt": {
        "trainer": [*OBJECT, dict],
        "deepspeed": [*NUMBERS, *STRANGE],
        "keywords": [1],
    },
    "Grads.norms": {},
    "Grads.plus": {"values": OBJECT},
    "Grads.times": {"factor": SIGNED},
    "Grads.with_values": {"values": [*MAPPING, {1: 2}, {"0.bias": np.ones(16)}]},
    "Microbatches.__init__": {"items": MANY},
    "State.replace": FIELDS,
    "Step.__call__": ONE_STEP,
    "Step.evaluate": ONE_STEP,
    "Step.gradients": ONE_STEP,
    "Step.init": {"model": MODEL, "seed": NUMBER, "weights": PATH, "trainable": PATTERNS},
    "Step.shard": {"batch": ANY},
    "Step.update": {"state": OBJECT, "grads": OBJECT},
    "Transform.__init__": {
        "name": PATTERNS,
        "settings": MAPPING,
        "depth": SIGNED,
        **dict.fromkeys(HOOKS.split(), OBJECT),
    },
    "accumulate": {"n": COUNT},
    "amp": {
        **dict.fromkeys(["init_scale", "growth_factor", "backoff_factor", "min_scale", "loss_scale"], POSITIVE),
        **{"dtype": OBJECT, "growth_interval": COUNT, "hysteresis": COUNT},
    },
    "apply": {"state": OBJECT, "fn": OBJECT, "args": ANY, "kwargs": ANY},
    "budget": {"limit": [*POSITIVE, "20 bananas", "-1GB", "1e400GB", 20]},
    "build_step": {
        **dict.fromkeys(["loss_fn", "transforms", "optimizer", "amp", "tp_mode", "weight", "scheduler"], OBJECT),
        **dict.fromkeys(["remat", "offload", "donate", "compile", "fuse", "unpad", "compact"], FLAG),
        **{
            "quantize": OBJECT,
            "budget": POSITIVE,
            "zero": NUMBER,
            "accum": COUNT,
            "tile": COUNT,
            "clip": NUMBER,
            "tp": COUNT,
            "pp": COUNT,
            "cp": COUNT,
            "ep": COUNT,
            "unknown": [1],
        },
    },
    "check": {"step": OBJECT, "model": MODEL, "batch": ANY, "args": ANY},
    "check_transform": {"transforms": OBJECT},
    "callbacks.early_stopping": {**WATCHING, "patience": COUNT, "min_delta": NUMBER},
    "callbacks.keep_best": {**WATCHING, "path": PATH},
    "callbacks.reduce_on_plateau": {**WATCHING, "factor": [*POSITIVE, 1], "patience": COUNT, "min_delta": NUMBER},
    "predict": {"state": OBJECT, "fn": OBJECT, "batches": [*MANY, []], "shard": FLAG, "pad": SIGNED},
    "recover": {"state": OBJECT},
    "Sum.__init__": {"value": ANY},
    "clip": {"max_norm": NUMBER},
    "ema": {"decay": [*NUMBER, 1]},
    "averaged": {"state": OBJECT},
    "compact": {"master": COUNT, "moments": COUNT},
    "quantize": {"kind": OBJECT},
    "count_tokens": {"batch": JUNK, "key": JUNK, "shift": FLAG},
    "diagnose": {"step": OBJECT, **ONE_STEP},
    "export": {"state": OBJECT, "path": PATH, "dtype": [*OBJECT, torch.int8], "merge": [*FLAG, True]},
    "fit": {
        **dict.fromkeys(["steps", "epochs", "validate_every", "checkpoint_every", "keep"], COUNT),
        **{"step": OBJECT, "state": OBJECT, "batches": MANY, "validation": MANY, "args": TUPLE},
        **{"shard": FLAG, "progress": FLAG, "checkpoint": PATH, "log": OBJECT},
        **{"frozen": FLAG, "callbacks": [*TUPLE, [None]]},
    },
    "fuse": {},
    "unpad": {"mask": PATTERNS, "along": [*MANY, [None]], "regroup": FLAG},
    "gather": {"x": MODEL},
    "group": {"loader": MANY, "n": COUNT, "drop_last": FLAG},
    "latest": {"path": PATH},
    "launch": {"fn": OBJECT, "nprocs": COUNT, "args": TUPLE},
    "load": {"path": PATH, "like": OBJECT},
    "memory": {"state": OBJECT},
    "mesh": {"dp": COUNT, "tp": COUNT, "pp": COUNT, "cp": COUNT, "ep": COUNT},
    "offload": {},
    "optim.Optimizer.__init__": {
        **{"name": PATTERNS, "update": OBJECT, "lr_scale": NUMBER, "settings": JUNK},
        **dict.fromkeys(["slots", "checks"], (*MAPPING, {1: 2})),
    },
    "optim.Slot.__init__": {"holds": OBJECT, "shape": [*TUPLE, (-1,)], "dtype": [*OBJECT, torch.int8]},
    "optim.adafactor": {**RATES, "beta2_decay": SIGNED, "eps": JUNK, "d": POSITIVE},
    "optim.from_torch": {"cls": [*OBJECT, dict], "lr_scale": NUMBER, "arguments": ANY},
    "optim.lamb": {**ADAM, "bias_correction": FLAG, "trust": [*JUNK, (2, 1)]},
    "optim.lion": {**RATES, "betas": JUNK},
    "optim.muon": {
        **{**RATES, "momentum": NUMBER, "nesterov": FLAG, "eps": NUMBER},
        **{"ns_coefficients": JUNK, "ns_steps": NUMBER, "adjust_lr_fn": OBJECT},
    },
    "optim.partition": {"parts": [*JUNK, {"a": 1}], "default": OBJECT},
    "optim.adam": ADAM,
    "optim.adamw": ADAM,
    "optim.sgd": {**RATES, "momentum": NUMBER, "nesterov": FLAG},
    "context_parallel": {"mesh": COUNT},
    "expert_parallel": {"mesh": COUNT, "experts": PATTERNS},
    "pipeline": {"mesh": COUNT, "cuts": [*NUMBERS, *STRANGE, *WORDS, [None], [1, 2]], "blocks": PATTERNS},
    "plan": {
        **{"accum": COUNT, "per_machine": COUNT, "bandwidths": JUNK, "flops": POSITIVE},
        **{"model": MODEL, "ranks": COUNT, "memory": NUMBER, "batch": [math.nan, "no", {}]},
        **dict.fromkeys(["loss_fn", "amp", "optimizer", "quantize"], OBJECT),
        **dict.fromkeys(["fuse", "unpad", "compact", "ema"], FLAG),
    },
    "read_config": {"path": PATH, "auto": MAPPING, "ranks": COUNT},
    "read_meta": {"path": PATH},
    "tile": {"positions": COUNT},
    "remat": {"blocks": PATTERNS, "offload": FLAG, "keep_attention": FLAG},
    "save": {"state": OBJECT, "path": PATH, "meta": STRANGE, "frozen": FLAG, "keep": COUNT, "background": FLAG},
    "schedules.cosine": {"start": NUMBER, "steps": COUNT, "end": NUMBER},
    "schedules.exponential": {"start": NUMBER, "gamma": NUMBER, "steps": COUNT},
    "schedules.join": {
        "schedules": [*NUMBERS, *CONTAINERS, *WORDS, [math.nan, 1]],
        "boundaries": [*JUNK, [math.nan], [-1]],
    },
    "schedules.linear": {"start": NUMBER, "end": NUMBER, "steps": COUNT},
    "schedules.warmup": {"then": NUMBER, "steps": NUMBER, "start": NUMBER},
    "splits": {"state": OBJECT},
    "state_dict": {"state": OBJECT, "frozen": FLAG, "dtype": OBJECT},
    "tensor_parallel": {"mesh": COUNT, "mode": OBJECT, "plan": [*MAPPING, {1: "row"}, {"a": 2}]},
    "zero_shard": {"level": NUMBER, "blocks": PATTERNS, "within": COUNT},
}
NAMED_AS = {("accumulate", "n"): "accum"}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """By name, a value for each argument that has no default, and the objects that methods are called on."""
    state, folder = STEP.init(models.mlp()), tmp_path_factory.mktemp("arguments")
    grads = STEP.gradients(state, BATCH)
    values = {"Step": STEP, "State": state, "Grads": grads, "step": STEP, "state": state, "like": state, "grads": grads}
    values |= {"model": models.mlp(), "batch": {**BATCH, "labels": torch.ones(10, 2)}, "path": folder, "name": "mine"}
    values |= {"fn": len, "loss_fn": models.mse, "batches": [BATCH], "loader": [], "dtype": "fp16", "nprocs": 1}
    values |= {"update": len, "settings": {"lr": 1}, "cls": torch.optim.RAdam, "default": fmpt.optim.sgd()}
    attached = fmpt.attach(model := models.mlp(), torch.optim.SGD(model.parameters()))
    values |= {"Attached": attached, "trainer": transformers.Trainer, "parameters": list(model.parameters())}
    values |= {"max_norm": 1, "saved": attached.optimizer_state_dict()}
    return values | {
        "parts": {"a": fmpt.optim.sgd()},
        "schedules": [1, 2],
        "boundaries": [1],
        **dict.fromkeys(["n", "level", "mesh", "start", "end", "steps", "gamma", "then"], 1),
    }


def function_of(name, good):
    owner, _, last = name.rpartition(".")
    if last == "__init__":
        return functools.reduce(getattr, owner.split("."), fmpt)
    if owner in good and owner[0].isupper():
        return getattr(good[owner], last)
    return functools.reduce(getattr, name.split("."), fmpt)


def call(function, argument, value, good):
    args, kwargs = [], {argument: value}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += [kwargs.pop(name)] if name in kwargs else []
        elif parameter.kind is parameter.POSITIONAL_ONLY and name in kwargs:
            args.append(kwargs.pop(name))
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.default is parameter.empty:
            kwargs.setdefault(name, good.get(name))
            args += [] if parameter.kind is parameter.KEYWORD_ONLY else [kwargs.pop(name)]
    function(*args, **kwargs)


def complaint(name, argument, value, good):
    """What is wrong with the answer to one bad value, if anything."""
    try:
        call(function_of(name, good), argument, value, good)
    except fmpt.Error as error:
        named = re.search(rf"(?<![a-z]){NAMED_AS.get((name, argument), argument)}(?![a-z])", str(error))
        return None if named and len(str(error)) < 1000 else f"says {str(error)[:200]}"
    except Exception as error:
        return f"raises {error!r}"[:200]
    return "is accepted"


def test_the_table_has_every_public_function_and_argument(good):
    lines = (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert set(ARGUMENTS) == {line[5:].partition("(")[0] for line in lines if "(" in line and "Error(" not in line}
    for name in ARGUMENTS.keys() - {"State.replace"}:
        assert set(ARGUMENTS[name]) == set(inspect.signature(function_of(name, good)).parameters), name


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if any(ARGUMENTS[name].values())])
def test_known_bad_values(name, good):
    parameters, found = inspect.signature(function_of(name, good)).parameters, []
    for argument, values in ARGUMENTS[name].items():
        optional = argument in parameters and parameters[argument].default is None
        optional |= (name, argument) in [("fit", "keep"), ("plan", "amp"), ("save", "frozen")]
        also_none = [] if optional or values is ANY else [None]
        for value in [*(values or ()), *also_none]:
            if wrong := complaint(name, argument, value, good):
                found.append(f"{argument}={str(value)[:20]!r} {wrong}")
    assert not found, "\n".join(found)


NUMERIC = [
    (name, argument) for name in ARGUMENTS for argument, bad in ARGUMENTS[name].items() if bad is COUNT or bad is NUMBER
]
out_of_range = st.integers(max_value=-1) | st.floats(max_value=-1e-9) | st.integers(1 << 300) | st.floats(1e39)
no_numbers = st.text("abc ") | st.binary() | st.lists(st.floats()) | st.dictionaries(st.text(), st.none())


@settings(max_examples=5 * settings.default.max_examples)
@given(st.sampled_from(NUMERIC), out_of_range | no_numbers)
@example(("accumulate", "n"), 10**5000)
def test_drawn_bad_numbers(good, place, value):
    assert complaint(*place, value, good) is None
