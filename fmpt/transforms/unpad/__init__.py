"""`unpad`: a model's blocks compute no padding, and no prefix twice.

It acts inside the model's call, so the loss sees the shapes that it expects. `skipper.py` is the way in.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from fmpt.errors import BatchError, invalid, require_flag
from fmpt.model.index import ModelIndex
from fmpt.runtime.batch import Microbatches, kind_of, shapes
from fmpt.runtime.rows.leaves import leaves
from fmpt.runtime.scopes import NOTHING, both
from fmpt.sharding.comm.devices import compute_device
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call, current
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import Context, Forward, Regroup, RunInContext, RunPasses, Transform, remark, tell
from fmpt.transforms import Depth
from fmpt.transforms.unpad import grouping, trimming
from fmpt.transforms.unpad.attempts import current_attempt, run_attempts
from fmpt.transforms.unpad.attention import without_cudnn_attention
from fmpt.transforms.unpad.calls import Named, is_labels
from fmpt.transforms.unpad.evidence import Attempt
from fmpt.transforms.unpad.outline import outline_of, pays
from fmpt.transforms.unpad.routing import here
from fmpt.transforms.unpad.skipper import Skipper

_MASK = "attention_mask"
_WORTH_SHARING = 0.1  # of the tokens. With fewer copies, rows go by their lengths.
_IN_LOCKSTEP = "unpad computes all positions, since a script's own loop runs the model under pp."
_NO_BLOCKS = "the model has no repeated blocks below a module that takes token ids"


def unpad(mask: str = _MASK, *, along: Collection[str] = (), regroup: bool = True) -> Transform:
    """Skip padding and shared prefixes wherever that is exact, even if it does not pay. `mask` is 0 on the padding.

    A step also puts rows of like length together, and cuts the padding on their right, which helps the modules that
    must see whole rows. `along` names further leaves that have a value for each position, if that does not show in
    their padding. With `regroup=False` rows stay where they are.
    """
    if not isinstance(mask, str) or not mask:
        raise invalid("mask", mask, "the name of a leaf of the batch")
    if not isinstance(along, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in along):
        raise invalid("along", along, "a list of the names of leaves")
    require_flag("regroup", regroup)

    settings: dict[str, Any] = {"mask": mask}
    if along:
        settings["along"] = sorted(along)
    if not regroup:
        settings["regroup"] = False
    return _Unpad(settings, mask, along, regroup, is_forced=True).transform


def unpad_where_it_pays() -> Transform:
    """Give what a step has by default: it cuts no batch, and warns of nothing."""
    return _Unpad({"where": "it pays"}, _MASK, (), regroup=True, is_forced=False).transform


def by_length(own: Transform, most: int) -> Transform:
    """Give a transform that deals rows by their lengths to microbatches of `most` positions, and warns of nothing.

    It follows the settings of a step's `own` unpad, and acts after that.
    """
    mask = own.settings.get("mask", _MASK)
    along = own.settings.get("along", ())

    def rearrange(inner: Regroup, index: ModelIndex, microbatches: Sequence[Any]) -> list[Any]:
        groups = [microbatches] if own.settings.get("regroup", True) else [[batch] for batch in microbatches]
        if not all(trimming.has_a_mask(batch, mask) for batch in microbatches):
            return inner(index, microbatches)
        try:
            dealt = [new for group in groups for new in trimming.trimmed_to(index, group, mask, along, most)]
        except BatchError:  # it is another kind of mask
            return inner(index, microbatches)
        return inner(index, dealt)

    return Transform("unpad by length", settings={"most": most}, depth=Depth.UNPAD, rearrange=rearrange)


class _Unpad:
    def __init__(self, settings: dict, mask: str, along: Collection[str], regroup: bool, is_forced: bool) -> None:
        self._mask = mask
        self._along = along
        self._regroup = regroup
        self._is_forced = is_forced
        self.transform = Transform(
            "unpad",
            settings=settings,
            depth=Depth.UNPAD,
            rearrange=self._rearrange,
            schedule=self._schedule,
            context=self._context,
            forward=_forward,
        )

    def _rearrange(self, inner: Regroup, index: ModelIndex, microbatches: Sequence[Any]) -> list[Any]:
        copies = 0.0
        grouped = list(microbatches)
        if self._regroup and len(microbatches) > 1 and self._may_move(index, microbatches):
            grouped, copies = grouping.grouped(grouped, self._mask)
        if not self._is_forced:
            return inner(index, grouped)
        if not all(trimming.has_a_mask(batch, self._mask) for batch in microbatches):
            if not outline_of(index).entries:
                tell(self.transform, f"unpad saves nothing: the batch has no one {self._mask!r}, and {_NO_BLOCKS}.")
            return inner(index, grouped)
        by_length = self._regroup and copies < _WORTH_SHARING
        trimmed, obstacles = trimming.trimmed(
            index, microbatches if by_length else grouped, self._mask, self._along, by_length
        )
        for obstacle in obstacles:
            tell(self.transform, f"unpad left a microbatch as it was: {obstacle}. See unpad's along=.")
        return inner(index, trimmed)

    def _may_move(self, index: ModelIndex, microbatches: Sequence[Any]) -> bool:
        """By default, the user's own microbatches keep their rows."""
        outline = outline_of(index)
        if self._is_forced or not outline.entries:
            return bool(outline.entries)
        positions = grouping.positions(microbatches[0])
        return not isinstance(microbatches, Microbatches) and pays(outline.largest, positions, 0, compute_device())

    def _schedule(self, inner: RunPasses, job: Job) -> Passes:
        largest = max(outline_of(template_of(state).index).largest for state in job.plan.states)
        if not largest:
            remark(self.transform, "model", f"unpad skips nothing inside the model, since {_NO_BLOCKS}.")
            return inner(job)
        if self._is_forced or _may_pay(job, largest):
            return run_attempts(inner, job)
        remark(self.transform, "model", "unpad computes all positions, since skipping would not pay at this size.")
        return inner(job)

    def _context(self, inner: RunInContext, context: Context) -> None:
        call = current.get()
        attempt = current_attempt.get()
        numbers = self._models(call, attempt)
        with without_cudnn_attention if self._is_forced else NOTHING:  # a trimmed batch has any width
            if not numbers:
                inner(context)
                return
            own = Skipper(call, numbers, attempt, self._mask, self._is_forced)
            inner(context._replace(block_scope=lambda: both(context.block_scope(), own.installed())))
        self._report(own)
        if attempt is not None:
            attempt.end()

    def _models(self, call: Call, attempt: Attempt | None) -> list[int]:
        """Choose the states whose models skip. Outside a step's passes, those are the ones that it has made."""
        if attempt is None and call.name != "fmpt.apply":  # a trial run must see each operator
            return []
        if call.layout.policy.lockstep:  # what one stage sees inside a block, the others would not know
            remark(self.transform, "model", _IN_LOCKSTEP)
            if self._is_forced:
                tell(self.transform, _IN_LOCKSTEP)
            return []
        numbers = [number for number, state in enumerate(call.states) if outline_of(template_of(state).index).entries]
        if attempt is None:
            return [at for at in numbers if self._context in layout_of(call.states[at]).policy.model_hooks.context]
        return numbers if attempt.takes(call) else []

    def _report(self, own: Skipper) -> None:
        if own.attempt is None:
            return
        if own.reports:
            remark(self.transform, "model", " ".join(f"unpad: {name} {text}." for name, text in own.reports.items()))
        for obstacle in own.obstacles:
            if self._is_forced:
                tell(self.transform, f"unpad {obstacle}.")
            else:
                remark(self.transform, obstacle, f"unpad {obstacle}.")


def _may_pay(job: Job, weights: int) -> bool:
    """A step on one rank goes by its microbatches' sizes. Ranks must choose alike, and a script makes its own rows."""
    state = job.plan.states[0]
    layout = layout_of(state)
    if layout.mesh.ranks > 1 or template_of(state).live:
        return True
    sizes = [math.prod(shape) for microbatch in job.plan.microbatches for shape in shapes(microbatch.batch)]
    return not sizes or pays(weights, max(sizes), 0, layout.device)


def _forward(inner: Forward, model: Any, batch: Any, *args: Any) -> tuple[Tensor, Any]:
    skipper = here().skipper
    if skipper is None or skipper.attempt is None:
        return inner(model, batch, *args)
    describe = functools.partial(_kind_and_labels, batch)
    loss, aux = skipper.run_loss(describe, functools.partial(inner, model, batch, *args))
    skipper.attempt.record(current.get(), loss, aux)
    return loss, aux


def _kind_and_labels(batch: Any) -> tuple[int, list[Named]]:
    labels = []
    for path, leaf in leaves(batch):
        if type(leaf) is Tensor and is_labels(path):
            labels.append((path, leaf))
    return kind_of(batch, ()), labels
