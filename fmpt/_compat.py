"""Every private or version-dependent name of torch that fmpt uses, and why."""

import contextlib
import copy
import functools
import logging
import operator
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode  # `plan` traces with it
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor  # what the compiler traces with
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import _engine_run_backward
from torch.utils import _pytree as pytree  # libraries register their output classes with it
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

# Collectives

# The methods of `ProcessGroup` behind `torch.distributed`'s functions. Versions differ in which they have.
_COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to_?all)|reduce|gather|scatter|broadcast|barrier)")
COLLECTIVES = [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name)]
POINT_TO_POINT = ["send", "recv", "recv_anysource"]


def all_gather(whole: Tensor, mine: Tensor, group: Any) -> Any:
    """Start an all-gather. torch 2.13 renamed this collective and the next, and warns of the old names."""
    start = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return start(whole, mine, group=group, async_op=True)


def reduce_scatter(mine: Tensor, whole: Tensor, group: Any) -> Any:
    """Start a reduce-scatter."""
    start = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return start(mine, whole, group=group, async_op=True)


def default_group_timeout(device: torch.device) -> timedelta:
    """Give the timeout of `init_process_group`. A new group does not inherit it, and no public call reads it."""
    return dist.distributed_c10d._get_default_group()._get_backend(device).options._timeout


def default_store() -> Any:
    """Give the key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def abort_together(groups: Sequence[Any]) -> None:
    """Abort NCCL groups within one ncclGroupStart and ncclGroupEnd. One by one, each may wait for the next."""
    backend = groups[0]._get_backend(torch.device("cuda"))
    with contextlib.ExitStack() as stack:
        if hasattr(backend, "_group_start"):
            backend._group_start()
            stack.callback(backend._group_end)
        for group in groups:
            stack.callback(group.abort)


def abort_process_groups() -> None:
    """Abort all process groups. Unlike `destroy_process_group`, this does not wait for the other ranks."""
    dist.distributed_c10d._abort_process_group()


# Optimizers

_OPTIMIZERS_OWN = "_optimizer_", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured", "_opt_called"


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell LR schedulers that `step` was called, as their own wrapper of it does. Otherwise they warn."""
    vars(optimizer)["_opt_called"] = True


def is_an_optimizers_bookkeeping(attribute: str) -> bool:
    """Tell whether torch keeps this attribute on an optimizer for hooks, profiles or warnings."""
    return attribute.startswith(_OPTIMIZERS_OWN)


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether hooks can be registered, as they cannot on a wrapper that leaves `Optimizer.__init__` out."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def step_without_hooks(kind: type[torch.optim.Optimizer]) -> Callable[..., Any]:
    """Give a class's `step` as it was written. torch wraps it in the step hooks when the first instance is made."""
    step: Any = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


# Data loaders


def forget_workers(loader: object) -> None:
    """Have a `DataLoader` with persistent workers start new ones for its next pass."""
    if getattr(loader, "persistent_workers", False) and getattr(loader, "_initial_iter_for_state_dict", False) is False:
        stop_workers(vars(loader).get("_iterator"))
        vars(loader)["_iterator"] = None


def stop_workers(batches: object) -> None:
    """End the processes behind a `DataLoader`'s iterator now, and not when the last traceback lets go of it."""
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()


def around_fetches(loader: Any, scope: Callable[[], AbstractContextManager]) -> dict[str, Any]:
    """Give attributes with which a `DataLoader` without workers loads each batch in `scope`. Its sampler is outside."""
    make_iterator = loader._get_iterator

    def get_iterator() -> Any:
        iterator = make_iterator()
        fetcher = iterator._dataset_fetcher
        fetch = fetcher.fetch

        def fetch_in_scope(indices: Any) -> Any:
            with scope():
                return fetch(indices)

        fetcher.fetch = fetch_in_scope
        return iterator

    return {"_get_iterator": get_iterator}


def without_iterator(loader: Any) -> Any:
    """Copy a `DataLoader`, but not the iterator that it keeps."""
    fresh = copy.copy(loader)
    vars(fresh).update(_iterator=None, _initial_iter_for_state_dict=False)
    return fresh


