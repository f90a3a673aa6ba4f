"""A reference model or a teacher as a frozen state, laid out like the model that is trained beside it."""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from fmpt.attached.attached import Attached, attach
from fmpt.attached.optimizers.groups import parameters_of
from fmpt.errors import ConfigError
from fmpt.model.huggingface import adapters
from fmpt.model.index import ModelIndex
from fmpt.pretrained.adapters import Adapted
from fmpt.sharding.layout.layout import Policy
from fmpt.state import State, layout_of, template_of
from fmpt.step.transform import MakePolicy, Transform
from fmpt.transforms.quantize import quantize

_OF_THE_POLICY = {"clip", "compact", "offload", "budget"}  # whose calls the last one bounds


class Frozen:
    """Freezes `model`, attaches it with the `keywords` of `policy`, and binds it in each call of that. Collective."""

    def __init__(self, model: nn.Module, policy: Attached, keywords: dict[str, Any]) -> None:
        keywords = {key: value for key, value in keywords.items() if key not in _OF_THE_POLICY}
        if keywords.get("quantize"):
            keywords["quantize"] = _quantized_like(policy.state, keywords["quantize"])
        self._policy = policy
        self._asking = [weight for weight in model.parameters() if weight.requires_grad]
        try:
            self.attached = attach(model.requires_grad_(False), **keywords)
        except BaseException:
            self._thaw()
            raise
        policy.frozen.append(self.attached)
        self._hook = register_optimizer_step_pre_hook(self._refuse_to_train)

    def release(self) -> None:
        """Put the policy and the model's flags back as they were, once the model has been detached."""
        self._hook.remove()
        self._policy.frozen.remove(self.attached)
        self._thaw()

    def _refuse_to_train(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """A frozen state gets no gradients, so the step would leave it as it is in silence."""
        holder = self.attached.holder
        stepped = [weight for weight in parameters_of(optimizer) if id(weight) in holder.names]
        asking = set(map(id, self._asking)) if stepped else set()
        if any(weight.requires_grad or id(weight) in asking for weight in stepped):
            raise ConfigError(
                f"This {type(optimizer).__name__} steps a {type(holder.model).__name__} that was prepared with "
                "evaluation_mode=True, which fmpt holds frozen. To train it, prepare it without that."
            )

    def _thaw(self) -> None:
        for weight in self._asking:
            weight.requires_grad_(True)


def _quantized_like(state: State, keyword: str | Transform) -> Transform:
    """Quantise all layers but those that `state` holds as they are, so that a copy of its model gives its results."""
    transform = keyword if isinstance(keyword, Transform) else quantize(keyword)
    choose = transform.layout
    assert choose is not None
    exact = _not_quantized(state)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        def without_the_exact(index: ModelIndex | None, policy: Policy) -> Policy:
            kinds = {}
            for name, kind in policy.quantized.items():
                if index and (name, index.weights[name].shape) not in exact:
                    kinds[name] = kind
            return inner(index, replace(policy, quantized=kinds))

        return choose(without_the_exact, index, policy)

    return replace(transform, layout=layout, init=None)  # whose check is for a model in which nothing is frozen


def _not_quantized(state: State) -> set[tuple[str, Any]]:
    """Give the name and the shape of each such weight, and also the name that it has without an adapter."""
    layout = layout_of(state)
    template = template_of(state)
    own_names = {name: name for name in layout.named}
    if adapters.is_adapted(template.index.model):
        own_names |= Adapted(template).names
    found = set()
    for name, own in own_names.items():
        weight = layout.named.get(own)
        if weight is not None and not layout.buckets[weight.bucket].codec:
            found.add((name, template.index.weights[own].shape))
    return found
