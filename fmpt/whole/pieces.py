"""Follows the loss through the microbatches of one run of the passes, and keeps their parts and results."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fmpt.model.blocks import Block, blocks_through
from fmpt.reductions.addends import Addend, addends_of
from fmpt.reductions.dry import DryPiece
from fmpt.reductions.linear import linear_form
from fmpt.reductions.piece import Piece
from fmpt.reductions.roles import Deciding, Place
from fmpt.reductions.sites import as_a_root
from fmpt.reductions.sources import EarlierPasses, OtherRanks, Source
from fmpt.reductions.terms import Part, Term, evaluate, parts_behind
from fmpt.reductions.wholes import Wholes, guess
from fmpt.runtime.batch import for_loss
from fmpt.runtime.scopes import NOTHING, Scope, compiler_stance
from fmpt.sharding.comm.mesh import DATA
from fmpt.sharding.comm.vote import digest
from fmpt.step.metrics import flatten, is_of_a_sum
from fmpt.step.microbatches import Microbatch
from fmpt.step.passes import Averaged, Passes
from fmpt.whole.blocks import every_block, outside_the_compiler, without_a_graph
from fmpt.whole.buffers import MovingBuffers
from fmpt.whole.observed import Observed
from fmpt.whole.results import LOSS, Outcome, Results
from fmpt.whole.verdict import MARKS, as_a_range


class Way(NamedTuple):
    """Where a run gets its totals."""

    observed: Observed
    earlier: EarlierPasses | None  # without any, from the other ranks
    may_guess: bool  # the loss's counts, where that can be put right afterwards
    is_for_totals: bool = False  # that a later run needs
    is_dry: bool = False


class Pieces(Averaged):
    """The pieces of this rank."""

    def __init__(self, way: Way, passes: Passes) -> None:
        super().__init__(passes)
        self.results = Results(passes.layout.device)
        self.unseen: dict[int, set[Place]] = {}  # by the number of a microbatch
        self.decided: dict[int, dict[Place, bool]] = {}
        self.addends: list[list[Addend]] = []  # of each one's loss
        self.signatures: dict[int, int] = {}  # of each one's results
        self._way = way
        self._running: dict[int, Piece] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._guesses: set[int] = set()  # of the losses' functions, and of the counts that they have guessed
        self._has_guessed = False
        self._lacks_totals = False
        self._has_looped = False
        self._branches: set[int] = set()
        self._source: Source = way.earlier or OtherRanks(
            passes.collectives.sequencer, passes.layout.mesh.group(*DATA), passes.layout.device
        )

    @contextlib.contextmanager
    def around_blocks(self, hooks: Scope) -> Iterator[None]:
        """Leave the mode for each block, and enter it again, inside the hooks, for those that have a role."""
        runnable = self.passes.call.bound[0].runnable
        self._buffers = MovingBuffers(runnable, self.passes.state.buffers, self._way.observed.moving_buffers)
        modules = every_block(self.passes)
        with_roles = {name: module for name, module in modules.items() if name in self._way.observed.roles.blocks}
        inside = blocks_through(with_roles, outside_the_compiler(self._in_a_block)) if with_roles else NOTHING
        try:
            with inside, hooks, blocks_through(modules, self._around_a_block):
                yield
        finally:
            self._running.clear()  # they refer back to this, and a cycle would keep their graphs alive
            self.passes.call.piece = None

    def forward(self, microbatch: Microbatch, run: Callable[[Any], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        """Run the loss on one piece. Gives the whole batch's loss, with the gradient that is this piece's."""
        roles = self._way.observed.roles
        wholes = Wholes(self._source, microbatch.number, microbatch.weight / self.passes.plan.weight)
        if self._way.is_dry:
            piece: Piece = DryPiece(
                roles, wholes, {name: form for (name,), form in self._way.observed.stand_ins.items()}
            )
        else:
            piece = Piece(roles, wholes, functools.partial(self._expected_share, wholes))
        self.passes.call.piece = self._running[microbatch.number] = piece
        self._buffers.reset()
        batch = for_loss(microbatch.batch, self.passes.layout.device)
        with compiler_stance("force_eager") if roles.is_compiled else NOTHING, piece:
            loss, aux = as_a_root(run, batch)

        term = piece.result("loss", "", loss)
        if self._way.observed.deciding == Deciding.ON_COUNTS:
            self._branches.add(hash(tuple(piece.branches)) % MARKS)
        self.addends.append(addends_of(term) if term and self._way.observed.has_compared_pieces else [])
        values = {LOSS: term or loss.detach()}
        for path, value in flatten(aux):
            if not is_of_a_sum(path):
                value = piece.result("aux", path, value) or value
            values[path] = value.detach() if isinstance(value, Tensor) else value
        outcome = self._outcomes[microbatch.number] = Outcome(microbatch.weight, microbatch.counted, values)
        if term is not None and self.passes.has_backward:
            return self._whole_loss(piece, term, outcome), aux
        self._guesses.add(term.signature % MARKS if term else 0)
        return loss, aux

    def count(self, microbatch: Microbatch) -> None:
        """Keep the microbatch's results."""
        outcome = self._outcomes.pop(microbatch.number)
        self.results.outcomes.append(outcome)
        self.signatures[microbatch.number] = outcome.signature % MARKS

    def release(self, microbatch: Microbatch) -> None:
        """Give buffers that the model has assigned their whole values, and add the piece's parts to the tally."""
        piece = self._running.pop(microbatch.number)
        self._buffers.settle(piece)
        piece.close()
        parts = list(piece.ledger.parts.values())
        if not self._way.is_for_totals:
            parts = [part for part in parts if part.is_in_terms]
        elif self._way.is_dry:
            parts = [part for part in parts if part.key in self._way.observed.of_the_batch]
        self.results.tally.add(parts, microbatch.number)
        self._lacks_totals |= bool(piece.wholes.guessed)
        self._has_looped |= piece.has_looped
        self.decided[microbatch.number] = piece.decided
        if piece.unseen:
            self.unseen[microbatch.number] = piece.unseen
        if not self._running:
            self.passes.call.piece = None

    def numbers(self) -> dict[str, float]:
        """Give what `Verdict` reads."""
        forms = digest(repr(self.results.tally.forms()))
        return {
            "unseen": bool(self.unseen),
            "looped": self._has_looped,
            "lacks": self._lacks_totals,
            "guessed": self._has_guessed,
            "forms": self.passes.layout.mesh.balance(forms, *DATA),
            **as_a_range("results", set(self.signatures.values())),
            **as_a_range("guesses", self._guesses),
            **as_a_range("branches", self._branches),
        }

    def _whole_loss(self, piece: Piece, term: Term, outcome: Outcome) -> Tensor:
        """Compute the loss from the totals. Where only their counts matter, a guess at those saves finding them."""
        parts = parts_behind([term])
        form = linear_form(term)
        guesses = None
        if form is not None and self._way.may_guess:
            if form.common is not None:  # a wrong guess then scales the whole gradient, which is put right at the end
                guesses = {part.key: self._nominal(part) for part in form.counts}
                outcome.guessed = [(divisor, guesses) for divisor in form.common]
            elif form.is_on_the_host and not self._way.observed.needs_totals:  # right if all pieces guess the same
                guesses = {part.key: guess(part, piece.wholes.share) for part in form.counts}
        self._guesses.add(hash((term.signature, *(guesses or {}).values())) % MARKS)
        if form is None:
            return evaluate(term, piece.wholes.of(parts, feeds_back=False))
        if guesses is None:
            totals = piece.wholes.of(form.counts, feeds_back=False)
        else:
            self._has_guessed = True
            totals = {part.key: part.as_its_kind(guesses[part.key]) for part in form.counts}
        for part in parts:
            if part.learns and part.key not in totals:  # the loss is linear in it, so any value has the same gradient
                totals[part.key] = part.value * (1 / piece.wholes.share)
        return evaluate(term, totals)

    def _nominal(self, part: Part) -> float:
        """Guess a count from the size of the batch. A power of two changes no rounding, and keeps fp16 in range."""
        member, factor = self._way.observed.yardsticks.get((part.key,), (0, 1))
        return 2.0 ** round(math.log2(max(self.passes.plan.extent[member], 1) * factor))

    def _expected_share(self, wholes: Wholes, count: Part) -> Any:
        if self._way.may_guess and not self._way.observed.needs_totals:
            return self._nominal(count) * wholes.share
        return None

    def _in_a_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        return self._running[self.passes.call.microbatch].run_block(block, args, kwargs)

    def _around_a_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        piece = self._running[self.passes.call.microbatch]
        if self.passes.has_backward and not piece.roles.is_compiled:
            return piece.unseen_block(block, args, kwargs)
        stance = compiler_stance("default") if piece.roles.is_compiled else NOTHING
        with stance, without_a_graph(not self.passes.has_backward and not self._way.observed.differentiates):
            return piece.unseen_block(block, args, kwargs)
