"""Follows the loss on one piece of the batch, and does at each call what its role says.

The loss goes on seeing this piece's own values. Only where a total leaves its small function, for the rows, a buffer
or the result, does the whole batch's value take the place of this piece's.
"""

import contextlib
import functools
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fmpt._compat import (
    is_in_backward,
    is_in_force,
    is_inside_an_autograd_function,
    saved_tensors_hooks_in_force,
    without_function_mode,
)
from fmpt.model.blocks import OUTSIDE, Block
from fmpt.reductions import batch_norm, rules
from fmpt.reductions.dimensions import BY_ORDER
from fmpt.reductions.ledger import Ledger
from fmpt.reductions.reads import Read, as_operands, read_from, tensor_of
from fmpt.reductions.replay import formula_of, writes_in_place
from fmpt.reductions.roles import EVERY_TIME, SELECTIONS, Place, Role, Roles, Use
from fmpt.reductions.sites import Site, as_a_root, call_site
from fmpt.reductions.sources import OtherRanks
from fmpt.reductions.terms import How, Part, Term, evaluate, parts_behind
from fmpt.reductions.wholes import Wholes
from fmpt.runtime.metadata import name_of, reads_no_values

GATHER = "fmpt.gather"
_NOTHING_TO_DO = Role()
# A site of one of these that no trial has seen may take a new total, or let rows meet.
WATCHED = frozenset({*rules.RULES, *BY_ORDER, batch_norm.NAME, "randperm", "roll", "flip"})


