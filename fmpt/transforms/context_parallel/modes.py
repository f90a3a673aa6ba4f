"""The modes that take over attention and dropout: in a module that has this rank's positions, and in one with all."""

import contextlib
import copy
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import never_compiled
from fmpt.errors import ModelError
from fmpt.model.huggingface.attention_functions import takes_any_heads
from fmpt.positions.attention import Attention, OnAttention
from fmpt.positions.observer import Form
from fmpt.positions.verdicts import may_try
from fmpt.runtime import rng
from fmpt.runtime.scopes import NOTHING
from fmpt.sharding.collectives.peers import Peers
from fmpt.transforms.context_parallel.attention import attend
from fmpt.transforms.context_parallel.share import Share


class Spreading(OnAttention):
    """The mode of one run of a module. `known` is what `attend` keeps for a model."""

    def __init__(self, peers: Peers, known: dict[Hashable, bool]) -> None:
        super().__init__()
        self.peers = peers
        self.known = known
        self._draws = 0

    def now(self) -> Self:
        """Give the mode as it is, for a recomputation that starts here."""
        return copy.copy(self)

    @contextlib.contextmanager
    def own_stream(self, device: torch.device) -> Iterator[None]:
        """Draw numbers that no other rank draws. Afterwards the generators are as they were, and so alike on all."""
        shared = rng.torch_states(device)
        self._draws += 1
        rng.seed_torch(device, rng.derive(zlib.crc32(shared[0].numpy().tobytes()), self.peers.rank, self._draws))
        try:
            yield
        finally:
            rng.set_torch_states(device, shared)

    def attend_on(self, share: Share, call: Attention, has_own_keys: bool) -> Tensor:
        """Attend with this rank's queries."""
        with self.own_stream(call.query.device) if call.drops_out else NOTHING:
            result = attend(call, share, has_own_keys, self.known)
        if call.module is None and call.query.is_contiguous():  # torch lays it out like the queries
            return result.contiguous()
        return result


def move_the_stream_on() -> None:
    """Draw one number from the stream that the ranks share, so that each rank's own is a new one."""
    torch.randint(2, (), device="cpu")


class OnOwnPositions(Spreading):
    """For a module that has this rank's positions. `forms` are those of its calls of attention."""

    def __init__(self, name: str, share: Share, forms: Sequence[Form], known: dict[Hashable, bool]) -> None:
        super().__init__(share.peers, known)
        self._name = name
        self._share = share
        self._forms = forms

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.dropout and kwargs and kwargs["training"] and kwargs["p"]:
            return _drop_out(self, args, kwargs)
        return super().__torch_function__(function, types, args, kwargs)

    def attend(self, call: Attention) -> tuple[Tensor, Any]:
        """Attend over the whole row. Its trial has shown that the module does nothing with the weights."""
        if not self._forms or call.query.shape[2] != 2 * self._share.chunk:
            raise ModelError(
                f"{self._name} attends in another way than in its first call, which cp= cannot follow. Have its path "
                "depend on its arguments and attributes alone, or use tp= or zero=3 in the place of cp=."
            )
        form, *self._forms = self._forms
        options = {"mask": call.mask, **call.options}
        for name, dim in form.cut:
            options[name] = self._share.join(options[name], dim)
        call = call._replace(mask=options.pop("mask"), options=options)
        return self.attend_on(self._share, call, form.has_own_keys), None


@never_compiled
def _drop_out(mode: Spreading, args: tuple, kwargs: dict) -> Tensor:
    with mode.own_stream(args[0].device):
        return F.dropout(*args, **kwargs)


class OnWholeRow(Spreading):
    """For a module that has all positions. The ranks still share the work of its attention."""

    def attend(self, call: Attention) -> tuple[Tensor, Any]:
        """A function that gives the attention's weights runs whole, since the module may read those."""
        is_a_kernel = call.module is None or takes_any_heads(call.module)
        if not is_a_kernel or not call.is_by_head or not may_try():
            return call.run()
        length = call.query.shape[2]
        if not Share.is_worth_it(self.peers, length) or call.key.shape[2] != length:
            return call.run()
        if call.drops_out:
            move_the_stream_on()
        share = Share(self.peers, length)
        query, key, value = (share.take(operand, 2) for operand in (call.query, call.key, call.value))
        result = self.attend_on(share, call._replace(query=query, key=key, value=value), has_own_keys=True)
        return share.join(result, 2), None
