"""Finds out what a backbone does with packed rows, by running a few made-up documents through its twin.

The result depends on the architecture and on the `Form` of the call, and on no weight, batch or earlier call.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt.model.huggingface import packed as names
from fmpt.runtime import rng
from fmpt.runtime.exhaustion import is_out_of_memory
from fmpt.runtime.rows.leaves import leaves
from fmpt.runtime.rows.tokens import LONGEST, OFFSETS
from fmpt.runtime.scopes import autocast, compiler_stance
from fmpt.runtime.tf32 import without_tf32
from fmpt.sharding.comm.devices import as_current
from fmpt.transforms.packing.arguments import OF_THE_PACKED_LAYOUT, Arguments
from fmpt.transforms.packing.documents import Documents, find_documents
from fmpt.transforms.packing.routes import run_in_rows, run_packed

_LENGTHS = (5, 7, 3)  # of the documents in a row. They are odd, so that a model's own chunks lie across the borders.
_FIRST_POSITIONS = (3, 0, 1)  # where documents do not begin alike
_FIRST_ID = 4  # the ids below are often special
_MOST_IDS = 64
_OF_FP32 = 1e-3  # the error of the worst token, relative to its norm
_OF_16_BITS = 0.1  # of the median token, since rounding may send a few to other experts


class Verdict(NamedTuple):
    """What the probe has seen. A backbone that it cannot run has only a `failure`."""

    is_right_packed: bool = False
    is_right_in_rows: bool = False
    is_causal: bool = False
    failure: str = ""


@dataclass(frozen=True)
class Form:
    """All of a call that may decide how the model treats documents. It has none of the call's values."""

    parameters: tuple[str, ...]
    tokens: str
    by_token: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # with the shape of one token's value
    flags: tuple[tuple[str, Any], ...]
    borders: tuple[str, ...]
    axes: tuple[int, ...] | None  # the dimensions of the positions before the rows
    rows: int  # 1 or 2
    begin_alike: bool
    attention: str | None

    @classmethod
    def of(cls, arguments: Arguments, documents: Documents, attention: str | None) -> "Form":
        """Take the form of a call."""
        assert arguments.name_of_tokens is not None
        by_token = [(name, value.dtype, tuple(value.shape[2:])) for name, value in arguments.by_token().items()]
        flags = []
        for name, value in arguments.without_a_cache().items():
            if isinstance(value, bool | str | None) and not names.is_about_results(name):
                flags.append((name, value))
        axes = None
        if documents.positions is not None:
            axes = tuple(arguments.get(names.POSITIONS).shape[:-2])
        return cls(
            parameters=arguments.parameters,
            tokens=arguments.name_of_tokens,
            by_token=tuple(by_token),
            flags=tuple(flags),
            borders=tuple(name for name in OF_THE_PACKED_LAYOUT if arguments.get(name) is not None),
            axes=axes,
            rows=min(arguments.shape[0], 2),
            begin_alike=documents.begin_alike,
            attention=attention,
        )


def probe(make_twin: Callable[[torch.dtype], nn.Module], form: Form, device: torch.device) -> Verdict:
    """Try both routes against each document alone. It sends nothing, and leaves the random numbers as they were.

    It runs in a new thread, where none of the call's modes, hooks on saved tensors or autocast is in force.
    """
    random_states = rng.torch_states(device)
    try:
        with compiler_stance("force_eager"), without_tf32, ThreadPoolExecutor(1) as thread:
            return thread.submit(_in_a_dtype_that_works, make_twin, form, device).result()
    finally:
        rng.set_torch_states(device, random_states)


def _in_a_dtype_that_works(make_twin: Callable[[torch.dtype], nn.Module], form: Form, device: torch.device) -> Verdict:
    """Prefer fp32, which shows more. Flash attention and some mixers' kernels take only 16 bits."""
    failures: list[str] = []
    for dtype in (torch.float32, torch.bfloat16):
        with _noting(failures), as_current(device), autocast(device, dtype):
            return _Trial(make_twin(dtype), form, device, dtype).verdict()
    return Verdict(failure=failures[0])


