"""`compile=True`: `torch.compile` on the repeated blocks.

The compiler cannot take lazy or split weights as they are, so each block is first given plain ones. Those are copied on
write, and only a graph that is known to read them gets the state's own memory.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import (
    any_autocast_is_on,
    compiler_keeps_random_order,
    has_storage,
    inductor,
    is_copied_on_write,
    mark_dynamic,
    own_parameters,
    raw_alias,
    recompile_limit,
    saved_tensors_are_hooked,
    version,
)
from fmpt.model.blocks import Block, Delegate, find_blocks, run_block
from fmpt.model.index import ModelIndex
from fmpt.positions.arguments import Arguments
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.lazy.source import changed_in_place
from fmpt.runtime.lazy.tensor import LazyTensor, is_used_in_parts
from fmpt.runtime.scopes import patched, wrap_forward
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.layout.layout import Policy
from fmpt.step.call import current
from fmpt.step.transform import MakePolicy, RunBlock, Transform
from fmpt.transforms import Depth
from fmpt.transforms.tensor_parallel.pairs import has_only_a_pairs_forward, is_in_a_pair
from fmpt.transforms.tensor_parallel.plan import only_multiplies
from fmpt.transforms.tensor_parallel.traced import TracedPart, whole_in_and_out

# All kinds of block go through one compiled function, so torch's limit of 8 variants would soon end compiling.
_VARIANTS = 128


def compile_blocks() -> Transform:
    """Compile each repeated block. The loss scale and the rate are outside the blocks, so they never recompile."""
    importlib.import_module("torch._dynamo")  # so that trial runs can turn it off
    return Transform("compile", depth=Depth.COMPILE, layout=_layout, block=_block)


def _layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
    if index and not policy.blocks and not find_blocks(index):
        warnings.warn("compile=True found no repeated blocks in the model, so nothing is compiled.", stacklevel=2)
    return inner(index, policy)


def _block(inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
    if switches_autocast(block.module):
        return inner(block, args, kwargs)
    if isinstance(block.forward, Delegate):
        block.forward.run = _run_compiled
        return inner(block, args, kwargs)
    reseeds = drops_out_in_a_pair(block.module)
    compiled = block._replace(forward=functools.partial(_compiled(reseeds), block.forward))
    with compilable(block.name, block.module, reseeds), recompile_limit(_VARIANTS):
        return inner(compiled, args, kwargs)


def _run_compiled(part: Block, args: tuple, kwargs: dict) -> Any:
    """Make one of a delegate's runs. Their lengths differ, and a recomputation must get the graph of its first run."""
    arguments = Arguments(args, kwargs)
    for at, dim in arguments.dims.items():
        mark_dynamic(arguments.leaves[at], dim)
    return _block(run_block, part, args, kwargs)


@functools.cache
def _compiled(reseeds: bool) -> Any:
    """Compile a function that calls a block's forward.

    The compiler's own random numbers are seeded once a graph, so a block that reseeds draws with torch's kernels.
    """
    options: dict[str, Any] = {}
    if reseeds:
        options["fallback_random"] = True

    def backend(graph: Any, inputs: list[Any]) -> Any:
        return _Graph(inductor(graph, inputs, options)).run

    return torch.compile(lambda forward, /, *args, **kwargs: forward(*args, **kwargs), backend=backend)


class _Graph:
    """Compiled code, which asks for each input's address, and so has each copy-on-write weight copied.

    It is spared that once a whole call has shown that it changes no weight.
    """

    def __init__(self, code: Callable[..., Any]) -> None:
        self._code = code
        self._exposed: set[int] = set()  # the places of the inputs that it writes to, or returns a view of

    def run(self, *inputs: Any) -> Any:
        call = current.get()
        addressed = call.bound[0].runnable.addressed[call.training]
        if self not in addressed.readers:
            outputs = self._run_watched(inputs)
            addressed.on_trial.add(self)
            return outputs
        given = list(inputs)
        for at, value in enumerate(inputs):
            if at not in self._exposed and _is_plain(value) and is_copied_on_write(value):
                given[at] = _never_copied(value)
        return self._code(*given)

    def _run_watched(self, inputs: tuple) -> Any:
        versions = {}
        for at, value in enumerate(inputs):
            if _is_plain(value) and not value.is_inference():
                versions[at] = version(value)
        outputs = self._code(*inputs)
        returned = {id(output.untyped_storage()) for output in outputs if _is_plain(output)}
        for at, before in versions.items():
            if version(inputs[at]) != before or id(inputs[at].untyped_storage()) in returned:
                self._exposed.add(at)
        return outputs


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and has_storage(value)