def batches_by_worker(state: Any, workers: int, is_a_stream: bool) -> list[int] | None:
    """Count the batches that each worker has served, by the `state_dict` of torchdata's loader.

    Gives None if they have not taken turns throughout, because a stream has ended in one.
    """
    if not isinstance(state, Mapping) or "_snapshot" not in state:
        return None
    snapshot = state["_snapshot"]
    served = snapshot["_snapshot_step"]
    if is_a_stream:
        of_workers = [each for each in snapshot["_worker_snapshots"].values() if each]
        fetchers = [each["fetcher_state"] for each in of_workers]
        own_states = [each["dataset_state"] for each in of_workers] + [each["dataset_iter_state"] for each in fetchers]
        if all(each is None for each in own_states):  # torchdata reads such a stream again from its beginning
            return [0] * workers
        has_one_ended = any(each["fetcher_ended"] for each in fetchers)
        if has_one_ended or snapshot["_last_yielded_worker_id"] != (served - 1) % workers:
            return None
    return [len(range(worker, served, workers)) for worker in range(workers)]


def watch_loader_workers() -> None:
    """Have torch install its handler for SIGCHLD now. It does so once, with the first loader that has workers."""
    torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()


# Modules. The public iterators drop duplicates and entries of None, and cannot be written through.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Give the dict in which a module keeps its own parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Give the dict in which a module keeps its own buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Give the dict in which a module keeps its children."""
    return module._modules


