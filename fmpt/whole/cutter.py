"""Cuts a batch only where that is known to change nothing, and asks where it is not known yet."""

import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any

import torch

from fmpt.errors import LossError, ModelError, RowsBelongTogether, listing
from fmpt.model.blocks import find_blocks
from fmpt.model.index import ModelIndex
from fmpt.runtime.batch import Microbatches, kind_of, size, weigh
from fmpt.runtime.rows import Uncuttable, join, rows
from fmpt.sharding.layout.layout import Layout
from fmpt.step.cuts import Cut, Cutter, Question
from fmpt.step.recipe import Recipe
from fmpt.step.transform import Split
from fmpt.whole.observed import ANY_SIZE, INDEPENDENT, Observed
from fmpt.whole.samples import Sample, fullest_first, holds_its_count

LOOPS_OVER_VALUES = "the loss takes a mean for each value that its rows have, as in a loop over unique(labels)"
_MOST_LEVELS = 3  # passes for totals, beyond which one piece with recomputation is the faster


class Share(Enum):
    """Which of the rows that make one result a call has. A validation's are spread over many calls."""

    ALL = auto()
    FIRST = auto()
    LATER = auto()


class ObservingCutter(Cutter):
    """Cuts one call's batch, by what has been `observed`. `share` says whether it is a piece of a larger one."""

    def __init__(
        self, recipe: Recipe, batch: Any, args: tuple, layout: Layout, training: bool, share: Share = Share.ALL
    ) -> None:
        super().__init__(recipe, batch)
        self.observed = Observed()
        self.refine: Split | None = None  # cuts each piece further. If the loss does not allow that, `cut` raises.
        self.samples: dict[Question, Sample] = {}  # for the questions that the last cut has left open
        self.notes: list[str] = []  # on that cut
        self._args = args
        self._layout = layout
        self._training = training
        self._share = share
        self._is_one_of_many = share != Share.ALL or layout.mesh.data_ranks > 1
        self._origin = recipe.shards.origin(batch)

    def cut(self, index: ModelIndex) -> Cut:
        """Cut the batch as finely as the hooks want, if the loss allows that."""
        self.samples = {}
        self.notes = []
        given = list(self.batch) if isinstance(self.batch, Microbatches) else [self.batch]
        pieces, why_whole = self._joined(given) if isinstance(self.batch, Microbatches) else self._split()
        if self.refine is not None:
            pieces = self._refined(self.refine, pieces, len(given))
        filled = [piece for piece in pieces if rows(piece)]
        is_followed = self._is_one_of_many or len(filled) > 1
        is_rearranged = self.recipe.rearranges and self._would_be_rearranged(index, pieces, is_followed)
        if is_followed or is_rearranged:
            self._require_roles(filled, is_the_users=self._origin is None and len(pieces) <= len(given))
        self._require_independent_shards(given)
        self._require_rows_that_rank_together(len(filled))
        self._require_no_added_gradient(is_followed)
        if is_rearranged:
            pieces = self._rearranged(index, pieces)
        pieces = self.recipe.regroup(index, pieces)

        roles = self.observed.roles
        if is_followed and roles.is_recomputed and not self.samples:
            raise _recomputed_statistic()
        if is_followed and roles.is_opaque and self.recipe.weight is None and not self.samples:
            self.recipe.labels.require_none_ignored(pieces)
        if is_followed and roles.is_compiled:
            self.notes.append(
                "The loss takes a reduction over rows inside torch.compile, which would hide it, so that code runs "
                "uncompiled. Pass compile=True to build_step, which compiles the blocks."
            )
        recomputed: Sequence[str] = ()
        if why_whole and self._training:
            recomputed = self._recompute_instead(index, why_whole)
        question = max(self.samples, default=Question.NONE)
        mark = self._origin.mark if self._origin else 0
        counts_are_seen = is_followed and not roles.is_opaque and self.observed.overrules_weight
        return Cut(pieces, is_followed, counts_are_seen, question, mark, recomputed)

    def kind(self, batch: Any) -> int:
        """Give the kind of a piece in this call. A lone row is its own kind, since it cannot show that rows meet."""
        return kind_of(batch, (*self._args, rows(batch) != 1))

    def kind_of_piece(self, piece: Any) -> int:
        """Give the kind under which what is found on a piece is kept."""
        return self.kind(piece if isinstance(self.batch, Microbatches) else self.batch)

    def _split(self) -> tuple[list[Any], str]:
        """Give the pieces that the `split` hooks want. Or the batch, and the reason."""
        try:
            pieces = self.recipe.split(self.batch)
        except Uncuttable as error:
            return [self.batch], error.cause
        sizes = [size for size in map(rows, pieces) if size]
        if len(sizes) <= 1:
            return pieces, ""
        reason = self._why_one_piece() or self._why_together(self.batch, sizes, is_final=True)
        if reason:
            return [self.batch], reason
        return pieces, ""

    def _joined(self, pieces: list[Any]) -> tuple[list[Any], str]:
        """Give the user's pieces. Or all in one, and the reason, where that is the same and much faster."""
        filled = [piece for piece in pieces if rows(piece)]
        reason = self._why_one_piece()
        if len(filled) <= 1 or not reason:
            return pieces, ""
        if not self._why_together(filled[0], [1]):
            try:
                return [join(filled)], reason
            except Uncuttable:
                pass
        roles = self.observed.roles
        self.notes.append(
            f"These microbatches cannot be joined, and {reason}. That takes {roles.levels + roles.depth} further "
            "passes over them in each step. Pad them alike, or put the layers that take statistics in eval mode."
        )
        return pieces, ""

    def _refined(self, refine: Split, pieces: list[Any], given: int) -> list[Any]:
        """Cut further than the user has asked, who has `given` so many pieces."""
        are_the_users = self._origin is None and len(pieces) <= given and (self._is_one_of_many or given > 1)
        reason = ""
        if self.observed.roles.is_opaque and self.recipe.weight is None:
            reason = "the count of a mean cannot be seen, and weight= does not give it"
        if are_the_users and any(map(holds_its_count, pieces)):
            reason = "each holds its own count"
        finer = []
        for piece in pieces:
            parts = refine(piece)
            if len(parts) > 1 and not reason:
                tried = piece if isinstance(self.batch, Microbatches) else self.batch
                reason = self._why_one_piece() or self._why_together(tried, list(map(rows, parts)), is_final=True)
            finer += parts
        if reason:
            raise RowsBelongTogether(f"Its microbatches cannot be cut further, since {reason}.")
        return finer

    def _why_one_piece(self) -> str:
        """Say why each rank should have one microbatch, though rows meet only in totals."""
        roles = self.observed.roles
        if self.observed.adds_a_gradient:
            return "backward adds a gradient by itself"
        if roles.depth > roles.gathers or roles.levels > _MOST_LEVELS or roles.is_recomputed:
            return "statistics over the rows flow back into the rows, as in BatchNorm"
        return ""

    def _why_together(self, batch: Any, sizes: Collection[int], is_final: bool = False) -> str:
        """Say why a batch must not be cut into runs of these `sizes`. If that is not known, ask.

        With `is_final`, one size that has failed answers for the others, so that new sizes cost no new trials.
        """
        kind = self.kind(batch)
        if self.observed.why_whole and sizes:
            return self.observed.why_whole
        if self.observed.units.get((kind, 1)) == INDEPENDENT:
            return INDEPENDENT
        known = {size: reason for (each, size), reason in self.observed.units.items() if each == kind}
        reasons = [reason for size, reason in known.items() if reason and size in (ANY_SIZE, *sizes) and sizes]
        unit = math.gcd(*(size for size, reason in known.items() if not reason))
        open_sizes = [size for size in sorted(sizes) if size not in known and (not unit or size % unit)]
        if is_final and open_sizes:
            reasons += [reason for size, reason in known.items() if reason and size > 1]
        if reasons:
            return reasons[0]
        if self._origin and self._origin.whole is not None:
            batch = self._origin.whole
        if open_sizes and open_sizes[0] <= rows(batch):
            size = open_sizes[0] if known else 1
            self.samples.setdefault(Question.ROWS, Sample(kind, batch, size, is_a_piece=size in sizes))
        return INDEPENDENT

    def _require_roles(self, pieces: list[Any], is_the_users: bool) -> None:
        kinds = set(map(self.kind_of_piece, pieces if isinstance(self.batch, Microbatches) else pieces[:1]))
        for kind in sorted(kinds - self.observed.understood):
            alike = [piece for piece in pieces if self.kind_of_piece(piece) == kind]
            weighty = list(itertools.compress(alike, weigh(self.recipe.weight, alike)))
            if not weighty:
                continue
            piece, *others = fullest_first(weighty)
            if (kind, 1) not in self.observed.units:
                batch = self._with_two_rows(piece, others)
                self.samples.setdefault(Question.ROWS, Sample(kind, batch, 1, is_the_users=is_the_users))
            self.samples[Question.ROLES] = Sample(kind, piece, rows(piece), is_a_piece=True, is_the_users=is_the_users)

    def _with_two_rows(self, piece: Any, others: list[Any]) -> Any:
        """Give a batch with more rows than one, if there is one."""
        if self._origin and self._origin.whole is not None:
            return self._origin.whole
        if not isinstance(self.batch, Microbatches):
            return self.batch
        if rows(piece) > 1:
            return piece
        for other in others:
            with contextlib.suppress(Uncuttable):
                return join([piece, other])
        return piece

    def _require_independent_shards(self, given: list[Any]) -> None:
        if self._origin is None or not given or not rows(given[0]) or Question.ROLES in self.samples:
            return  # where the loss fails on any rows, the trial for its roles raises that
        reason = self._why_together(given[0], self._origin.sizes)
        if reason:
            raise RowsBelongTogether(
                f"step.shard has cut a batch whose rows belong together: {reason}. Where the loss compares rows, as "
                "in-batch negatives do, give it all of them: x = fmpt.gather(x). Where it pairs them, make each rank's "
                "batch from whole pairs, and pass it without step.shard. Where a kernel takes a mean over tokens, give "
                "weight=fmpt.count_tokens. Rows must be dimension 0."
            )

    def _require_rows_that_rank_together(self, pieces: int) -> None:
        """Refuse the user's own pieces where a median or the like would be each one's, and not the whole batch's."""
        if self.samples:
            return
        in_aux = self.observed.needs_all_rows_in_aux
        where = self.observed.needs_all_rows_in_the_loss or in_aux
        if where and (pieces > 1 or (self._layout.mesh.data_ranks > 1 and self._origin is None)):
            raise RowsBelongTogether(
                f"loss_fn needs all rows at once for {where}, and each rank and microbatch has only its own. Give it "
                "all of them: x = fmpt.gather(x), and take any size, such as topk's k, from that. If it is meant for "
                "each example alone, give it a dimension other than 0, which has the rows."
            )
        if in_aux and self._share == Share.LATER:
            raise RowsBelongTogether(
                f"A value in aux needs all rows at once for {in_aux}, and a validation has one batch at a time. Return "
                "it only if model.training, and measure it with fmpt.predict in a function, as in "
                'validation={"rows": loader, "ranks": function}.'
            )

    def _require_no_added_gradient(self, is_followed: bool) -> None:
        is_scaled = is_followed or self._layout.policy.dtype == torch.float16
        if not (self._training and is_scaled and self.observed.has_functions):
            return
        if not self.observed.has_tried_backward:
            self.samples[Question.GRADIENT] = Sample(0, None, 0)
        elif self.observed.adds_a_gradient:
            raise LossError(
                "An autograd Function or a gradient hook in the model adds a gradient by itself, as some routers do "
                "for their loss. fmpt cannot weigh that for microbatches and ranks, nor scale it for fp16. Return that "
                "term from the model, and add it to the loss."
            )

    def _would_be_rearranged(self, index: ModelIndex, pieces: list[Any], is_followed: bool) -> bool:
        """A batch in one piece needs trials only if the `rearrange` hooks change it."""
        return is_followed or not all(map(operator.is_, self.recipe.rearrange(index, pieces), pieces))

    def _rearranged(self, index: ModelIndex, pieces: list[Any]) -> list[Any]:
        """Let the `rearrange` hooks move rows if those are independent, and cut padding if nothing reads it."""
        filled = [piece for piece in pieces if rows(piece)]
        if not filled:
            return pieces
        kind = self.kind_of_piece(filled[0])
        if reason := self.observed.padding.get((kind,)):
            self.notes.append(f"The batch keeps its padding, since {reason}.")
            return pieces
        rows_may_move = self.observed.units.get((kind, 1)) == INDEPENDENT and not self.observed.roles.gathers
        if rows_may_move:
            are_the_users = isinstance(self.batch, Microbatches)
            rearranged = self.recipe.rearrange(index, Microbatches(pieces) if are_the_users else pieces)
        else:
            rearranged = [new for piece in pieces for new in self.recipe.rearrange(index, [piece])]
        if (kind,) not in self.observed.padding and sum(map(size, rearranged)) != sum(map(size, pieces)):
            self.samples[Question.PADDING] = Sample(kind, filled, 1 if rows_may_move else 0)
        return rearranged

    def _recompute_instead(self, index: ModelIndex, reason: str) -> Sequence[str]:
        note = f"Each rank runs its batch as one microbatch, since {reason}."
        blocks: Sequence[str] = ()
        if not self._layout.policy.blocks:  # else they are recomputed anyway
            blocks = find_blocks(index)
        if blocks:
            note += " Its blocks run again in backward, which saves most of the memory and takes a third more time."
        self.notes.append(note)
        return blocks


def buffers_of_rows(names: frozenset[str]) -> str:
    """Give the reason against a cut where buffers get single rows' values."""
    return f"{listing(sorted(names), 3)} keeps values of single rows"


def _recomputed_statistic() -> ModelError:
    return ModelError(
        "The model takes a statistic over rows, as BatchNorm does, inside its own torch.utils.checkpoint, where it "
        "cannot be made the whole batch's. Checkpoint whole blocks, or turn that off and use remat=True."
    )
