"""Takes the place of TRL's own chunked heads on the CPU, where those score every position and mask afterwards.

The results are deferred, so TRL's masks say which positions are computed. On a GPU its kernels skip the others already.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import without_function_modes
from fmpt.runtime.scopes import WithoutAutocast
from fmpt.transforms.fuse import rowwise, scores
from fmpt.transforms.fuse.deferred import Deferred, results_of
from fmpt.transforms.fuse.expression import Operand, RowByRow
from fmpt.transforms.fuse.heads import Deferring
from fmpt.transforms.fuse.origin import autocast_dtype
from fmpt.transforms.fuse.positions import Reduction, Result
from fmpt.transforms.fuse.sweeps import Job, swept

_STATISTICS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"  # in the order of TRL's outputs


def in_its_place(mode: Deferring, function: Any, args: tuple) -> tuple | None:
    """Give the outputs of one of TRL's autograd Functions, or None if it is to run itself."""
    own = _REPLACEMENTS.get(function.__name__)
    if own is None or not function.__module__.startswith("trl."):
        return None
    if not args[0].is_cpu or not mode.forward.puts_off_results:  # a trial run takes the Function for one call
        mode.forward.was_fused = True
        return None
    given = inspect.signature(function.forward).bind(None, *args)
    given.apply_defaults()
    _, *names = given.arguments
    if names != list(inspect.signature(own).parameters)[1:]:  # another version of TRL
        return None
    with without_function_modes():
        return own(mode, *map(_resolved, given.args[1:]))


def _resolved(arg: Any) -> Any:
    """A trainer may pass the script's own parameter, which stands for the call's weight."""
    return arg.resolved() if hasattr(arg, "fmpt_name") else arg


def _shaped(logits: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    logits = logits.float() * scale
    if cap is not None:
        logits = torch.tanh(logits / cap) * cap
    return logits / temperature


def _log_probabilities(
    mode: Deferring,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
) -> tuple | None:
    if support_ids is not None or score_ids is not None or not logit_scale:
        return None
    if not torch.is_autocast_enabled("cpu") and weight.dtype != hidden.dtype:
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
    products = mode.deferred(hidden, weight, bias)
    if products is None:
        return None
    scores.require_classes(targets, len(weight))
    names = [name for name in _STATISTICS if name in outputs]
    with WithoutAutocast(hidden.device):
        logits = _shaped(products, logit_scale, final_logit_softcapping, temperature)
        assert isinstance(logits, Deferred)
        log_probs, *statistics = _scored(logits, targets.clone(), names)
    by_name = dict(zip(names, statistics, strict=True))
    return log_probs, *map(by_name.get, _STATISTICS), None


def _scored(logits: Deferred, targets: Tensor, names: list[str]) -> tuple[Tensor, ...]:
    """Give the targets' log-probabilities by the kernel, and the statistics from the same chunks."""
    formula = logits.origin.form
    statistics = functools.partial(_statistics, names)
    labels = Operand(targets[:, None], torch.arange(len(targets), device=targets.device))
    expression, blanks = rowwise.applied(statistics, [formula, labels])
    learns = logits.requires_grad

    def compute(places: Tensor | None) -> list[Tensor]:
        jobs: list[Job] = [scores.scores_at(formula, targets, (-1, 1, 0), places)]
        if names:
            jobs.append(RowByRow(expression, len(names), places))
        return swept(jobs)

    def from_whole(logits: Tensor, labels: Tensor) -> list[Tensor]:
        found = [logits.log_softmax(1).gather(1, labels), *statistics(logits, labels)]
        return [each[:, 0] for each in found]

    reduction = Reduction(compute, len(targets), learns)
    forms = [Result(targets.shape, torch.float32, learns, reduction, 0)]
    for at, blank in enumerate(blanks, 1):
        forms.append(Result(targets.shape, blank.dtype, blank.requires_grad, reduction, at))
    return _deferred(tuple(forms), from_whole, logits, labels.values)


def _deferred(forms: tuple, function: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    inputs, structure = optree.tree_flatten((args, {}))
    return results_of(forms, function, inputs, structure, is_alias=False)


def _statistics(names: list[str], logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Give a column for each name. Only the entropy has a gradient."""
    found = []
    if "entropy" in names or "log_sum_sq_probs" in names:
        log_probs = logits.log_softmax(1)
        probs = log_probs.exp()
    if "entropy" in names:
        found.append(-(probs * log_probs).sum(1, keepdim=True))
    if "log_sum_sq_probs" in names:
        found.append(probs.detach().square().sum(1, keepdim=True).log())
    if "mean_logits" in names:
        found.append(logits.detach().mean(1, keepdim=True))
    if "is_top1" in names:
        found.append(_is_first_maximum(logits.detach(), labels))
    return found


def _is_first_maximum(logits: Tensor, labels: Tensor) -> Tensor:
    """`argmax` is slow on the CPU, so it is asked only about the rows whose label has the greatest value."""
    is_greatest = logits.gather(1, labels) == logits.amax(1, keepdim=True)
    rows = is_greatest[:, 0].nonzero()[:, 0]
    is_greatest[rows] = logits[rows].argmax(1, keepdim=True) == labels[rows]
    return is_greatest


def _divergence(
    mode: Deferring,
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
) -> tuple | None:
    student = _in_fp32(mode, student_hidden, student_weight, student_bias)
    with torch.no_grad():
        teacher = _in_fp32(mode, teacher_hidden, teacher_weight, teacher_bias)
    if student is None or teacher is None or student.shape != teacher.shape:
        return None

    def divergence(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        student = _shaped(student, student_logit_scale, student_final_logit_softcapping, temperature)
        teacher = _shaped(teacher, teacher_logit_scale, teacher_final_logit_softcapping, temperature)
        return _divergence_and_entropy(student.log_softmax(1), teacher.log_softmax(1), beta)

    with WithoutAutocast(student_hidden.device):
        forms = rowwise.results(divergence, [student.origin.form, teacher.origin.form])
        return _deferred(forms, divergence, student, teacher)


def _in_fp32(mode: Deferring, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred | None:
    """TRL rounds the operands as autocast would, and keeps their product in fp32."""
    dtype = autocast_dtype(hidden.device) if torch.is_autocast_enabled("cpu") else hidden.dtype
    with WithoutAutocast(hidden.device):
        bias = None if bias is None else bias.float()
        return mode.deferred(hidden.to(dtype).float(), weight.to(dtype).float(), bias)


def _divergence_and_entropy(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Give the generalised Jensen-Shannon divergence of log-probabilities, which at 0 and 1 stands for either KL."""
    of_student = student.exp()
    entropy = -(of_student.detach() * student.detach()).sum(1)
    if beta == 0:
        return (teacher.exp() * (teacher - student)).sum(1), entropy
    if beta == 1:
        return (of_student * (student - teacher)).sum(1), entropy
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    from_teacher = F.kl_div(mixture, teacher, reduction="none", log_target=True).sum(1)
    from_student = (of_student * (student - mixture)).sum(1)
    return beta * from_teacher + (1 - beta) * from_student, entropy


_REPLACEMENTS: dict[str, Callable[..., tuple | None]] = {
    "ChunkedLogProbFunction": _log_probabilities,
    "ChunkedDivergenceFunction": _divergence,
}
