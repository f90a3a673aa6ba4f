"""`fmpt.check`: tests the law on the user's own model, against plain fp32 PyTorch on the whole batch."""

import math
import warnings
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt._compat import BatchNorm
from fmpt.checkpoint.whole import FullTensors
from fmpt.errors import ConfigError, RowsBelongTogether
from fmpt.model.bitsandbytes import as_ordinary
from fmpt.model.copying import copy_model
from fmpt.model.criteria import criteria_on
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.ops.stored import BufferSpec, decoded, store
from fmpt.report import Report
from fmpt.runtime import batch as batches
from fmpt.runtime import rng
from fmpt.runtime.batch import on_device
from fmpt.runtime.pool import zeros
from fmpt.runtime.rows import Uncuttable
from fmpt.runtime.rows import join as join_rows
from fmpt.runtime.scopes import autocast
from fmpt.runtime.tf32 import without_tf32
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import join
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.four_bits import FourBits
from fmpt.sharding.layout.layout import aligned
from fmpt.state import State, conformed, layout_of, template_of
from fmpt.step.metrics import loss_and_aux
from fmpt.step.step import Step, recipe_of, variant
from fmpt.step.transform import hooks_of, notes_of, wrap
from fmpt.tools.precision import fast_products, in_precision, with_exact_moments
from fmpt.whole.summary import what_was_observed

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # the least, whatever the model
_LEEWAY = 2  # times plain autocast's error. Two ways to round a small model differ by chance.
_SCALES = [2.0**power for power in range(16, -1, -2)]  # that plain autocast tries in fp16
_CAUSES = {
    "none": "The step gives the plain result.",
    "weight": "The cause is in the set-up: the loss has a mean whose count fmpt cannot see, as inside a kernel, and "
    "that weight= does not count. For a mean over tokens pass weight=fmpt.count_tokens, with shift=False unless the "
    "model is causal.",
    "coupled": "The cause is in the cut: the loss compares or pairs rows, and sees only those of one rank or of one of "
    "your Microbatches. Give it all rows with fmpt.gather, or pass one batch.",
    "precision": "The same step in fp32 gives the plain result, so this is rounding, and more than plain autocast's. "
    "Suspect a loss scale that is too low, or a transform of your own.",
    "skipped": "The step was skipped at every loss scale, so there is nothing to compare. Run fmpt.diagnose.",
    "step": "Suspect a transform or tensor-parallel plan of your own, or a loss that draws random numbers. Otherwise "
    "it is fmpt's fault.",
}
Gradient = dict[str, Tensor]


@dataclass(frozen=True, repr=False, kw_only=True)
class Check(Report):
    """What `fmpt.check` found: how far the step's gradient is from the plain one, and why."""

    ok: bool
    error: float  # as a share of the gradient's norm
    tolerance: float
    cause: str  # one of the keys of _CAUSES


def check(step: Step, model: Any, batch: Any, *args: Any) -> Check:
    """Compare the gradient that `step` applies with that of plain fp32 PyTorch, with dropout off in both.

    Every rank passes the same, whole `batch`, and the model must fit on one device. Collective.
    """
    with without_tf32:
        return _check(step, model, batch, args)


def _check(step: Step, model: Any, batch: Any, args: tuple) -> Check:
    device = compute_device()
    with Vote(join().world, "fmpt.check") as vote:
        vote.same = f"a batch with checksum {batches.checksum([batch])} (pass the whole batch, not a shard)"
        index = _plain_copy(model, device)
        _round_quantized(step, index)
        plain = _Plain(step, index, [_plain_argument(arg, device) for arg in args])
        whole_batch = _joined(batch) if isinstance(batch, batches.Microbatches) else batch
        want = plain.gradient(whole_batch)
    plain_norm = _norm(want)
    tried = variant(step, [with_exact_moments()], optim.sgd(0, momentum=0.5))
    dtype = recipe_of(step).layout(Template.of_blanks(index.model), groups={}).policy.dtype
    try:
        got, factor = _applied(tried, index.model, batch, args, plain_norm)
    except RowsBelongTogether as error:
        return _report(tried, "coupled", math.nan, TOLERANCES[dtype], [str(error)], rows=[])
    if not got:
        return _report(tried, "skipped", math.nan, TOLERANCES[dtype], [], rows=[])
    rounding = plain.rounding(whole_batch, want, dtype)
    tolerance = max(TOLERANCES[dtype], _LEEWAY * rounding)
    want = {name: grad * factor for name, grad in want.items()}
    distance = _distance(got, want)
    cause = "none"
    if not distance < TOLERANCES[dtype] or _cause_in_fp32(tried, batch) != "step":
        in_fp32 = got  # where nothing hides in rounding
        if dtype != torch.float32:
            in_fp32, _ = _applied(variant(tried, [in_precision(torch.float32)]), index.model, batch, args, plain_norm)
        if not (in_fp32 and _distance(in_fp32, want) < TOLERANCES[torch.float32]):
            cause = _cause_in_fp32(tried, batch)
        elif not distance < tolerance:
            cause = "precision"
    notes = [f"Plain autocast's gradient is off by {rounding:.1e}."] if rounding else []
    return _report(tried, cause, distance, tolerance, notes, _worst_weights(got, want))


