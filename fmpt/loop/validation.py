"""The scores of a state on held-out batches, with each row counted once, or from the user's own function."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from fmpt.errors import BatchError, ConfigError, invalid, shown
from fmpt.loop.data import checksums, samplers
from fmpt.loop.data.loaders import END, one_pass, source_of
from fmpt.loop.history import Row
from fmpt.runtime import interrupts
from fmpt.runtime.batch import Microbatches, require_batches
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step.evaluation import Evaluator
from fmpt.step.shards import differing_batches
from fmpt.step.step import Step, recipe_of
from fmpt.step.transaction import StepTransaction
from fmpt.whole.summary import treats_batches_alone

_CALL = "fmpt.fit"
_NO_ROWS = Microbatches([])


def require_validation(validation: Any, mesh: Mesh) -> None:
    """Refuse a `validation` that is not None, batches, a function of the state, or a dict of those by name."""
    if validation is None:
        return
    sets = {"validation": validation}
    if isinstance(validation, Mapping):
        _require_named_sets(validation)
        sets = {f"validation[{shown(name)}]": held_out for name, held_out in validation.items()}
    for argument, held_out in sets.items():
        if _is_a_function(held_out):
            continue
        require_batches(argument, held_out)
        if isinstance(source_of(held_out), Iterator):
            raise BatchError(f"{argument} is an iterator, which can be read only once. Pass a list or a loader.")
        samplers.require_fitting_samplers(argument, held_out, mesh)


def validate(step: Step, state: State, validation: Any, args: tuple, *, shard: bool) -> Row:
    """Give the state's scores, which are equal on all ranks. With `shard`, the ranks cut each batch. Collective."""
    if not isinstance(validation, Mapping):
        return _under("validation", _scores(step, state, validation, args, shard))
    with Vote(layout_of(state).mesh.world, _CALL) as vote:
        vote.same = f"the validation sets {sorted(validation)}"
    by_name = {}
    for name in sorted(validation):  # in one order on all ranks
        try:
            by_name[name] = _scores(step, state, validation[name], args, shard)
        except Exception as error:
            error.add_note(f"This was in the validation set {shown(name)}. If the dict is one batch, write [batch].")
            raise
    row: Row = {}
    for name in validation:
        row |= _under(f"validation/{name}", by_name[name])
    return row


def _require_named_sets(sets: Mapping[Any, Any]) -> None:
    if not sets:
        raise invalid("validation", sets, "batches, a function of the state, or a dict with at least one of those")
    fields = [name for name, value in sets.items() if _is_a_field(value)]
    if fields or _are_fields_of_one_batch(list(sets.values())):
        name = (fields or list(sets))[0]
        raise BatchError(
            "validation takes a loader or a list of batches, not one batch. Write [batch]. In a dict of sets, each "
            f"value is batches or a function, which validation[{shown(name)}] does not seem to be."
        )
    for name in sets:
        if not isinstance(name, str) or not name:
            raise ConfigError(f'validation has a set named {shown(name)}. Name each with a word, such as "news".')


def _is_a_field(value: Any) -> bool:
    """Tell whether a value belongs in a batch, as a tensor, a list of texts and lists of token ids do."""
    if isinstance(value, Tensor | np.ndarray | Mapping | Number | str | None):
        return True
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if isinstance(first, list) and first:
        return all(isinstance(member, Number) for member in first)
    return isinstance(first, Number | str)


def _are_fields_of_one_batch(values: list[Any]) -> bool:
    """Tell whether these are lists with a member for each row, as a detector's images and targets are."""
    if not all(isinstance(value, list | tuple) and value for value in values) or len(set(map(len, values))) > 1:
        return False
    firsts = [value[0] for value in values]
    return any(isinstance(first, Tensor) for first in firsts) and any(isinstance(first, Mapping) for first in firsts)


def _is_a_function(held_out: Any) -> bool:
    return callable(held_out) and not hasattr(held_out, "__iter__") and not hasattr(held_out, "__getitem__")


def _under(prefix: str, scores: Row) -> Row:
    return {f"{prefix}/{key}": value for key, value in scores.items()}


def _scores(step: Step, state: State, held_out: Any, args: tuple, shard: bool) -> Row:
    if _is_a_function(held_out):
        return _of_function(held_out, state)
    mesh = layout_of(state).mesh
    with samplers.for_one_pass("validation", held_out, mesh, _CALL) as examples:
        scorer = _Scorer(step, state, held_out, args)
        if examples is not None or mesh.data_ranks == 1:
            return scorer.of_own_batches()
        if shard:
            return scorer.of_shards()
        return scorer.of_own_or_shared_batches()