@contextlib.contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    """Note an error and go on. A lack of memory is raised, or one rank would take another route than the rest."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        failures.append(f"{type(error).__name__}: {str(error)[:120]}")


class _Trial:
    """Made-up documents in a call of one form, and the twin's results for them."""

    def __init__(self, twin: nn.Module, form: Form, device: torch.device, dtype: torch.dtype) -> None:
        self._twin = twin
        self._form = form
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)
        self._spans = list(itertools.pairwise(itertools.accumulate(_LENGTHS, initial=0)))
        self._shape = form.rows, sum(_LENGTHS)
        self._by_token = {name: self._made_up(name, kind, shape) for name, kind, shape in form.by_token}

    def verdict(self) -> Verdict:
        """Run each document alone, and compare the routes with that."""
        alone = [self._states(self._call([at])) for at in range(len(_LENGTHS))]
        wanted = torch.cat(alone, 1)
        packed = self._call(list(range(len(_LENGTHS))))
        described = packed.values
        if self._form.axes is None:  # as by a head that keeps the positions to itself
            described = described | {names.DOCUMENT_NUMBERS: self._border(names.DOCUMENT_NUMBERS, list(_LENGTHS))}
        documents = find_documents(Arguments(described, packed.parameters))
        assert documents is not None

        is_right_packed = False
        with _noting([]):
            got = run_packed(self._forward, packed, documents)
            is_right_packed = self._agree(got, wanted) and not self._gradient_crosses(packed, documents)
        is_right_in_rows = False
        with _noting([]):
            is_right_in_rows = self._agree(run_in_rows(self._forward, packed, documents), wanted)
        return Verdict(is_right_packed, is_right_in_rows, self._is_causal(alone[1]))

    def _made_up(self, name: str, kind: torch.dtype, of_a_token: tuple[int, ...]) -> Tensor:
        shape = (*self._shape, *of_a_token)
        if kind.is_floating_point:
            return torch.randn(shape, generator=self._generator, device="cpu").to(self._device, self._dtype)
        if name != self._form.tokens:
            return torch.zeros(shape, dtype=kind, device=self._device)
        tables = [module.num_embeddings for module in self._twin.modules() if isinstance(module, nn.Embedding)]
        count = min(tables[0], _MOST_IDS) if tables else _MOST_IDS
        ids = torch.randint(min(_FIRST_ID, count // 2), count, shape, generator=self._generator, device="cpu")
        return ids.to(self._device, kind)

    def _call(self, chosen: list[int]) -> Arguments:
        """Make the arguments for rows that hold the `chosen` documents, which follow each other."""
        form = self._form
        start, _ = self._spans[chosen[0]]
        _, stop = self._spans[chosen[-1]]
        values = dict(form.flags)
        for name, value in self._by_token.items():
            values[name] = value[:, start:stop].clone()
        if form.axes is not None:
            positions: list[int] = []
            for at in chosen:
                first = 0 if form.begin_alike else _FIRST_POSITIONS[at]
                positions += range(first, first + _LENGTHS[at])
            values[names.POSITIONS] = torch.tensor(positions, device=self._device).repeat(*form.axes, form.rows, 1)
        for name in form.borders:
            if len(chosen) > 1 or name in form.parameters:  # a mixer may lack the kernel that they call for
                values[name] = self._border(name, [_LENGTHS[at] for at in chosen])
        return Arguments(values, form.parameters)

    def _border(self, name: str, lengths: list[int]) -> Any:
        as_tensor = functools.partial(torch.tensor, dtype=torch.int32, device=self._device)
        of_all_rows = lengths * self._form.rows
        if name in LONGEST:
            return max(lengths)
        if name in OFFSETS:
            return as_tensor(list(itertools.accumulate(of_all_rows, initial=0)))
        if name == names.PLACES_IN_THE_CACHE:
            return torch.arange(sum(lengths), device=self._device)
        numbers = as_tensor(range(len(of_all_rows))).repeat_interleave(as_tensor(of_all_rows))
        return numbers.view(self._form.rows, -1)

    def _forward(self, **values: Any) -> Tensor:
        """Give the last values for each token that any module returns. The backbone may return only a loss."""
        shape = values[self._form.tokens].shape[:2]
        found: list[Tensor] = []

        def note(module: nn.Module, args: tuple, result: Any) -> None:
            for _, leaf in leaves(result):
                if _is_by_token(leaf, shape):
                    found[:] = [leaf]
                    break

        with _after_each(list(self._twin.modules()), note):
            self._twin(**values)
        return found[0].flatten(2).float()

    def _states(self, arguments: Arguments) -> Tensor:
        states = self._forward(**arguments.values)
        if not states.isfinite().all():
            raise ArithmeticError("the made-up weights give results that are not finite")
        return states

    def _agree(self, got: Tensor, wanted: Tensor) -> bool:
        errors = (got - wanted).norm(dim=2) / wanted.norm(dim=2).mean()
        if self._dtype == torch.float32:
            return bool(errors.max() < _OF_FP32)
        _, end_of_the_first = self._spans[0]
        return bool(errors[:, end_of_the_first:].median() < _OF_16_BITS)

    def _gradient_crosses(self, packed: Arguments, documents: Documents) -> bool:
        """Tell whether the middle document depends on another. That gradient is exactly 0 if not, in any dtype."""
        sources = []

        def follow(module: nn.Module | None, args: tuple, result: Tensor) -> Tensor:
            if not _is_by_token(result, self._shape):
                return result
            sources.append(torch.zeros_like(result, requires_grad=True))
            return result + sources[-1]

        values = dict(packed.values)
        values[self._form.tokens] = follow(None, (), packed.tokens)
        tables = [module for module in self._twin.modules() if isinstance(module, nn.Embedding)]
        with _after_each(tables, follow):
            states = run_packed(self._forward, Arguments(values, packed.parameters), documents)
        if not sources:
            return False
        start, stop = self._spans[1]
        own = states[-1, start:stop]
        seed = torch.randn(own.shape, generator=self._generator, device="cpu").to(self._device)
        for gradient in torch.autograd.grad(own, sources, seed, materialize_grads=True):
            if gradient[:-1].any() or gradient[-1, :start].any() or gradient[-1, stop:].any():
                return True
        return False

    def _is_causal(self, of_the_middle: Tensor) -> bool:
        """Tell whether a document's first token is blind to a change in the rest."""
        call = self._call([1])
        call.tokens[:, 1:] = call.tokens[:, :1].clone()
        changed = self._states(call)
        error = (changed - of_the_middle)[:, 0].norm() / of_the_middle[:, 0].norm()
        return bool(error < (_OF_FP32 if self._dtype == torch.float32 else _OF_16_BITS))


def _is_by_token(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 2 and value.shape[:2] == shape


@contextlib.contextmanager
def _after_each(modules: list[Any], hook: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield
