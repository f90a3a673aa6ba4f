"""Runs one microbatch on this stage: skips earlier stages' blocks, runs its own, and stops at a later stage's."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fmpt.sharding.layout.layout import Layout
from fmpt.transforms.pipeline.remote import Missing, RemoteTensor, arrive, arrive_as_a_weight, require_present
from fmpt.transforms.pipeline.route import BlockCall, Report, Route


class Handover(BaseException):
    """Unwinds the loss at the first block of a later stage. No `except Exception` of the model's can catch it."""


class Relay:
    """One microbatch on this stage, with what it has received and what it will send.

    `reports` tell of the earlier stages' calls of blocks, and `arrived` has the sources that came with them.
    """

    def __init__(
        self,
        route: Route,
        layout: Layout,
        weights: Mapping[str, Tensor],
        reports: list[Report],
        arrived: dict[str, Tensor],
    ) -> None:
        self.route = route
        self.layout = layout
        self.stage = layout.mesh.stage
        self.reports = list(reports)
        self.arrived = arrived
        self._ahead = deque(reports)
        self.is_between_blocks = True
        self._weights = weights
        for name in arrived.keys() & weights.keys():
            if isinstance(weights[name], RemoteTensor):
                arrive_as_a_weight(weights[name], arrived[name])
            if not self._on_this_stage(name):
                arrived[name] = weights[name]
        self.to_send = {name: tensor for name, tensor in arrived.items() if route.goes_beyond(name, self.stage)}

    def block(self, call: BlockCall) -> Any:
        """Run a block of this stage, or give an earlier one's output. At a later one, end the forward pass."""
        stage = self.layout.policy.staged[call.block.name]
        if stage > self.stage:
            raise Handover
        self.is_between_blocks = False
        if stage == self.stage:
            output = self._run(call)
        else:
            output = self._pass_over(call)
        self.is_between_blocks = True
        return output

    def end(self) -> None:
        """End the forward pass, and add the parameters that later stages need to what is sent."""
        self._require_all_passed_over()
        for name in self.route.needs:
            if name in self._weights and self._on_this_stage(name):
                self._send_if_needed(name, self._weights[name])

    def gradients(self) -> dict[str, Tensor]:
        """Take the gradients of what has arrived, after backward."""
        found = {name: tensor.grad for name, tensor in self.arrived.items() if tensor.grad is not None}
        for tensor in self.arrived.values():
            tensor.grad = None  # a weight serves the other microbatches too
        return found

    def _run(self, call: BlockCall) -> Any:
        self._require_all_passed_over()
        require_present(call.input_sources())
        for name, tensor in call.input_sources().items():
            self._send_if_needed(name, tensor)
        result = call.run(self.route.has_effects)
        self.reports.append(result.report)
        copies = {}  # for the model, whose changes and hooks the next stage will make again
        for at in result.new:
            name = call.output_source(at)
            tensor = result.leaves[at]
            if self.route.goes_beyond(name, self.stage):
                require_present(tensor)
                self.to_send[name] = tensor
                copies[id(tensor)] = tensor.clone()
        if not copies:
            return result.output
        return result.output_with(copies)

    def _pass_over(self, call: BlockCall) -> Any:
        if not self._ahead:
            raise Missing.of(f"the output of {call.name}")
        for name, tensor in call.input_sources().items():
            if name in self.arrived and isinstance(tensor, RemoteTensor):
                arrive(tensor, self.arrived[name])
        return call.pass_over(self._ahead.popleft(), self.route, self._output)

    def _output(self, name: str, shape: list[int], dtype: str, is_cpu: bool) -> Tensor:
        if name in self.arrived:
            return self.arrived[name].clone()
        device = "cpu" if is_cpu else self.layout.device
        return RemoteTensor.like(shape, getattr(torch, dtype), device, name)

    def _send_if_needed(self, name: str, tensor: Tensor) -> None:
        if self.route.goes_beyond(name, self.stage):
            with torch.enable_grad():
                self.to_send[name] = tensor.clone()

    def _on_this_stage(self, weight: str) -> bool:
        return self.layout.on_this_stage(self.layout.bucket_of(weight))

    def _require_all_passed_over(self) -> None:
        if self._ahead:
            name, _, _ = self._ahead[0]
            raise Missing.of(f"to pass over {name}")