def _of_function(function: Callable[[State], Any], state: State) -> Row:
    world = layout_of(state).mesh.world
    with Vote(world, _CALL):
        result = function(state)
        scores = _as_floats(result)
        if scores is None:
            raise ConfigError(
                f'validation(state) gave {shown(result)}. Return a dict of numbers, such as {{"f1": 0.9}}.'
            )
    return world.all_gather_object(scores)[0]


def _as_floats(result: Any) -> Row | None:
    if not isinstance(result, Mapping):
        return None
    try:
        return {str(key): float(value) for key, value in result.items()}
    except (TypeError, ValueError, RuntimeError):
        return None


class _NotShared(Exception):
    """The ranks' batches began alike, and then differed."""


class _Scorer:
    """Scores one loader. Its batches are the pieces of one, so the scores are those of the whole held-out set."""

    def __init__(self, step: Step, state: State, loader: Any, args: tuple) -> None:
        self._step = step
        self._state = state
        self._loader = loader
        self._args = args
        self._mesh = layout_of(state).mesh
        self._rows_read = 0  # a fingerprint

    def of_own_batches(self) -> Row:
        """Score ranks that each read their own rows."""
        return self._evaluated(self._in_step(one_pass(self._loader)))

    def of_shards(self) -> Row:
        """Score ranks that read the same batches, and each take their rows of them."""
        return self._evaluated(self._in_step(map(self._step.shard, one_pass(self._loader)), are_equally_many=True))

    def of_own_or_shared_batches(self) -> Row:
        """Score ranks that may all read the same rows, which shows only once all have been read."""
        batches = one_pass(self._loader)
        with Vote(self._mesh.world, _CALL) as vote:
            first = list(itertools.islice(batches, 1))
            vote.submit(first=checksums.of_batches(first))
        batches = itertools.chain(first, batches)
        if vote.result.agreed("first"):
            try:
                return self._evaluated(self._in_turn(batches))
            except _NotShared:
                batches = one_pass(self._loader)
        scores = self._evaluated(self._in_step(map(self._noted, batches)))
        if not self._mesh.world.all_reduce_host(rows=self._rows_read).agreed("rows"):
            return scores
        # Each rank has the same rows in an order of its own, so the first rank's are all that there are.
        return self._evaluated(self._in_step(one_pass(self._loader if self._mesh.data_rank == 0 else ())))

    def _noted(self, batch: Any) -> Any:
        self._rows_read = checksums.with_rows_of(batch, self._rows_read)
        return batch

    def _in_step(self, batches: Iterator[Any], are_equally_many: bool = False) -> Iterator[Any]:
        """Yield this rank's batches, and then empty ones for as long as another rank has any."""
        while True:
            with Vote(self._mesh.world, _CALL) as vote:
                batch = next(batches, END)
                vote.submit(has_one=batch is not END)
            if not vote.result.any("has_one"):
                return
            if are_equally_many and not vote.result.agreed("has_one"):
                raise differing_batches()
            yield _NO_ROWS if batch is END else batch

    def _in_turn(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Deal out batches that all ranks read: one to each, unless the loss would then mix them."""
        mesh = self._mesh
        while True:
            takers = mesh.data_ranks if treats_batches_alone(recipe_of(self._step)) else 1
            with Vote(mesh.world, _CALL) as vote:
                offered = list(itertools.islice(batches, takers))
                vote.submit(offered=checksums.of_batches(offered), count=len(offered))
            if not (vote.result.agreed("offered") and vote.result.agreed("count")):
                raise _NotShared
            if not offered:
                return
            yield offered[mesh.data_rank] if mesh.data_rank < len(offered) else _NO_ROWS

    def _evaluated(self, batches: Iterator[Any]) -> Row:
        evaluator = Evaluator(recipe_of(self._step), self._state, has_many_batches=True)
        for batch in batches:
            interrupts.stop_if_told()
            with interrupts.held(), StepTransaction("step.evaluate", self._state) as transaction:
                evaluator.add(transaction, batch, self._args)
        with interrupts.held(), StepTransaction("step.evaluate", self._state) as transaction:
            scores = evaluator.finish(transaction).as_dict()
        return scores if scores.pop("weight") else {}