def _never_copied(value: Tensor) -> Tensor:
    """Give a copy-on-write tensor's twin over the shared memory, through which its gradient passes."""
    twin = value.view_as(value)
    twin.data = raw_alias(value)
    return twin


@contextlib.contextmanager
def compilable(name: str, block: nn.Module, reseeds: bool) -> Iterator[None]:
    """Give a block plain tensors for parameters, and keep the layers that cannot be traced out of the graph."""
    dense = _DenseWeights()
    traced = _traced_layers(block, with_pairs=not reseeds or compiler_keeps_random_order())
    with contextlib.ExitStack() as stack:
        delegated = _leave_to_delegates(block, stack)
        for prefix, layer in block.named_modules(memo=delegated, prefix=name):
            parameters, attributes = _replacements(prefix, layer, dense, layer in traced, reseeds)
            stack.enter_context(patched(own_parameters(layer), parameters))
            stack.enter_context(patched(vars(layer), attributes))
            if layer in traced:
                if "forward" not in vars(layer):  # else it has its pair's
                    stack.callback(wrap_forward(layer, functools.partial(whole_in_and_out, layer)))
            elif attributes or switches_autocast(layer):
                stack.callback(wrap_forward(layer, _outside_the_graph()))
            if "forward" in vars(layer) and layer is not block:
                stack.enter_context(_with_forward_in_its_class(layer))
        # Under recomputation nothing is kept anyway, and our hooks would hide the recomputation's.
        if dense.lazy and not saved_tensors_are_hooked():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(dense.pack, dense.unpack))
        yield
    dense.refuse_changes()


def _leave_to_delegates(block: nn.Module, stack: contextlib.ExitStack) -> set[nn.Module]:
    """Keep the modules that another hook runs out of the graph, and have each of those runs compiled. Gives them."""
    found = set()
    for layer in block.modules():
        delegate = vars(layer).get("forward")
        if layer is block or not isinstance(delegate, Delegate):
            continue
        found.add(layer)
        if not switches_autocast(layer):
            delegate.run = _run_compiled
        stack.callback(wrap_forward(layer, _outside_the_graph()))
        stack.enter_context(_with_forward_in_its_class(layer))
    return found


class _DenseWeights:
    """The plain tensors of one call of a block.

    What autograd saves of a lazy weight is a note to fetch it again, so it is still freed after forward.
    """

    def __init__(self) -> None:
        self.lazy: dict[int, LazyTensor] = {}  # by the id of the storage of the bucket that a weight was found in
        self._made: list[tuple[str, Tensor, int]] = []

    def of(self, name: str, weight: Tensor) -> Tensor:
        """Give a parameter as a plain tensor, which must not be changed in place."""
        values = _Dense.apply(weight)
        if type(weight) is LazyTensor and not weight.source.is_resident:
            self.lazy[id(values.untyped_storage())] = weight
        self._made.append((name, values, version(values)))
        return values

    def pack(self, tensor: Tensor) -> Any:
        """Give what autograd keeps of a tensor: for a view of a lazy weight, only where to find it."""
        weight = None
        if type(tensor) is Tensor:
            weight = self.lazy.get(id(tensor.untyped_storage()))
        if weight is None or weight.dtype != tensor.dtype:
            return tensor.detach()
        return weight, tensor.shape, tensor.stride(), tensor.storage_offset()

    @staticmethod
    def unpack(saved: Any) -> Tensor:
        """Give back the tensor that `pack` was given."""
        if isinstance(saved, Tensor):
            return saved
        weight, shape, stride, offset = saved
        return weight.source.whole().as_strided(shape, stride, offset)

    def refuse_changes(self) -> None:
        """Raise if the block has changed a parameter in place.

        This also lets go of the weights, since autograd keeps this object for as long as it keeps `pack`.
        """
        made = self._made
        self._made = []
        for name, values, before in made:
            if version(values) != before:
                raise changed_in_place(name)


