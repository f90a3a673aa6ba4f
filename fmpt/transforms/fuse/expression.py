"""`Expression`: any operators that work row by row on deferred logits, and the job that runs them on each chunk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fmpt.runtime.scopes import autocast
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.sweeps import Grads, Job, Places, Shared, Source

# Values in one go through an expression. On the CPU its temporaries then stay in the cache, and in malloc's heap.
_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 25}


@dataclass(frozen=True, eq=False)
class Operand:
    """A real tensor in an expression."""

    values: Tensor
    rows: Tensor | None  # which row of `values` each position takes. Without them, all take the whole tensor.


@dataclass(frozen=True, eq=False)
class Expression:
    """A function of formulas, operands, numbers and other expressions, which all have their rows in the same places.

    The function is given matrices, with the classes last. `rows` counts up, except while a rule moves them.
    """

    function: Callable[..., Any]
    args: tuple
    rows: Tensor
    axis: int
    classes: int
    dtype: torch.dtype
    learns: bool  # whether gradients were on
    autocast: torch.dtype
    has_a_softmax: bool
    moved: bool = False

    @property
    def shape(self) -> torch.Size:
        """The shape that its values would have."""
        return torch.Size([*self.rows.shape[: self.axis], self.classes, *self.rows.shape[self.axis + 1 :]])

    @property
    def needs_gradient(self) -> bool:
        """Whether a gradient would flow from it to any tensor."""
        return any(needs_gradient(leaf) for leaf in leaves_of(self, learning=True))

    def with_leaves_moved(self) -> "Expression":
        """Move the rows of all its leaves, as a rule has moved its own."""
        order = self.rows
        counting = torch.arange(order.numel(), device=order.device).view(order.shape)
        done: dict[Any, Any] = {}

        def moved(node: Any) -> Any:
            if not isinstance(node, Formula | Operand | Expression) or node.rows is None:
                return node
            if node in done:
                return done[node]
            if isinstance(node, Expression):
                done[node] = replace(node, args=tuple(map(moved, node.args)), rows=counting, axis=self.axis)
            elif isinstance(node, Formula):
                done[node] = replace(node, rows=node.rows.reshape(-1)[order], axis=self.axis, moved=True)
            else:
                done[node] = replace(node, rows=node.rows.reshape(-1)[order])
            return done[node]

        return moved(self)


def needs_gradient(leaf: Formula | Operand) -> bool:
    """Tell whether a gradient would flow from a leaf to any tensor."""
    if isinstance(leaf, Formula):
        return leaf.needs_gradient
    return leaf.values.requires_grad


def leaves_of(expression: Expression, learning: bool = False) -> list[Formula | Operand]:
    """List the distinct formulas and operands. With `learning`, leave out those that a gradient cannot reach."""
    seen: dict[Any, None] = {}

    def visit(node: Any) -> None:
        if not isinstance(node, Formula | Operand | Expression) or node in seen:
            return
        seen[node] = None
        if isinstance(node, Expression) and (node.learns or not learning):
            for arg in node.args:
                visit(arg)

    visit(expression)
    return [node for node in seen if not isinstance(node, Expression)]


def _evaluated(node: Any, known: dict[Any, Any]) -> Any:
    if not isinstance(node, Formula | Operand | Expression):
        return node
    if node not in known:
        assert isinstance(node, Expression)
        args = [_evaluated(arg, known) for arg in node.args]
        learns = node.learns and torch.is_grad_enabled()
        with torch.set_grad_enabled(learns), autocast(node.rows.device, node.autocast):
            known[node] = node.function(*args)
    return known[node]


class RowByRow(Job):
    """Runs an expression whose last function gives a list of `outputs`, each with a few numbers a row.

    Under tensor parallelism each chunk is all-gathered, and every rank runs the expression on all classes.
    """

    def __init__(self, expression: Expression, outputs: int, places: Tensor | None) -> None:
        self.expression = expression
        self.outputs = outputs
        self.sources = []
        self.operands = []
        self._formulas: dict[Formula, int] = {}  # each one's source
        self._operands: list[Operand] = []
        learning = leaves_of(expression, learning=True)
        for leaf in leaves_of(expression):
            rows = None if leaf.rows is None else leaf.rows.reshape(-1)
            if rows is not None and places is not None:
                rows = rows[places]
            if isinstance(leaf, Operand):
                self._operands.append(leaf)
                self.operands.append(leaf.values if rows is None else leaf.values[rows])
            else:
                assert rows is not None
                self._add_source(leaf, Source(Shared.of(leaf), rows, leaf.needs_gradient and leaf in learning))

    def _add_source(self, formula: Formula, source: Source) -> None:
        for at, known in enumerate(self.sources):
            if known.is_like(source):
                self.sources[at] = known._replace(learns=known.learns or source.learns)
                self._formulas[formula] = at
                return
        self._formulas[formula] = len(self.sources)
        self.sources.append(source)

    def values(self, span: slice, logits: list[Tensor]) -> list[Tensor]:
        """Give each output for a chunk."""
        found = [self._run(given, operands) for _, given, operands in self._in_parts(span, logits)]
        return list(map(torch.cat, zip(*found, strict=True)))

    def differentiate(self, places: Places, logits: list[Tensor], grads: Grads, at: int) -> None:
        """Overwrite one source's logits by their gradient."""
        classes = self.sources[at].shared.projection.head.classes
        for part, given, operands in self._in_parts(places, logits):
            (grad,) = self._gradients(given, operands, [given[at]], grads, part)
            logits[at][part] = 0 if grad is None else classes.among(grad)

    def of_operands(self, span: slice, logits: list[Tensor], grads: Grads, totals: Grads) -> None:
        """Add a chunk's share to the gradient of each operand that has one in `totals`."""
        wanted = {at: total for at, total in enumerate(totals) if total is not None}
        for part, given, operands in self._in_parts(span, logits):
            found = self._gradients(given, operands, [operands[at] for at in wanted], grads, part)
            for (at, total), grad in zip(wanted.items(), found, strict=True):
                if grad is not None and self._operands[at].rows is None:
                    total += grad
                elif grad is not None:
                    total[span][part] = grad

    def _in_parts(self, places: Places, logits: list[Tensor]) -> Iterator[tuple[slice, list[Tensor], list[Tensor]]]:
        """Yield a few rows of the chunk at a time, with the logits and the operands for those."""
        count = len(logits[0])
        whole = []
        for source, chunk in zip(self.sources, logits, strict=True):
            head = source.shared.projection.head
            whole.append(head.classes.joined(chunk) if count else chunk.new_empty(0, head.width))
        by_row = {at: self.operands[at][places] for at, leaf in enumerate(self._operands) if leaf.rows is not None}
        each = max(_AT_ONCE[logits[0].device.type] // self.expression.classes, 1)
        for start in range(0, max(count, 1), each):
            part = slice(start, start + each)
            operands = [by_row[at][part] if at in by_row else own for at, own in enumerate(self.operands)]
            yield part, [chunk[part].detach() for chunk in whole], [operand.detach() for operand in operands]

    def _run(self, logits: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        known: dict[Any, Any] = dict(zip(self._operands, operands, strict=True))
        for formula, at in self._formulas.items():
            known[formula] = formula.applied_to(logits[at] if formula.learns else logits[at].detach())
        return _evaluated(self.expression, known)

    def _gradients(
        self, logits: list[Tensor], operands: list[Tensor], wanted: list[Tensor], grads: Grads, part: slice
    ) -> Grads:
        for tensor in wanted:
            tensor.requires_grad_()
        with torch.enable_grad():
            outputs = self._run(logits, operands)
        pulled = []
        pulls = []
        for output, grad in zip(outputs, grads, strict=True):
            if grad is not None and output.requires_grad:
                pulled.append(output)
                pulls.append(grad[part])
        if not pulled:
            return [None] * len(wanted)
        return torch.autograd.grad(pulled, wanted, pulls, allow_unused=True)
