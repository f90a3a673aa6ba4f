"""Lists the modules, weights and buffers of a model, which is a module or a pytree, under their own names."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import optree
from torch import Tensor, nn

from fmpt._compat import own_buffers, own_parameters


class ParamRef(NamedTuple):
    """One place in a module that holds a weight or a buffer."""

    name: str  # within the whole model
    module: nn.Module
    key: str  # within the module
    tensor: Tensor


def dotted(prefix: str, key: str) -> str:
    """Join a module's name, which is empty for the root, to a key within it."""
    if prefix:
        return f"{prefix}.{key}"
    return key


class ModelIndex:
    """A model's parts by name. A tensor or a module that the model holds twice is listed under both names."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.roots: dict[str, nn.Module] = {}
        self.loose: dict[str, Tensor] = {}  # the leaves of a pytree
        self.modules: dict[str, nn.Module] = {}
        paths, leaves, _ = optree.tree_flatten_with_path(model, namespace="fmpt")
        for path, leaf in zip(paths, leaves, strict=True):
            name = ".".join(map(str, path))
            if isinstance(leaf, Tensor):
                self.loose[name] = leaf
            elif isinstance(leaf, nn.Module):
                self.roots[name] = leaf
                self.modules.update(leaf.named_modules(prefix=name, remove_duplicate=False))

    def weight_refs(self) -> Iterator[ParamRef]:
        """Yield each place in a module that holds a parameter."""
        return self._refs(own_parameters)

    def buffer_refs(self) -> Iterator[ParamRef]:
        """Yield each place in a module that holds a buffer."""
        return self._refs(own_buffers)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The modules' parameters and the pytree's own tensors, by name."""
        return self.loose | {ref.name: ref.tensor for ref in self.weight_refs()}

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        """The modules' buffers, by name."""
        return {ref.name: ref.tensor for ref in self.buffer_refs()}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The weights and the buffers, by name."""
        return self.weights | self.buffers

    def _refs(self, members: Callable[[nn.Module], dict[str, Any]]) -> Iterator[ParamRef]:
        for prefix, module in self.modules.items():
            for key, tensor in members(module).items():
                if tensor is not None:
                    yield ParamRef(dotted(prefix, key), module, key, tensor)
