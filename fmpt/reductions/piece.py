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
from fmpt.reductions.reads import Read, read_from, tensor_of
from fmpt.reductions.replay import formula_of, writes_in_place
from fmpt.reductions.roles import CURVES, EVERY_TIME, SELECTIONS, Operand, Place, Role, Roles, Use
from fmpt.reductions.sites import Site, as_a_root, call_site
from fmpt.reductions.sources import OtherRanks
from fmpt.reductions.terms import Formula, How, Part, Term, evaluate, parts_behind
from fmpt.reductions.wholes import Wholes
from fmpt.runtime.metadata import name_of, reads_no_values

GATHER = "fmpt.gather"
_NOTHING_TO_DO = Role()
# A site of one of these that no trial has seen may take a new total, or let rows meet.
WATCHED = frozenset({*rules.RULES, *BY_ORDER, batch_norm.NAME, "randperm", "roll", "flip"})
_TAKE_A_READ = {"add", "sub", "mul", "div", "true_divide", "pow", "add_", "sub_", "mul_", "div_", "clamp", "where"}
_TAKE_A_READ |= {"lt", "le", "gt", "ge", "__rsub__", "__rdiv__", "__rtruediv__", "__idiv__", "__setitem__"}


class Piece(TorchFunctionMode):
    """One forward pass. `guess` gives the share that this piece is expected to have of a count's total."""

    def __init__(self, roles: Roles, wholes: Wholes, guess: Callable[[Part], Any] = lambda part: None) -> None:
        super().__init__()
        self.roles = roles
        self.wholes = wholes
        self.parts: dict[int, Part] = {}  # by key
        self.unseen: set[Place] = set()  # where the loss took a path that no trial run has taken
        self.decided: dict[Place, bool] = {}  # the branches that have taken totals
        self.branches: list[bool] = []  # those that have taken this piece's own value of a term
        self.has_looped = False  # over values that its own rows have, with a total in each turn
        self.block = OUTSIDE
        self._guess = guess
        self._watched = roles.names | WATCHED
        self._terms: dict[int, tuple[Tensor, Term]] = {}  # by the id of this piece's value
        self._own_values: list[Part] = []
        self._empty: set[Place] = set()  # the selections and reads that have found nothing
        self._reads: dict[Place, Term] = {}
        self._visits: Counter[int] = Counter()  # by site
        self._visits_before: dict[str, list[Counter[int]]] = defaultdict(list)  # each call of a block

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # the user's own, in which nothing has a role
            return function(*args, **kwargs)
        is_watched = getattr(function, "__name__", "") in self._watched
        if not is_watched and not (self._terms and self._has_a_term(args, kwargs)):
            return function(*args, **kwargs)
        if function is Tensor.register_hook:
            return self._register_hook(*args, **kwargs)
        if reads_no_values(function):
            return function(*args, **kwargs)
        name = name_of(function)
        result = self.call(call_site(self.block, name), name, function, self.with_tensors(name, args), kwargs)
        if name == "item" and self.block == OUTSIDE and self.term_of(args[0]):
            return self.read(args[0], result)
        return result

    def with_tensors(self, name: str, args: tuple) -> tuple:
        """Put its tensor in the place of each number that was read, where that is arithmetic and not a size."""
        if name not in _TAKE_A_READ or not args or not isinstance(args[0], Tensor):
            return args
        if not any(isinstance(arg, Read) for arg in args):
            return args
        if name == "__setitem__":
            return *args[:-1], tensor_of(args[-1])
        dtype = args[0].dtype if args[0].is_floating_point() else torch.float32
        with self:
            return tuple(self._as_an_operand(arg, dtype) if isinstance(arg, Read) else arg for arg in args)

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
        terms = self._terms_among(leaves, place, role)
        if role.use == Use.RECORD and terms:
            formula = formula_of(name, function, leaves, structure, terms)
            self._own_values += [term for term in formula.inputs if isinstance(term, Part) and term.how == How.OWN]
            result = function(*args, **kwargs)
            self._remember(args[0] if result is None else result, formula)
        elif name == "grad":
            args, kwargs = structure.unflatten(self._with_own_gradients(leaves, terms))
            result = function(*args, **kwargs)
        else:
            if role.use == Use.WHOLE and terms:
                args, kwargs = structure.unflatten(self._with_wholes(leaves, terms))
                self._forget_if_written(name, args)
            if role.splits and rules.reduces(name, kwargs):
                result = self._split(place, name, function, args, kwargs)
            else:
                result = function(*args, **kwargs)
        if role.settles:
            return self._settled(name, args, result)
        return result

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
        return self._terms_among([tensor_of(value)], place, role or _NOTHING_TO_DO).get(0)

    def whole(self, value: Any) -> Any:
        """Give the whole batch's value of a tensor, which is the tensor itself unless it has a term."""
        term = self.term_of(value)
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
        self.parts.setdefault(part.key, part)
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

    def close(self) -> None:
        """Let go of this piece's graph. Its terms can still be computed from the totals."""
        for term in self._own_values:
            term.value = term.value.detach()
        for part in self.parts.values():
            if isinstance(part.value, Tensor):
                part.value = part.value.detach()
        self._terms.clear()
        self.wholes.fed_back.clear()

    def term_of(self, value: Any) -> Term | None:
        """Give the term that a tensor is this piece's value of."""
        if id(value) in self._terms:
            return self._terms[id(value)][1]
        return None

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """Move a gradient hook from this piece's value to the term's, which is the one that backward goes through."""

        def hooked(value: Tensor) -> Tensor:
            value = value.clone()
            if value.requires_grad:
                value.register_hook(hook)
            return value

        self._remember(tensor, Formula("clone", hooked, [self._terms[id(tensor)][1]]))
        return tensor.clone().register_hook(hook)

    def _settled(self, name: str, args: tuple, result: Any) -> Any:
        if not writes_in_place(name):
            return self.whole(result)
        args[0].copy_(self.whole(args[0]))
        self._forget_if_written(name, args)
        return result

    def _has_a_term(self, args: tuple, kwargs: dict) -> bool:
        for arg in (*args, *kwargs.values()):
            if id(arg) in self._terms or isinstance(arg, Read):
                return True
            if type(arg) in (list, tuple) and not self._terms.keys().isdisjoint(map(id, arg)):
                return True
        return False

    def _as_it_is(self, place: Place, role: Role | None, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        result = function(*args, **kwargs)
        has_a_term = bool(self._terms) and self._has_a_term(args, kwargs)
        is_new = role is None and (has_a_term or self._may_be_a_new_total(place, name, kwargs, result))
        if is_new and not is_inside_an_autograd_function():
            self.unseen.add(place)
        if name in SELECTIONS and not (result[0] if isinstance(result, tuple) else result).numel():
            self._empty.add(place)
        if has_a_term:
            if name == "__bool__":
                self.branches.append(result)
            if type(result) in (int, float) and (term := self.term_of(args[0])):
                self._reads[place] = term
                self._empty.update([place] * (result == 0))
                self._note_if_filled(place, role, bool(result) and name != "item")
            self._forget_if_written(name, args)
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

    def _as_an_operand(self, read: Read, dtype: torch.dtype) -> Tensor:
        return read.tensor.to(torch.int64 if isinstance(read, int) else torch.promote_types(dtype, torch.float32))

    def _forget_if_written(self, name: str, args: tuple) -> None:
        if args and writes_in_place(name):
            self._terms.pop(id(args[0]), None)

    def _terms_among(self, leaves: Sequence[Any], place: Place, role: Role) -> dict[int, Term]:
        terms = {}
        for position, leaf in enumerate(leaves):
            if term := self.term_of(leaf):
                terms[position] = term
        for operand in role.operands:
            if operand.position >= len(leaves) or operand.position in terms:
                continue
            if term := self._grown(operand, place, leaves[operand.position]):
                terms[operand.position] = term
        return terms

    def _grown(self, operand: Operand, place: Place, value: Any) -> Term | None:
        """Make the term for an operand that grows with the rows."""
        curve, inverse = CURVES[operand.curve]
        offset = operand.offset
        if operand.read_at is None:
            own = inverse(value.clone() if isinstance(value, Tensor) else float(value)) - offset
            term = self._count(operand, place, own if isinstance(own, Tensor) else round(own, 9))
        elif operand.read_at in self._reads:
            term = Formula("detach", lambda read: read.detach().reshape(()), [self._reads[operand.read_at]])
        else:
            return None
        if offset:
            term = Formula("add", lambda total: total + offset, [term], [1, offset])
        if operand.curve != "same":
            term = Formula(operand.curve, curve, [term])
        return term

    def _count(self, operand: Operand, place: Place, own: Any) -> Term:
        """Where `max(count, 1)` has raised this piece's 0, it is the total that is to be raised."""

        def part(number: int, value: Any) -> Part:
            key = hash((place, -1, operand.position, number))
            return self.parts.setdefault(key, Part(How.SUM, value, key))

        if operand.size_of is None:
            return part(0, own)
        is_raised = operand.size_of in self._empty and own == 1
        parts = [part(0, own - is_raised), part(1, int(is_raised))]
        return Formula("at least 1", lambda total, raised: total + (total == 0) * (raised > 0), parts)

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

        def run(*first: Tensor, **changed: Any) -> Any:
            with _saving_by(hooks):
                return self.run_reduction(name, function, (*first, *args[len(first) :]), kwargs | changed)

        size = max(leaf.numel() for leaf in optree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        split = rules.Split(hash(place), run, size, self._guess)
        # The user's own checkpoint will recompute the call alone, so it must not see what a rule saves besides.
        with _saving_by(hooks and (Tensor.detach, lambda saved: saved)):
            if name == batch_norm.NAME:
                split.result = batch_norm.normalised(split, self._totals_of, *args, **kwargs)
            else:
                term = rules.RULES[name](split, *args, **kwargs)
                self._remember(split.result, term)
        self._note_if_filled(place, self.roles.by_place.get(place), size > 0)
        self.has_looped |= self.roles.loops_over_values and place[1] > 0
        for part in split.parts:
            self.parts.setdefault(part.key, part)
        return split.result

    def _remember(self, result: Any, term: Term) -> None:
        if isinstance(result, Tensor):
            self._terms[id(result)] = result, term
        elif isinstance(result, tuple | list):
            for at, member in enumerate(result):
                self._remember(member, Formula("__getitem__", functools.partial(_member, at), [term], [at]))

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


def _member(at: int, values: Sequence[Any]) -> Any:
    return values[at]


def _saving_by(hooks: tuple[Any, Any] | None) -> contextlib.AbstractContextManager:
    if hooks is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(*hooks)