@contextlib.contextmanager
def wrapping_call(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send `module(...)`, with its hooks, through `wrapper(call, *args, **kwargs)`. Copies of it are left alone."""
    earlier = module._compiled_call_impl
    module._compiled_call_impl = functools.partial(wrapper, call_with_hooks(module))
    try:
        yield
    finally:
        module._compiled_call_impl = earlier


NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"  # a module's attribute
RNN_WEIGHT_LISTS = {"_flat_weights", "_flat_weight_refs"}  # the attributes that a recurrent layer renews as it runs


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Tell whether a module's buffer is part of its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    """List a module's forward pre-hooks."""
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[tuple[Any, bool]]:
    """List a module's forward hooks, each with whether it takes the keyword arguments too."""
    return [(hook, key in module._forward_hooks_with_kwargs) for key, hook in module._forward_hooks.items()]


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Give the dicts in which a module keeps its forward pre-hooks and its forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a module has any forward or backward hook."""
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def has_global_hooks() -> bool:
    """Tell whether any hook is registered for all modules."""
    return nn.modules.module._has_any_global_hook()


def has_backward_hooks(module: nn.Module) -> bool:
    """Tell whether a module has any hook that sees its inputs' or outputs' gradients."""
    return bool(module._backward_pre_hooks or module._backward_hooks)


def has_gradient_hooks(weight: Tensor) -> bool:
    """Tell whether `register_hook` has added a hook to a weight."""
    return bool(weight._backward_hooks)


def gradient_hooks(weight: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """List the hooks that `register_hook` has added to a weight."""
    return list((weight._backward_hooks or {}).values())


# Where it is not None, `module(...)` calls this attribute, around the module's hooks. No copy of a module has it.
CALL_IN_ITS_PLACE = "_compiled_call_impl"


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """Give what `nn.Module.__call__` would call."""
    return module._compiled_call_impl or module._call_impl


def accumulation_hooks(weight: Tensor) -> int:
    """Count the hooks that `register_post_accumulate_grad_hook` has added."""
    return len(weight._post_accumulate_grad_hooks or ())


def own_initialisers(module: nn.Module) -> list[Callable[[], object]]:
    """List a module's initialisers. Some of torch's layers, such as attention, keep theirs under a private name."""
    return [getattr(module, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)]


BatchNorm = nn.modules.batchnorm._BatchNorm
NormWithStatistics = nn.modules.batchnorm._NormBase  # batch and instance norms of any dimension

# Tensors

version: Callable[[Tensor], int] = operator.attrgetter("_version")  # how often it was changed in place
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# Above 1 while an autograd graph or a view holds the tensor.
use_count = Tensor._use_count  # type: ignore[attr-defined]
storage_address = torch._C._data_address  # type: ignore[attr-defined]
is_copied_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
is_zero_tensor = Tensor._is_zerotensor  # zeros with no memory, which autograd gives for a constant's derivative
foreach_copy = torch._foreach_copy_  # one launch for many small tensors
foreach_add = torch._foreach_add_
_cloning = threading.Lock()


def copy_on_write(tensor: Tensor) -> Tensor:
    """Make a copy that shares the memory until either is written, by any means, or is asked for `data_ptr()`."""
    with _cloning:  # the first clone of a storage changes it, without the GIL
        try:
            return torch._lazy_clone(tensor)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # memory that torch did not allocate, such as NumPy's
            return tensor.clone()


def is_inside_a_transform(tensor: Tensor) -> bool:
    """Tell whether a tensor was made inside `torch.func.vmap`, `grad` or the like, and means nothing outside."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


any_transform_is_on = torch._C._are_functorch_transforms_active


def has_storage(tensor: Tensor) -> bool:
    """Tell whether a tensor is dense and has a storage to ask for."""
    return tensor.layout == torch.strided and not is_inside_a_transform(tensor)


def read_address(tensor: Tensor) -> int:
    """Give `data_ptr()` for a kernel that only reads, which therefore need not copy memory that is shared."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def raw_alias(tensor: Tensor) -> Tensor:
    """Make a tensor's twin over the same memory, which is never copied on write nor keeps it alive."""
    span = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch._C._construct_storage_from_data_pointer(read_address(tensor), tensor.device, span * tensor.itemsize)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def storage_users(storage: torch.UntypedStorage) -> int:
    """Count the tensors over a storage, and its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def new_parameter(values: Tensor, requires_grad: bool) -> Tensor:
    """Make `nn.Parameter(values)` with a version counter of its own, where views of one bucket would share theirs."""
    return Tensor._make_subclass(nn.Parameter, values.data, requires_grad)


# Tensor subclasses and modes

make_wrapper_subclass = Tensor._make_wrapper_subclass
forbid_address = torch._C._set_throw_on_mutable_data_ptr  # C++ then raises, where it would read from null
ADDRESS_WAS_FORBIDDEN = "Cannot access data pointer of Tensor", "data pointer on an invalid python storage"
set_memory = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]  # `tensor.data = ...`, whatever a subclass says
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
outside_function_modes = torch._C.DisableTorchFunction


function_modes = torch.overrides._get_current_function_mode_stack  # of this thread, the outermost first


def innermost_function_mode() -> Any:
    """Give the `TorchFunctionMode` that was entered last, or None."""
    return torch.overrides._get_current_function_mode()


@contextlib.contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Take a `TorchFunctionMode` off the stack for a while, if it is on it. Those above it stay."""
    stack = torch.overrides._get_current_function_mode_stack()
    if mode not in stack:
        yield
        return
    above = stack[stack.index(mode) + 1 :]
    _replace_innermost_modes(len(above) + 1, above)
    try:
        yield
    finally:
        _replace_innermost_modes(len(above), [mode, *above])


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Take every `TorchFunctionMode` off the stack for a while. Subclasses of tensor are still asked."""
    stack = torch.overrides._get_current_function_mode_stack()
    _replace_innermost_modes(len(stack), [])
    try:
        yield
    finally:
        _replace_innermost_modes(0, stack)


def become(tensor: Tensor, other: Tensor) -> bool:
    """Turn this very object into `other`, for all code that holds it. Nothing else may hold `other`.

    Gives False if torch refuses, as it does while the profiler has a weak reference to either.
    """
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:
        return False
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    return True


@contextlib.contextmanager
def with_function_modes(modes: list[Any]) -> Iterator[None]:
    """Have these be the only `TorchFunctionMode`s for a while."""
    stack = function_modes()
    _replace_innermost_modes(len(stack), modes)
    try:
        yield
    finally:
        _replace_innermost_modes(len(modes), stack)


def is_in_force(mode: Any) -> bool:
    """Tell whether a `TorchFunctionMode` is on this thread's stack."""
    return mode in torch.overrides._get_current_function_mode_stack()


def _replace_innermost_modes(count: int, modes: list[Any]) -> None:
    for _ in range(count):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_fake(tensor: Tensor) -> bool:
    """Tell whether a tensor is a `FakeTensor`, which has a shape and no values."""
    return isinstance(tensor, FakeTensor)


without_fake_tensors = unset_fake_temporarily


def is_faking() -> bool:
    """Tell whether a `FakeTensorMode` is in force."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Keep fake tensors from logging each error that they raise."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a subclass."""
    vars(tensor)["_is_param"] = True


@functools.cache
def is_pure_view(op: Any) -> bool:
    """Tell whether an operator always gives a view. Composites such as `reshape` are marked so, but may copy."""
    return op.is_view and not is_composite(op) and op is not torch.ops.aten.view.dtype


@functools.cache
def written_arguments(op: Any) -> list[tuple[int, str]]:
    """Give the position and the name of each argument that an operator changes."""
    return [(at, argument.name) for at, argument in enumerate(op._schema.arguments) if argument.is_write]


def is_composite(op: Any) -> bool:
    """Tell whether an operator is made of others."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def allow_foreach(kind: type[Tensor]) -> None:
    """Have `clip_grad_norm_` and its like give a subclass's tensors to `_foreach` operators, and not one by one."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)


_libraries: list[Any] = []  # their kernels last as long as they do


def before_sharing_memory(hook: Callable[[Tensor, Tensor], None]) -> None:
    """Call `hook(target, source)` in each `target.data = source` that has a subclass with `__torch_dispatch__` in it.

    torch asks neither tensor, and would give `target` a wrapper's null address. It does ask the dispatcher whether
    the two are compatible, and only such subclasses have the key that the hook is on.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    key = torch._C.DispatchKey.PythonTLSSnapshot

    def kernel(keys: Any, target: Tensor, source: Tensor) -> bool:
        hook(target, source)
        with outside_function_modes():
            return pass_through(op, key, keys, (target, source), {})

    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl(op, kernel, key.name, with_keyset=True)


def schema_of(op: Any) -> Any:
    """Give the schema of an operator that a dispatch mode sees. A higher-order one has none."""
    return getattr(op, "_schema", None)


class QuietDispatchMode(TorchDispatchMode):
    """A mode that works under torch.compile, and does not import it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tell torch that it may compile under this mode, which then does not see inside the compiled code."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports the compiler, which takes seconds


# Autograd and the compiler

profiler_is_on = torch.autograd._profiler_enabled
any_autocast_is_on = torch._C._is_any_autocast_enabled
next_node_number = torch.autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Give the number of an autograd node, which counts up as nodes are made."""
    return node._sequence_nr()


def set_node_number(node: Any, number: int) -> None:
    """Give an autograd node the place in backward of one that was made at another time."""
    node._set_sequence_nr(number)


def running_node_number() -> int | None:
    """Give the number of the node that backward is running, if it runs one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def function_of(node: Any) -> type | None:
    """Give the autograd Function that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def strided_offset(node: Any) -> int | None:
    """Give the `storage_offset` that was passed to `as_strided`, if that is what made the node."""
    if node.name() == "AsStridedBackward0":
        return node._saved_storage_offset
    return None


def is_the_compilers_autocast(autocast: object) -> bool:
    """Tell whether an autocast scope is the one that torch.compile enters for a traced region."""
    return type(autocast).__name__ == "_UnmanagedAutocast"


def backward(roots: tuple[Tensor, ...], seeds: tuple[Tensor, ...]) -> None:
    """Run `torch.autograd.backward` without its checks of shapes, which import sympy and cost a small layer's time."""
    if set(map(type, roots)) == {Tensor}:
        _engine_run_backward(roots, seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        torch.autograd.backward(roots, seeds)


def gradients(roots: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Run `torch.autograd.grad`, unseen by `wrapping_differentiation`. It keeps the graph, and allows unused inputs."""
    return torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(seeds), True, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )


@contextlib.contextmanager
def wrapping_differentiation(wrapper: Callable[[Callable[[], tuple], Sequence[Any]], tuple]) -> Iterator[None]:
    """Send each `torch.autograd.grad`, by whatever name that was imported, through `wrapper(run, inputs)`."""
    namespace = vars(torch.autograd)
    plain = namespace["_engine_run_backward"]

    def run(*args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(plain, *args, **kwargs), args[4])

    namespace["_engine_run_backward"] = run
    try:
        yield
    finally:
        namespace["_engine_run_backward"] = plain


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd on inside a custom operator, which torch runs below it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def is_accumulated_into(node: Any) -> bool | None:
    """Tell whether the running backward adds to the `.grad` of a leaf's `node`. None if it returns that gradient."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which is all that torch says of an input of `torch.autograd.grad`
        return None


def after_this_backward(callback: Callable[[], None]) -> None:
    """Have the backward that is running call `callback` at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_inside_an_autograd_function() -> bool:
    """Tell whether the `forward` of one is running, as under a reentrant checkpoint. `no_grad` leaves this flag on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def direct_apply(function: Any) -> Callable[..., Any]:
    """Give an autograd Function's `apply` without torch's Python in front, which serves only `torch.func`."""
    return super(_SingleLevelFunction, function).apply


@contextlib.contextmanager
def wrapping_function_apply(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send each `Function.apply` through `wrapper(function, plain, args, kwargs)`, also one that was bound earlier."""

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function, direct_apply(function), args, kwargs)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


@contextlib.contextmanager
def wrapping_recomputations(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Have each `torch.utils.checkpoint`, reentrant or not, recompute with what `wrap` gives before its first run."""
    plain_init = _CheckpointFrame.__init__
    plain_forward = vars(CheckpointFunction)["forward"]

    def init(frame: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        plain_init(frame, wrap(recompute), *args, **kwargs)

    def forward(ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
        recompute = wrap(run)
        outputs = plain_forward(ctx, run, *args)
        ctx.run_function = recompute
        return outputs

    _CheckpointFrame.__init__ = init  # type: ignore[method-assign, assignment]
    CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        _CheckpointFrame.__init__ = plain_init  # type: ignore[method-assign]
        CheckpointFunction.forward = plain_forward  # type: ignore[method-assign]


def forward_mode_is_on() -> bool:
    """Tell whether a level of forward-mode differentiation is open."""
    return torch.autograd.forward_ad._current_level >= 0


def saved_tensors_are_hooked() -> bool:
    """Tell whether `saved_tensors_hooks` are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensors_hooks_in_force() -> tuple[Any, Any] | None:
    """Give the `pack` and `unpack` of the innermost `saved_tensors_hooks`, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_in_a_checkpoint() -> bool:
    """Tell whether what is saved for backward goes to a `torch.utils.checkpoint` that is not reentrant."""
    pack, _ = saved_tensors_hooks_in_force() or (None, None)
    return getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")


def is_in_backward() -> bool:
    """Tell whether autograd's engine is running in this thread, as during a recomputation."""
    return torch._C._current_graph_task_id() != -1


def renumber_node(node: Any, number: int) -> None:
    """Have backward run a node as if it had this `node_number`. It runs the highest first."""
    node._set_sequence_nr(number)


backward_number = torch._C._current_graph_task_id  # tells one run of autograd's engine from another


def recompile_limit(at_least: int) -> AbstractContextManager:
    """Let torch.compile make `at_least` so many variants of a function, within a scope."""
    return torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, at_least))


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Have torch.compile make its first graph for any size of this dimension, unless the code needs a fixed one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def inductor(graph: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compile a graph as the default backend of `torch.compile` does."""
    from torch import _inductor

    return _inductor.compile(graph, list(inputs), options)


def is_a_compiled_call(code: CodeType) -> bool:
    """Tell whether a frame of this code is the one through which a result of `torch.compile` is entered."""
    return code.co_name == "compile_wrapper"


@contextlib.contextmanager
def before_compiled_calls(hook: Callable[[list[Any]], None]) -> Iterator[None]:
    """Give `hook` the leaves of the arguments of each result of `torch.compile`, before its guards see them."""
    frames = torch._dynamo.eval_frame
    plain = frames._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        caller = sys._getframe(1)
        if is_a_compiled_call(caller.f_code):
            hook(pytree.tree_leaves((caller.f_locals.get("args"), caller.f_locals.get("kwargs"))))
        return plain(callback)

    frames._callback_from_stance = callback_from_stance
    try:
        yield
    finally:
        frames._callback_from_stance = plain


def compiler_is_loaded() -> bool:
    """Tell whether anything can have been compiled. Loading the compiler takes seconds."""
    return "torch._dynamo" in sys.modules


def is_in_a_compiled_call() -> bool:
    """Tell whether `torch.compile` would take the next frame, as it does between the graphs of a compiled function."""
    return compiler_is_loaded() and bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a script's `torch.compile` out of `function`, without loading the compiler for that."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if compiler_is_loaded():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def compiler_keeps_random_order() -> bool:
    """Tell whether random operators run in the program's order under `fallback_random`, as in torch 2.13."""
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


# The CPU's units

GROUPED_PRODUCTS = {torch._grouped_mm, torch.nn.functional.grouped_mm}  # the second calls the first
FOREACH_NORM = torch.ops.aten._foreach_norm.Scalar
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def onednn_accepts(dtype: torch.dtype) -> bool:
    """Tell whether oneDNN takes this 16-bit dtype on this CPU."""
    name = "_is_mkldnn_fp16_supported" if dtype == torch.float16 else "_is_mkldnn_bf16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, name)())


def has_avx512_without_bf16() -> bool:
    """Tell whether this CPU has AVX-512 but not its bf16 instructions."""
    return torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()


# The dispatcher

AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
BEFORE_THE_DEVICE = torch._C.DispatchKey.BackendSelect  # every call has this key, just above its device's
# What `scaled_dot_product_attention` chooses from. Each takes query, key and value first, and has a `dropout_p`.
FUSED_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]


def aten_operator(name: str) -> Any:
    """Find an operator by a name such as "add.Tensor"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def argument_of(op: Any, args: tuple, name: str) -> Any:
    """Give the value of an operator's positional argument. The dispatcher leaves out those that have their defaults."""
    at, argument = next(each for each in enumerate(op._schema.arguments) if each[1].name == name)
    if at < len(args):
        return args[at]
    return argument.default_value


def is_for_shapes_alone(keys: Any) -> bool:
    """Tell whether a call with these dispatch keys is of meta tensors, or of fake ones."""
    return keys.has(torch._C.DispatchKey.Meta) or is_faking()


def has_kernel(name: str, key: Any) -> bool:
    """Tell whether an aten operator has a kernel on the dispatch `key`."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def without_key(key: Any) -> AbstractContextManager:
    """Skip the kernels of a dispatch `key`, within a scope."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def pass_through(op: Any, key: Any, keys: Any, args: tuple, kwargs: dict) -> Any:
    """Do, from a kernel on `key`, what would have happened without that kernel."""
    if not torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher):
        return op.redispatch(keys.remove(key), *args, **kwargs)
    # The compiler's dispatcher would come back to the same kernel for ever.
    if is_composite(op):
        return op.decompose(*args, **kwargs)
    with without_key(key):
        return op(*args, **kwargs)


class TemporaryKernels:
    """Python kernels for aten operators, registered while any thread is inside this scope.

    `torch.library.Library` does the same at several times the cost, which a step would pay each time. The dispatcher
    is not safe against removing a kernel that another thread is calling. So kernels report each thread that reaches
    them from outside, and stay registered for as long as such a thread lives.
    """

    def __init__(self, key: Any, kernels: Mapping[str, Callable[..., Any]]) -> None:
        self._key = key
        self._kernels = kernels
        self._lock = threading.Lock()
        self._users = 0
        self._library: Any = None
        self._outsiders: set[threading.Thread] = set()
        self._retired: deque[list[Any]] = deque(maxlen=64)

    def note_outsider(self) -> None:
        """Keep the kernels for as long as this thread lives, which has reached one from outside the scope."""
        self._outsiders.add(threading.current_thread())

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._library is None:
                self._library = torch._C._dispatch_library("IMPL", "aten", "")
                for name, kernel in self._kernels.items():
                    self._library.impl(name, self._key, kernel, True)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            others = self._outsiders - {threading.current_thread()}
            if self._users or any(thread.is_alive() for thread in others):
                return
            if threading.active_count() > 1:  # one may have just entered a kernel, which must outlive that
                find = torch._C._dispatch_get_computed_kernel_for_dispatch_key
                self._retired.append([find(f"aten::{name}", self._key) for name in self._kernels])
            self._outsiders -= others
            self._library.reset()
            self._library = None