def _cause_in_fp32(step: Step, batch: Any) -> str:
    """Say what would be to blame for a wrong gradient in fp32, from what the step has observed."""
    observed = recipe_of(step).last_observed.get(True)
    if observed is None:
        return "step"
    if isinstance(batch, batches.Microbatches) and any(observed.units.values()):
        return "coupled"
    if observed.roles.is_opaque:
        return "weight"
    return "step"


def _worst_weights(got: Gradient, want: Gradient) -> list[tuple[str, str, str]]:
    errors = {name: float((got[name] - grad).norm()) for name, grad in want.items()}
    rows = []
    for name in sorted(errors, key=errors.__getitem__, reverse=True)[:5]:
        of_the_whole = errors[name] / _norm(want)
        of_its_own = _distance(got, {name: want[name]})
        rows.append((name, f"{of_the_whole:.1e}", f"{of_its_own:.1e}"))
    return rows


def _report(step: Step, cause: str, error: float, tolerance: float, remarks: list[str], rows: list) -> Check:
    verdict = "holds" if cause == "none" else "FAILS"
    title = f"The law {verdict}: the gradient is off by {error:.1e} of its norm (tolerance {tolerance:.2g})."
    recipe = recipe_of(step)
    notes = [_CAUSES[cause], *remarks, *what_was_observed(recipe), *notes_of(recipe.transforms)]
    header = ("worst weights", "of the whole norm", "of their own")
    return Check(title, header, rows, notes, ok=cause == "none", error=error, tolerance=tolerance, cause=cause)


def _plain_argument(arg: Any, device: torch.device) -> Any:
    if isinstance(arg, State):
        return _plain_copy(arg, device).model
    return on_device(arg, device)


def _plain_copy(model: Any, device: torch.device) -> ModelIndex:
    """The model in fp32, with all randomness off but BatchNorm as it was. A state gives its model, frozen."""
    if isinstance(model, State):
        template = template_of(model)
        source = FullTensors(conformed(model), torch.float32).read(template.index.tensors)
    else:
        model = as_ordinary(model)
        template = Template.of(model)
        source = ModelIndex(model).tensors
    if any(values.is_meta for values in source.values()):
        raise ConfigError("fmpt.check needs real weights for the plain result. Build a small version of the model.")
    real = {}
    for name, blank in template.index.tensors.items():
        if name not in source:
            continue
        values = source[name].detach().to(device, blank.dtype, copy=True)
        if isinstance(blank, nn.Parameter):
            values = nn.Parameter(values, blank.requires_grad and not isinstance(model, State))
        real[id(blank)] = values
    index, _ = copy_model(template.index, real, device)
    for module in index.modules.values():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0  # cuDNN has no backward in eval mode
        elif not isinstance(module, BatchNorm):
            module.training = False
    return index


def _round_quantized(step: Step, index: ModelIndex) -> None:
    """Round the weights that the step quantizes, since the law is about the model that a step computes with."""
    for bucket in recipe_of(step).layout(Template.of_blanks(index.model), groups={}).buckets:
        if bucket.codec is None:
            continue
        codec = FourBits(bucket.codec.name)
        for weight in bucket.weights:
            values = index.weights[weight.name].data
            stored = BufferSpec(aligned(values.numel()), values.dtype, values.device, codec).make(zeros)
            store(stored, values.flatten())
            values.copy_(decoded(stored)[: values.numel()].view_as(values))