@keeps_none
class _Dense(torch.autograd.Function):
    """Gives a parameter's values as a plain tensor, and passes their gradient back."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        if not isinstance(weight, LazyTensor):
            return weight.data
        return weight.values().data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _replacements(
    prefix: str, layer: nn.Module, dense: _DenseWeights, is_traced: bool, reseeds: bool
) -> tuple[dict, dict]:
    """Give what takes the place of a layer's parameters, and of its attributes."""
    parameters: dict[str, Any] = {}
    attributes: dict[str, Any] = {}
    parts: dict[str, Any] = dict.fromkeys(own_parameters(layer))
    for key, weight in own_parameters(layer).items():
        if type(weight) in (nn.Parameter, LazyTensor):
            parameters[key] = dense.of(f"{prefix}.{key}", weight)
        elif isinstance(weight, LazyTensor):
            parameters[key] = None  # the compiler's scan of parameters would break on it
            attributes[key] = weight
            if is_traced and isinstance(weight, SplitWeight):
                own = dense.of(f"{prefix}.{key}", weight.local())
                parts[key] = TracedPart(own, weight.cuts, weight.grid.mesh, reseeds)
    if is_traced:
        attributes["traced_parts"] = parts
    return parameters, attributes


def _traced_layers(block: nn.Module, with_pairs: bool) -> set[nn.Module]:
    """Find the split layers that the compiler can take. It runs the others between its graphs."""
    found = set()
    for layer in block.modules():
        if layer is block or not isinstance(own_parameters(layer).get("weight"), SplitWeight):
            continue
        if not only_multiplies(layer) or is_used_in_parts(own_parameters(layer)["weight"].leaf):
            continue
        if "forward" not in vars(layer) or (with_pairs and has_only_a_pairs_forward(layer)):
            found.add(layer)
    return found


def drops_out_in_a_pair(block: nn.Module) -> bool:
    """Tell whether a block has dropout between a column layer and its row layer.

    Such a block changes its random stream on the way, so that each rank's heads get their own masks.
    """
    return any(is_in_a_pair(module) and _drops_out(module) for module in block.modules())


def _drops_out(module: nn.Module) -> bool:
    if not module.training:
        return False
    for key, rate in vars(module).items():
        if "drop" in key and isinstance(rate, float) and rate:
            return True
    return any(isinstance(child, nn.Dropout) and child.p for child in module.children())


def switches_autocast(module: nn.Module) -> bool:
    """Tell whether a module's forward turns autocast on or off.

    Such a module stays outside the graph, where its 16-bit weights are cast to fp32.
    """
    return any_autocast_is_on() and _names_autocast(type(module).forward)


@functools.lru_cache(1024)
def _names_autocast(forward: Any) -> bool:
    code = getattr(forward, "__code__", None)
    if not code:
        return False
    names = (*code.co_names, *code.co_freevars)
    return any(name in ("autocast", "maybe_autocast", "autocast_instance") for name in names)


@functools.cache
def _outside_the_graph() -> Any:
    return torch.compiler.disable(lambda forward, /, *args, **kwargs: forward(*args, **kwargs))


@contextlib.contextmanager
def _with_forward_in_its_class(layer: Any) -> Iterator[None]:
    """Have a layer's class call the forward that was set on the layer.

    The compiler knows a module's own `forward` by its identity, and so would compile each block apart.
    """
    kind: Any = type(layer)
    attributes = vars(layer)
    attributes["own_forward"] = attributes.pop("forward")
    layer.__class__ = _calling_own_forward(kind)
    try:
        yield
    finally:
        layer.__class__ = kind
        attributes["forward"] = attributes.pop("own_forward")


@functools.lru_cache(1024)
def _calling_own_forward(kind: Any) -> type:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.own_forward(*args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})
