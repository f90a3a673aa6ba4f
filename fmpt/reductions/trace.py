"""A trial run: records every call that a loss makes, with where its operands came from and a sketch of its result."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fmpt._compat import has_storage, is_inside_an_autograd_function, view_base, without_function_mode
from fmpt.model.blocks import OUTSIDE, Block
from fmpt.reductions import batch_norm, rules
from fmpt.reductions.dimensions import dimensions_of
from fmpt.reductions.dry import stand_in_for
from fmpt.reductions.piece import GATHER, Piece, site_of_result
from fmpt.reductions.reads import tensor_of
from fmpt.reductions.replay import writes_in_place
from fmpt.reductions.roles import Place, Role, Roles
from fmpt.reductions.sites import Site, call_site
from fmpt.reductions.terms import How, Part, Term
from fmpt.reductions.wholes import Wholes, guess
from fmpt.runtime.metadata import GRADIENT_HOOKS, name_of, operands, reads_no_values

FUNCTION = "an autograd Function"
_MEASURES = {"__len__", "shape", "size", "numel", "nelement"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_SPLITS = Role(splits=True)
_KEPT_WHOLE = 1 << 16  # values of a tensor, where positions are compared


class Input(NamedTuple):
    """A tensor or a number among the arguments of a call."""

    position: int
    source: "Event | None"
    shape: tuple[int, ...] | None  # None for a number
    is_float: bool
    is_read: bool  # and does not only lend its form
    is_weight: bool
    value: float | None  # if it has just one

    @property
    def size(self) -> int:
        """How many values it has."""
        return torch.Size(self.shape or ()).numel()


class Sketch(NamedTuple):
    """What adds up over rows that have nothing to do with each other."""

    sums: Tensor  # over all dimensions but the last
    norm: Tensor


@dataclass(eq=False)
class Event:
    """One call in a trial run."""

    site: Site
    name: str
    block: str
    inputs: list[Input] = field(default_factory=list)
    visit: int = 0  # how often its site was reached before
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the tensors that it gave
    is_float: bool = False
    learns: bool = False
    of_weights: bool = False
    reduces: bool = False  # there is a rule for it
    writes_a_buffer: bool = False
    is_measured: bool = False  # the size of its result, or of one made from that, has been asked for
    is_fp32: bool = False
    dimensions: Collection[int] = ()  # of its first input, along which it works
    bounds: str = ""  # of an index
    value: float | None = None  # of a result that is one number
    sketch: Sketch | None = None
    by_position: Tensor | None = None
    hidden_sources: list["Event"] = field(default_factory=list)  # of its inputs, before one of our Functions

    @property
    def place(self) -> Place:
        """Where it was made."""
        return self.site.number, self.visit

    @property
    def where(self) -> str:
        """Name the call for a user."""
        return f"{self.name.strip('_')}{self.site.line}"


class Trace(Piece):
    """Runs a loss without dropout, and keeps its `events`.

    Results at `nudged` sites, which would be nearly 0, get a part of their input added. Otherwise rows that meet after
    such a site, as DPO's do at its start, would show no sign of that. `gathered` has the results of `fmpt.gather`,
    which all runs that are compared share.
    """

    def __init__(
        self,
        roles: Roles,
        wholes: Wholes,
        share: float,
        gathered: dict[Place, Tensor],
        nudged: Collection[int] = (),
        keeps_positions: bool = False,
    ) -> None:
        super().__init__(roles, wholes)
        self.events: list[Event] = []
        self.by_site: dict[int, list[Event]] = {}
        self.has_gradient_hooks = False
        self.counts_rows = False  # in backward, as an embedding can
        self.has_dropout = False  # which would have drawn
        self.has_a_generator = False  # of the user's own
        self.to_decide: Mapping[Place, bool] = {}  # branches to take as a real run did
        self._generators: dict[torch.Generator, torch.Generator] = {}
        self.of_the_batch: set[int] = set()  # the keys of the parts that no weight affects
        self.stand_ins: dict[str, int] = {}  # by block
        self._share = share  # of the whole batch's rows
        self._gathered = gathered
        self._nudged = nudged
        self._keeps_positions = keeps_positions
        self._makers: dict[int, tuple[weakref.ref, Event]] = {}  # by the id of a tensor
        self._hidden_sources = WeakTensorKeyDictionary()
        self._buffers: dict[int, Event | None] = {}  # the last write, by the id of a buffer's storage
        self._storages: list[Any] = []

    @property
    def loss(self) -> float:
        """The value of the loss, or 0 if it is not one number."""
        (value,) = [event.inputs[0].value for event in self.events if event.name == "loss"]
        return value or 0.0

    def begin(self, batch: Iterable[Any], buffers: Mapping[str, Tensor]) -> None:
        """Note the leaves of the batch, and the model's buffers."""
        event = self._event(site_of_result("batch", ""), "batch")
        for leaf in batch:
            if isinstance(leaf, Tensor) and leaf.ndim:
                self._makers[id(leaf)] = weakref.ref(leaf), event
        self._storages = [buffer.untyped_storage() for buffer in buffers.values() if _is_plain(buffer)]
        self._buffers = dict.fromkeys(map(id, self._storages))

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        self.has_gradient_hooks |= name in GRADIENT_HOOKS
        args = self.with_tensors(name, args)
        if name in _MEASURES:
            _note_measured(self._maker_of(args[0]))
        if reads_no_values(function) and name != "__set__":
            return function(*args, **kwargs)
        self.has_dropout |= _would_draw(name, args, kwargs)
        if name in _DROPOUTS or name == "poisson":  # whose count of draws depends on its values
            return args[0]
        args, kwargs = _without_dropout(name, args, kwargs)
        if kwargs.get("generator") is not None:
            kwargs = kwargs | {"generator": self._copy_of(kwargs["generator"])}
        site = call_site(self.block, name)
        event = self._event(site, name, args, kwargs, operands(function, args, kwargs) or args[1:])
        event.reduces = rules.reduces(name, kwargs)
        event.dimensions, event.bounds = dimensions_of(name, args, kwargs)
        self.counts_rows |= bool(kwargs.get("scale_grad_by_freq"))
        known = len(self.ledger.parts)
        result = self.call(site, name, function, args, kwargs)
        if len(self.ledger.parts) > known:
            self._note_parts(event, list(self.ledger.parts.values())[known:])
        if "empty" in name and _is_plain(result):  # so that what is never written is alike in all runs
            result.detach().zero_()
        if site.number in self._nudged:
            result = _nudged(result, args)
        self._note(event, result, args)
        if name == "__bool__":
            return self.to_decide.get((site.number, event.visit), result)
        if name == "item" and self.block == OUTSIDE and _is_plain(args[0]):  # it may turn out to be of a total
            return self.read(args[0], result)
        return result

    def through_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record a library's autograd Function as one call, since its gradient need not follow what it does."""
        with without_function_mode(self):
            event = self._event(call_site(self.block, FUNCTION), FUNCTION, args, kwargs)
            result = apply(*args, **kwargs)
            self._note(event, result, ())
        return result

    def through_our_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note what its results come from. No call shows that for a collective, or for logits that are put off."""
        sources: list[Event] = []
        for tensor in optree.tree_leaves(args):
            if isinstance(tensor, Tensor):
                sources += filter(None, [self._maker_of(tensor), *self._hidden_sources.get(tensor, ())])
        result = apply(*args, **kwargs)
        for output in _tensors_in(result):
            self._hidden_sources[output] = sources
        return result

    def run_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Also note what could stand for the block's output."""
        output = super().run_block(block, args, kwargs)
        with without_function_mode(self):
            self.stand_ins[block.name] = self.stand_ins.get(block.name) or stand_in_for(output, args)
        return output

    def visit(self, site: Site, name: str) -> tuple[Place, Role | None]:
        """Split torch's losses and BatchNorm from the first run on. A lone row has no statistics in torch."""
        place, role = super().visit(site, name)
        if role is None and (name in rules.LOSSES or name == batch_norm.NAME):
            return place, _SPLITS
        return place, role

    def result(self, kind: str, label: object, value: Any) -> Term | None:
        """Record a result."""
        value = tensor_of(value)
        event = self._event(site_of_result(kind, label), kind, (value,))
        event.shapes = [tuple(getattr(value, "shape", ()))]
        event.is_float = True
        if kind != "buffer" and _is_plain(value):
            event.sketch = _sketch(value.float())
        return super().result(kind, label, value)

    def gathered(self, x: Tensor, across_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        """Give rows that stand for the whole batch's, and are the same in every run."""
        event = self._event(call_site(self.block, GATHER), GATHER, (x,))
        place = event.site.number, event.visit
        if place not in self._gathered:
            self._gathered[place] = guess(Part(How.ROWS, x), self._share)
        result = self._gathered[place].clone().requires_grad_(x.requires_grad).clone()
        self._note(event, result, ())
        return result

    def has_made(self, tensor: Tensor) -> bool:
        """Tell whether a call in this run has made the tensor."""
        reference, _ = self._makers.get(id(tensor), (None, None))
        return reference is not None and reference() is tensor

    def _copy_of(self, generator: torch.Generator) -> torch.Generator:
        """Give all runs the same numbers, and leave the user's generator as it is."""
        self.has_a_generator = True
        return self._generators.setdefault(generator, generator.clone_state())

    def _event(
        self, site: Site, name: str, args: tuple = (), kwargs: dict | None = None, read: Iterable[Any] | None = None
    ) -> Event:
        event = Event(site, name, self.block)
        leaves = optree.tree_leaves((args, kwargs or {}))
        are_read = set(map(id, leaves if read is None else read))
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                source = self._maker_of(leaf)
                is_weight = isinstance(leaf, nn.Parameter)
                form = tuple(leaf.shape), leaf.is_floating_point(), id(leaf) in are_read
                event.inputs.append(Input(position, source, *form, is_weight, _only_value(leaf)))
                hidden = self._hidden_sources.get(leaf, ())
                event.hidden_sources += hidden
                is_of_weights = is_weight or any(each and each.of_weights for each in (source, *hidden))
                event.of_weights |= id(leaf) in are_read and is_of_weights
            elif isinstance(leaf, Real) and not isinstance(leaf, bool):
                event.inputs.append(
                    Input(position, None, None, not isinstance(leaf, Integral), True, False, float(leaf))
                )
        visits = self.by_site.setdefault(site.number, [])
        event.visit = len(visits)
        visits.append(event)
        self.events.append(event)
        return event

    def _note(self, event: Event, result: Any, args: tuple) -> None:
        outputs = _tensors_in(result)
        if args and isinstance(args[0], Tensor) and writes_in_place(event.name):
            outputs = [args[0]]
            self._note_write(event, args[0])
        for output in outputs:
            self._makers[id(output)] = weakref.ref(output), event
            event.shapes.append(tuple(output.shape))
        if not outputs:
            if isinstance(result, int | float) and not isinstance(result, bool):
                event.value = result
            return
        first = outputs[0]
        event.value = _only_value(first)
        event.is_float = first.is_floating_point()
        event.is_fp32 = event.is_float and first.itemsize >= 4
        event.learns = first.requires_grad or is_inside_an_autograd_function()
        if event.is_float and event.of_weights and _is_plain(first):
            self._draw(event, first)

    def _note_parts(self, event: Event, parts: list[Part]) -> None:
        others = event.inputs[1:] if event.name in rules.LOSSES else event.inputs
        has_weights = any(
            each.is_read and (each.is_weight or (each.source and each.source.of_weights)) for each in others
        )
        for part in parts:
            is_a_count = event.name not in rules.LOSSES or part.is_a_count
            if self.block == OUTSIDE and (not isinstance(part.value, Tensor) or (is_a_count and not has_weights)):
                self.of_the_batch.add(part.key)

    def _note_write(self, event: Event, target: Tensor) -> None:
        if not _is_plain(target):
            return
        if (base := view_base(target)) is not None:
            self._makers[id(base)] = weakref.ref(base), event
        if id(target.untyped_storage()) in self._buffers:
            self._buffers[id(target.untyped_storage())] = event
            event.writes_a_buffer = True

    def _draw(self, event: Event, values: Tensor) -> None:
        if self._keeps_positions:
            if self.block == OUTSIDE:
                event.by_position = _by_position(values.detach())
            return
        term = self.ledger.term_of(values)
        if event.name in rules.LOSSES and term is not None:  # a mean of counts that differ does not add up
            total = term.inputs[0] if term.inputs else term
            assert isinstance(total, Part)
            values = total.value
        if self.block == OUTSIDE or view_base(values) is None or event.name == "linear":
            event.sketch = _sketch(values)

    def _maker_of(self, tensor: Tensor) -> Event | None:
        if self._buffers and _is_plain(tensor) and self._buffers.get(id(tensor.untyped_storage())):
            return self._buffers[id(tensor.untyped_storage())]
        reference, event = self._makers.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor:
            return None
        return event


def _note_measured(maker: Event | None) -> None:
    waiting = [maker]
    while waiting:
        event = waiting.pop()
        if event is not None and not event.is_measured and any(event.shapes):  # a total has no size of its rows
            event.is_measured = True
            waiting += [each.source for each in event.inputs]


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and has_storage(value) and not value.is_nested and not value.is_meta


def _only_value(tensor: Tensor) -> float | None:
    if _is_plain(tensor) and tensor.numel() == 1 and not tensor.is_complex():
        return float(tensor.detach())
    return None


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return [tensor for member in result if not isinstance(member, int | float) for tensor in _tensors_in(member)]
    return []


def _sketch(values: Tensor) -> Sketch:
    values = torch.atleast_2d(values.detach())
    dtype = torch.promote_types(values.dtype, torch.float32)
    sums = values.sum(list(range(values.ndim - 1)), dtype=dtype)
    return Sketch(sums, torch.linalg.vector_norm(values, dtype=dtype))


def _by_position(values: Tensor) -> Tensor:
    if values.numel() <= _KEPT_WHOLE:
        return values.float().clone()
    return values[..., :16].float().clone()


def _would_draw(name: str, args: tuple, kwargs: dict) -> bool:
    """Tell whether a call is one that draws random numbers outside a trace, and none inside."""
    if name in _DROPOUTS:
        given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
        return bool(given.get("p", 0.5) and given.get("training", given.get("train", True)))
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(kwargs.get("training", True) and args[10])
    if name == "rrelu":
        return bool(kwargs.get("training"))
    return name == "poisson"


def _without_dropout(name: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if name in ("multi_head_attention_forward", "rrelu"):
        return args, kwargs | {"training": False}
    if name != "scaled_dot_product_attention":
        return args, kwargs
    if len(args) > 4:
        return (*args[:4], 0.0, *args[5:]), kwargs
    return args, kwargs | {"dropout_p": 0.0}


def _nudged(result: Any, args: tuple) -> Any:
    for arg in args:
        if _is_plain(result) and _is_plain(arg) and arg.shape[:-1] == result.shape[:-1] and arg.numel():
            if arg.shape != result.shape:
                arg = arg[..., :1]
            return result + arg.to(result.dtype) / 2
    return result