class Piece(TorchFunctionMode):
    """One forward pass. `guess` gives the share that this piece is expected to have of a count's total."""

    def __init__(self, roles: Roles, wholes: Wholes, guess: Callable[[Part], Any] = lambda part: None) -> None:
        super().__init__()
        self.roles = roles
        self.wholes = wholes
        self.ledger = Ledger()
        self.unseen: set[Place] = set()  # where the loss took a path that no trial run has taken
        self.decided: dict[Place, bool] = {}  # the branches that have taken totals
        self.branches: list[bool] = []  # those that have taken this piece's own value of a term
        self.has_looped = False  # over values that its own rows have, with a total in each turn
        self.block = OUTSIDE
        self._guess = guess
        self._watched = roles.names | WATCHED
        self._visits: Counter[int] = Counter()  # by site
        self._visits_before: dict[str, list[Counter[int]]] = defaultdict(list)  # each call of a block

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # the user's own, in which nothing has a role
            return function(*args, **kwargs)
        is_watched = getattr(function, "__name__", "") in self._watched
        if not is_watched and not self.ledger.has_a_term(args, kwargs):
            return function(*args, **kwargs)
        if function is Tensor.register_hook:
            return self.ledger.register_hook(*args, **kwargs)
        if reads_no_values(function):
            return function(*args, **kwargs)
        name = name_of(function)
        result = self.call(call_site(self.block, name), name, function, self.with_tensors(name, args), kwargs)
        if name == "item" and self.block == OUTSIDE and self.ledger.term_of(args[0]):
            return self.read(args[0], result)
        return result

    def with_tensors(self, name: str, args: tuple) -> tuple:
        """Put its tensor in the place of each number that was read, where that is arithmetic and not a size."""
        if not any(isinstance(arg, Read) for arg in args):
            return args
        with self:
            return as_operands(name, args)

    def read(self, tensor: Tensor, number: Any) -> Any:
        """Give a number that `item` has read as one that is still followed."""
        own = weakref.ref(self)
        with self:
            return read_from(tensor, number, lambda: is_in_force(own()))

    def call(self, site: Site, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Make one call of a function of torch, as its role says."""
        place, role = self.visit(site, name)
        if role is None or not role.acts:
            return self._as_it_is(place, role, name, function, args, kwargs)
        if name == "__bool__":
            self.decided[place] = bool(self.whole(args[0]))
            return self.decided[place]

        leaves, structure = optree.tree_flatten((args, kwargs))
        terms = self.ledger.terms_among(leaves, place, role)
        formula = None
        if terms and role.use == Use.RECORD:
            formula = formula_of(name, function, leaves, structure, terms)
        elif terms and role.use == Use.WHOLE:
            self.ledger.forget_if_written(name, args)
            substituted = self._with_own_gradients if name == "grad" else self._with_wholes
            args, kwargs = structure.unflatten(substituted(leaves, terms))

        if formula is None and role.splits and rules.reduces(name, kwargs):
            result = self._split(place, name, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if formula is not None:
            self.ledger.record(formula, args[0] if result is None else result)
        if role.settles:
            return self._settled(name, args, result)
        return result

    def close(self) -> None:
        """Let go of this piece's graph. Its terms can still be computed from the totals."""
        self.ledger.close()
        self.wholes.fed_back.clear()

    def visit(self, site: Site, name: str) -> tuple[Place, Role | None]:
        """Count a visit to a site, and look up its role."""
        place = site.number, self._visits[site.number]
        self._visits[site.number] += 1
        if (site.number, EVERY_TIME) in self.roles.by_place:
            place = site.number, EVERY_TIME
        return place, self.roles.by_place.get(place)

    def result(self, kind: str, label: object, value: Any) -> Term | None:
        """Give the term for the loss or a value in aux, if it has one."""
        place, role = self.visit(site_of_result(kind, label), kind)
        return self.ledger.terms_among([tensor_of(value)], place, role or _NOTHING_TO_DO).get(0)

    def whole(self, value: Any) -> Any:
        """Give the whole batch's value of a tensor, which is the tensor itself unless it has a term."""
        term = self.ledger.term_of(value)
        if term is None:
            return value
        return self._with_wholes([value], {0: term})[0]

    def gathered(self, x: Tensor, across_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        """Give all pieces' rows of `x`. `across_ranks` does that where each rank has one piece."""
        place, role = self.visit(call_site(self.block, GATHER), GATHER)
        if role is None:
            self.unseen.add(place)
        if isinstance(self.wholes.source, OtherRanks):
            return across_ranks(x)
        part = Part(How.ROWS, x, hash(place))
        self.ledger.parts.setdefault(part.key, part)
        return self._totals_of([part])[part.key]

    def run_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block under this mode. A recomputation gets the places and the totals that the first run had."""
        outer = self.block
        self.block = block.name
        try:
            with self._as_at_first(block.name), self:
                return as_a_root(block.forward, *args, **kwargs)
        finally:
            self.block = outer

    def unseen_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block outside this mode, so that its operators cost nothing more and the compiler does not meet it."""
        with without_function_mode(self):
            return block.forward(*args, **kwargs)

    def run_reduction(self, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Make the call that a rule asks for."""
        return function(*args, **kwargs)

    def _settled(self, name: str, args: tuple, result: Any) -> Any:
        if not writes_in_place(name):
            return self.whole(result)
        args[0].copy_(self.whole(args[0]))
        self.ledger.forget_if_written(name, args)
        return result

    def _as_it_is(self, place: Place, role: Role | None, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Make a call on this piece's own values, and note what the host learns from it."""
        result = function(*args, **kwargs)
        has_a_term = self.ledger.has_a_term(args, kwargs)
        is_new = role is None and (has_a_term or self._may_be_a_new_total(place, name, kwargs, result))
        if is_new and not is_inside_an_autograd_function():
            self.unseen.add(place)
        if name in SELECTIONS:
            self.ledger.note_selection(place, result)
        if not has_a_term:
            return result
        if name == "__bool__":
            self.branches.append(result)
        elif type(result) in (int, float):
            self.ledger.note_read(place, args[0], result)
            self._note_if_filled(place, role, result != 0)
        self.ledger.forget_if_written(name, args)
        return result

    def _may_be_a_new_total(self, place: Place, name: str, kwargs: dict, result: Any) -> bool:
        site, _ = place
        if site in self.roles.sites:
            return self.roles.by_place.get((site, 0), _NOTHING_TO_DO).acts
        if name == batch_norm.NAME:
            return rules.reduces(name, kwargs)
        first = result[0] if isinstance(result, tuple) else result
        return name in WATCHED and (name == "randperm" or (isinstance(first, Tensor) and first.is_floating_point()))

    def _note_if_filled(self, place: Place, role: Role | None, is_filled: bool) -> None:
        if role is not None and role.was_empty and is_filled:
            self.unseen.add(place)

    def _with_wholes(self, leaves: Sequence[Any], terms: dict[int, Term]) -> list[Any]:
        totals = self._totals_of(parts_behind(terms.values()))
        found = list(leaves)
        for position, term in terms.items():
            whole = evaluate(term, totals)
            if isinstance(leaves[position], Tensor):
                whole = whole.to(leaves[position].dtype)
            found[position] = whole
        return found

    def _with_own_gradients(self, leaves: Sequence[Any], terms: dict[int, Term]) -> list[Any]:
        """Give `autograd.grad` the whole batch's values, so that this piece's rows get their gradient there."""
        parts = parts_behind(terms.values())
        with torch.no_grad():
            totals = self._totals_of(parts)
        for part in parts:
            if part.learns:
                totals[part.key] = totals[part.key] + (part.value - part.value.detach())
        return [evaluate(terms[at], totals) if at in terms else leaf for at, leaf in enumerate(leaves)]

    def _totals_of(self, parts: Sequence[Part]) -> dict[int, Any]:
        return self.wholes.of(parts, feeds_back=self.roles.depth > 0)

    def _split(self, place: Place, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        hooks = saved_tensors_hooks_in_force() if self.block == OUTSIDE else None
        # No closure: a traceback would keep its arguments alive, when a lack of memory calls for their room.
        run = functools.partial(self._run_changed, hooks, name, function, args, kwargs)
        size = max(leaf.numel() for leaf in optree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        split = rules.Split(hash(place), run, size, self._guess)
        # The user's own checkpoint will recompute the call alone, so it must not see what a rule saves besides.
        with _saving_by(hooks and (Tensor.detach, lambda saved: saved)):
            if name == batch_norm.NAME:
                split.result = batch_norm.normalised(split, self._totals_of, *args, **kwargs)
            else:
                term = rules.RULES[name](split, *args, **kwargs)
                self.ledger.remember(split.result, term)
        self._note_if_filled(place, self.roles.by_place.get(place), size > 0)
        self.has_looped |= self.roles.loops_over_values and place[1] > 0
        for part in split.parts:
            self.ledger.parts.setdefault(part.key, part)
        return split.result

    def _run_changed(
        self, hooks: Any, name: str, function: Any, args: tuple, kwargs: dict, /, *first: Tensor, **changed: Any
    ) -> Any:
        """Make a reduction's call, with other first arguments or keywords."""
        with _saving_by(hooks):
            return self.run_reduction(name, function, (*first, *args[len(first) :]), kwargs | changed)

    @contextlib.contextmanager
    def _as_at_first(self, block: str) -> Iterator[None]:
        before = self._visits_before[block]
        if not is_in_backward():
            before.append(self._visits.copy())
            yield
            return
        visits = self._visits
        fed_back = self.wholes.fed_back
        self._visits = before.pop() if len(before) > 1 else before[0].copy()
        self.wholes.fed_back = {}
        try:
            yield
        finally:
            self._visits = visits
            self.wholes.fed_back = fed_back


def site_of_result(kind: str, label: object) -> Site:
    """Give the site of the loss, of a value in aux, or of a buffer after forward."""
    return Site(zlib.crc32(f"{kind} {label}".encode()))


def _saving_by(hooks: tuple[Any, Any] | None) -> contextlib.AbstractContextManager:
    if hooks is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(*hooks)