def _joined(pieces: batches.Microbatches) -> Any:
    try:
        return join_rows(pieces)
    except Uncuttable as error:
        raise ConfigError(
            f"fmpt.check must join the microbatches into one batch ({error.cause}). Pad them alike, or pass one batch."
        ) from None


class _Plain:
    """Plain PyTorch: none of the step's machinery but its loss."""

    def __init__(self, step: Step, index: ModelIndex, args: list[Any]) -> None:
        self.loss_fn = recipe_of(step).loss_fn
        self.index = index
        self.args = args
        first_names = {weight: name for name, weight in reversed(index.weights.items())}  # a tied weight has several
        self.weights = {name: weight for weight, name in first_names.items() if weight.requires_grad}

    def gradient(self, batch: Any, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Gradient:
        """Give the gradient of the loss of `batch`, on the CPU. A 16-bit `dtype` is that of autocast."""
        device = compute_device()
        with torch.enable_grad(), rng.borrowed(device), criteria_on(device, [self.loss_fn, *self.args]):
            with autocast(device, dtype):
                loss, _ = loss_and_aux(self.loss_fn(self.index.model, batches.for_loss(batch, device), *self.args))
            if loss.requires_grad:
                (loss * scale).backward()
        found = {}
        for name, weight in self.weights.items():
            if weight.grad is None:
                found[name] = torch.zeros_like(weight, device="cpu")
            else:
                found[name] = weight.grad.to_dense().cpu() / scale
            weight.grad = None
        return found

    def rounding(self, batch: Any, want: Gradient, dtype: torch.dtype) -> float:
        """Measure how far plain autocast's gradient is from the fp32 one. Gives 0 if plain autocast has none."""
        if dtype == torch.float32:
            return 0.0
        for scale in _SCALES if dtype == torch.float16 else [1.0]:
            try:
                with fast_products(compute_device(), dtype):
                    error = _distance(self.gradient(batch, dtype, scale), want)
            except RuntimeError:  # it lacks some of amp's rules
                return 0.0
            if math.isfinite(error):
                return error
        return 0.0


def _applied(step: Step, model: Any, batch: Any, args: tuple, norm: float) -> tuple[Gradient, float]:
    """The gradient that reaches the optimizer: after one step of SGD it is the momentum. Empty if all are skipped.

    Also gives the factor by which built-in transforms would adjust a gradient of that `norm`.
    """
    with warnings.catch_warnings(action="ignore"):  # of eval mode, and of what the report explains
        state = step.init(model)
        grads = step.gradients(state, step.shard(batch), *args)
        while grads.skipped and state.scaler.scale > 1:
            state = state.replace(scaler=state.scaler._replace(scale=state.scaler.scale / 4))
            grads = step.gradients(state, step.shard(batch), *args)
        new, _ = step.update(state, grads)
    layout = layout_of(new)
    if grads.skipped:
        return {}, 1.0
    momentum = new.opt_state["momentum_buffer"]
    found = {}
    for bucket in layout.trainable:
        for weight, values in momentum.full_tensors(bucket):
            found[weight.name] = values.cpu()
    built_in = [hook for hook in hooks_of(recipe_of(step).transforms, "adjust") if _is_built_in(hook)]
    adjust = wrap(built_in, lambda state, grads: grads)
    plain = replace(grads, factor=torch.ones_like(grads.factor), norm=torch.full_like(grads.norm, norm))
    return found, float(adjust(state, plain).factor)


def _is_built_in(hook: object) -> bool:
    """Tell whether a hook's code is that of one of fmpt's transforms.

    A transform's name and depth are the user's to choose, and `functools.wraps` copies a function's `__module__`.
    Its globals name the module that defined it, also after it has been pickled for `fmpt.launch`.
    """
    return type(hook) is FunctionType and hook.__globals__.get("__name__", "").startswith("fmpt.transforms.")


def _norm(gradient: Gradient) -> float:
    return max(sum(float(grad.double().square().sum()) for grad in gradient.values()) ** 0.5, 1e-30)


def _distance(got: Gradient, want: Gradient) -> float:
    return _norm({name: got[name] - grad for name, grad in want.items()}) / _norm(want)
