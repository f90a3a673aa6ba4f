"""A grammar of scripts whose hooks touch weights, gradients and the optimizer, and how each front end runs one.

A script's `repr` makes it again. `run(script, None)` is the stock front end, and `run(script, keywords)` is fmpt.
"""

import collections
import copy
import functools
import logging
import math
import random
import tempfile
from typing import NamedTuple

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

from fmpt.integrations.lightning import FmptStrategy
from fmpt.integrations.transformers import with_fmpt
from tests.ranks import rank, world

ROWS = 4  # of one batch, over all ranks
X = torch.randn(5 * ROWS, 6, generator=torch.Generator().manual_seed(0))


class Touch(NamedTuple):
    hook: str
    times: str  # which of the hook's calls
    how: str
    weights: str


class Script(NamedTuple):
    front_end: str
    optimizer: str
    start: str
    accumulation: int
    clipping: str
    overrides: tuple[str, ...]
    touches: tuple[Touch, ...]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.middle, self.head = nn.Linear(6, 20), nn.Linear(20, 13), nn.Linear(13, 3)

    def forward(self, x, labels=None):
        outputs = self.head(self.middle(self.body(x).tanh()).tanh())
        return {"loss": F.mse_loss(outputs, x[:, :3].sin() + 0.5), "outputs": outputs}


class Run:
    """What the touches of one run share."""

    def __init__(self, script):
        torch.manual_seed(0)
        self.script, self.model = script, Network()
        self.model.body.requires_grad_(script.start == "all trained")
        self.optimizers = lambda: []  # the front end knows them
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.kept, self.read = collections.Counter(), {}, []

    def new_optimizer(self, *parts):
        if not parts:
            parts = [self.model.middle, self.model.head]
            parts += [] if self.script.start == "body left out" else [self.model.body]
        groups = [{"params": list(part.parameters())} for part in parts]
        return OPTIMIZERS[self.script.optimizer](groups)

    def at(self, hook):
        self.calls[hook] += 1
        for touch in self.script.touches:
            if touch.hook == hook and TIMES[touch.times](self.calls[hook]):
                weights = WEIGHTS[touch.weights](self.model)
                self.read.append(as_lists(TOUCHES[touch.how](self, weights)))

    def noise(self, like):
        return torch.randn(like.shape, generator=self.generator)

    def earlier(self, key, value):
        """Give what was passed the last time, or at first `value`."""
        earlier = self.kept.get(key, value)
        self.kept[key] = value
        return earlier

    def result(self, **more):
        found = {"read": self.read, "calls": dict(self.calls), "weights": dict(self.model.state_dict()), **more}
        return as_lists(found)


def as_lists(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_lists, value))
    return value


# Optimizers. Each `eps` is large, or rounding would decide the direction of the smallest gradients' updates.


class Layerwise(torch.optim.Optimizer):
    def __init__(self, groups, lr=0.02):
        super().__init__(groups, {"lr": lr, "weight_decay": 0})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in with_grads(group["params"]):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)
                weight -= group["lr"] * group.get("boost", 1) * mean * weight.norm() / (mean.norm() + 0.01)
        return loss


class ClampingAdam(torch.optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data.clamp_(-0.2, 0.2)
        return loss


OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.1),
    "nesterov": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.8, nesterov=True, weight_decay=0.05),
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01, eps=1e-3, weight_decay=0.1),
    "amsgrad": lambda groups: torch.optim.Adam(groups, 0.01, eps=1e-3, amsgrad=True),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, 0.003, eps=1e-3, momentum=0.5),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, 0.02, eps=1e-3),
    "nadam": lambda groups: torch.optim.NAdam(groups, 0.01, eps=1e-3),
    "own class": Layerwise,
    "subclass": lambda groups: ClampingAdam(groups, 0.01, eps=1e-3),
}

# Touches. Each takes the run and some weights, and gives what it has read.


def with_grads(weights):
    return [weight for weight in weights if weight.grad is not None]


def reads(read, among=list):
    return lambda run, weights: [read(weight) for weight in among(weights)]


def changes(change, among=list):
    def touch(run, weights):
        with torch.no_grad():
            for weight in among(weights):
                change(run, weight)

    return touch


def changes_optimizers(change):
    def touch(run, weights):
        for optimizer in run.optimizers():
            change(run, optimizer, weights)

    return touch


def moments(optimizer, weights):
    entries = [optimizer.state[weight] for weight in weights if weight in optimizer.state]
    return [value for entry in entries for key, value in sorted(entry.items()) if value.ndim]


def swap(run, weight):
    other = run.kept.setdefault(("swap", id(weight)), nn.Parameter(run.noise(weight) / 4))
    other.data, weight.data = weight.data, other.data


def average(run, weights):
    if "average" not in run.kept:
        run.kept["average"] = torch.optim.swa_utils.AveragedModel(run.model)
    run.kept["average"].update_parameters(run.model)
    return run.kept["average"].module.head.weight


def rewind(run, weights):
    run.model.load_state_dict(run.earlier("rewind", copy.deepcopy(run.model.state_dict())))


def shrink_through_the_state_dict(run, weights):
    for values in run.model.state_dict().values():
        values.mul_(0.95)


def probe(run, weights):
    with torch.no_grad():
        return run.model(X[:2])["outputs"]


def own_backward(run, weights):
    with torch.enable_grad():
        run.model(X[:2])["loss"].backward()


def hook_gradient(run, weight):
    if weight.requires_grad:
        weight.register_hook(lambda grad: grad * 0.8)


def set_in_groups(key, change):
    def set_it(run, optimizer, weights):
        for group in optimizer.param_groups:
            group[key] = change(group.get(key, 1))

    return changes_optimizers(set_it)


def forget(run, optimizer, weights):
    for weight in weights:
        optimizer.state.pop(weight, None)


def replace_moments(run, optimizer, weights):
    for weight in weights:
        entry = optimizer.state.get(weight, {})
        entry.update({key: value * 0.5 for key, value in entry.items() if value.ndim})


def reload(run, optimizer, weights):
    optimizer.load_state_dict(run.earlier(("reload", id(optimizer)), copy.deepcopy(optimizer.state_dict())))


def add_the_body(run, weights):
    run.model.body.requires_grad_(True)
    held = [weight for each in run.optimizers() for group in each.param_groups for weight in group["params"]]
    if not any(weight is run.model.body.weight for weight in held):
        first = run.optimizers()[0]
        first.add_param_group({"params": list(run.model.body.parameters()), "lr": 0.02})


def hook_steps(run, optimizer, weights):
    optimizer.register_step_pre_hook(lambda *_: TOUCHES["scale gradients"](run, weights))
    optimizer.register_step_post_hook(lambda *_: run.read.append(as_lists([each.norm() for each in weights])))


TOUCHES = {
    "weights' norms": reads(lambda weight: weight.norm()),
    "weights' statistics": reads(lambda weight: [weight.data.mean(), weight.detach().cpu().numpy().max().item()]),
    "weights' rows": reads(lambda weight: weight[1]),
    "state_dict": lambda run, weights: {name: values.sum() for name, values in run.model.state_dict().items()},
    "kept state_dict": lambda run, weights: run.kept.setdefault("state_dict", run.model.state_dict())["head.weight"],
    "kept data": lambda run, weights: run.earlier("data", weights[0].data),
    "average": average,
    "probe": probe,
    "shrink": changes(lambda run, weight: weight.data.mul_(0.9)),
    "clamp": changes(lambda run, weight: weight.clamp_(-0.2, 0.25)),
    "prune": changes(lambda run, weight: weight.data[:2].zero_()),
    "perturb": changes(lambda run, weight: weight.add_(run.noise(weight), alpha=0.02)),
    "initialise": changes(lambda run, weight: nn.init.uniform_(weight, -0.3, 0.3, generator=run.generator)),
    "assign": changes(lambda run, weight: setattr(weight, "data", weight.data * 0.9 + 0.01)),
    "swap": changes(swap),
    "lend": changes(lambda run, weight: setattr(weight, "data", run.kept.setdefault(id(weight), weight.clone()).data)),
    "rewind": rewind,
    "shrink through the state_dict": shrink_through_the_state_dict,
    "freeze or thaw": changes(lambda run, weight: weight.requires_grad_(not weight.requires_grad)),
    "add the body": add_the_body,
    "which have gradients": reads(lambda weight: weight.grad is not None),
    "gradients' norms": reads(lambda weight: [weight.grad.norm(), weight.grad.data.norm(1)], with_grads),
    "gradients' statistics": reads(lambda weight: [weight.grad.abs().max(), (weight.grad * weight).sum()], with_grads),
    "kept gradients": lambda run, weights: run.earlier("gradients", [weight.grad for weight in weights]),
    "clip by norm": lambda run, weights: nn.utils.clip_grad_norm_(weights, 0.1),
    "clip by the largest": lambda run, weights: nn.utils.clip_grad_norm_(weights, 0.02, math.inf, foreach=False),
    "clip by value": changes(lambda run, weight: nn.utils.clip_grad_value_(weight, 0.01), with_grads),
    "scale gradients": changes(lambda run, weight: weight.grad.mul_(0.5), with_grads),
    "decay": changes(lambda run, weight: weight.grad.add_(weight, alpha=0.1), with_grads),
    "centre gradients": changes(lambda run, weight: weight.grad.sub_(weight.grad.mean(-1, True)), with_grads),
    "mask rows": changes(lambda run, weight: weight.grad.__setitem__(slice(2), 0), with_grads),
    "mask": changes(lambda run, weight: setattr(weight, "grad", weight.grad * (run.noise(weight) > 0)), with_grads),
    "make up gradients": changes(lambda run, weight: setattr(weight, "grad", run.noise(weight) / 20)),
    "drop gradients": changes(lambda run, weight: setattr(weight, "grad", None)),
    "zero gradients": lambda run, weights: run.model.zero_grad(set_to_none=False),
    "hook gradients": changes(hook_gradient),
    "own backward": own_backward,
    "moments": lambda run, weights: [moments(each, weights) for each in run.optimizers()],
    "optimizer's state_dict": lambda run, weights: [each.state_dict()["state"] for each in run.optimizers()],
    "rates": lambda run, weights: [group["lr"] for each in run.optimizers() for group in each.param_groups],
    "lower the rate": set_in_groups("lr", lambda lr: lr * 0.7),
    "set the decay": set_in_groups("weight_decay", lambda decay: 0 if decay else 0.2),
    "own key": set_in_groups("boost", lambda boost: boost * 0.8),
    "reset moments": changes_optimizers(lambda run, each, weights: [m.zero_() for m in moments(each, weights)]),
    "reset rows": changes_optimizers(lambda run, each, weights: [m[:2].zero_() for m in moments(each, weights)]),
    "replace moments": changes_optimizers(replace_moments),
    "forget moments": changes_optimizers(forget),
    "clear the state": changes_optimizers(lambda run, optimizer, weights: optimizer.state.clear()),
    "reload": changes_optimizers(reload),
    "hook steps": changes_optimizers(hook_steps),
    "own step": changes_optimizers(lambda run, optimizer, weights: optimizer.step()),
    "optimizer's zero_grad": changes_optimizers(lambda run, optimizer, weights: optimizer.zero_grad()),
}
WEIGHTS = {
    "all": lambda model: list(model.parameters()),
    "body": lambda model: list(model.body.parameters()),
    "one matrix": lambda model: [model.middle.weight],
    "biases": lambda model: [model.body.bias, model.middle.bias],
}
TIMES = {
    "each": lambda call: True,
    "first": lambda call: call == 1,
    "second": lambda call: call == 2,
    "even": lambda call: call % 2 == 0,
}
STARTS = "all trained", "all trained", "body frozen", "body left out"
CLIPPING = {"none": None, "norm": 0.2, "value": 0.02}

# Lightning

LIGHTNING_HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_batch_end", "on_validation_end"),
]


class Automatic(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model

    def configure_optimizers(self):
        optimizer = self.run.new_optimizer()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def loss(self, batch):
        self.run.at("before forward")
        return self.model(batch.chunk(world())[rank()])["loss"] + penalty(self.run)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch):
        self.run.at("in validation")
        self.run.read.append(self.model(batch)["loss"].item())


def penalty(run):
    if "penalty" in run.script.overrides:
        return 0.01 * sum(weight.square().sum() for weight in run.model.parameters())
    return 0


class Manual(Automatic):
    def __init__(self, run):
        super().__init__(run)
        self.automatic_optimization = False

    def configure_optimizers(self):
        if "two optimizers" in self.run.script.overrides:
            return self.run.new_optimizer(self.model.middle, self.model.body), self.run.new_optimizer(self.model.head)
        return self.run.new_optimizer()

    def training_step(self, batch, batch_idx):
        script, optimizers = self.run.script, self.optimizers()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            if "toggle" in script.overrides:
                self.toggle_optimizer(optimizer)
            backward = functools.partial(self.backward_of, batch)
            if (batch_idx + 1) % script.accumulation:
                backward()
            else:
                self.update(optimizer, backward)
            if "toggle" in script.overrides:
                self.untoggle_optimizer(optimizer)

    def backward_of(self, batch):
        loss = self.loss(batch) / self.run.script.accumulation
        self.manual_backward(loss)
        self.run.at("after backward")
        return loss

    def update(self, optimizer, backward):
        script = self.run.script
        if "closure" in script.overrides:
            optimizer.step(closure=backward)
        else:
            backward()
            if CLIPPING[script.clipping]:
                self.clip_gradients(optimizer, CLIPPING[script.clipping], script.clipping)
            optimizer.step()
        self.run.at("after step")
        optimizer.zero_grad()


def step_every_other(self, epoch, batch_idx, optimizer, optimizer_closure):
    self.run.calls["optimizer_step"] += 1
    if self.run.calls["optimizer_step"] % 2:
        optimizer_closure()
    else:
        optimizer.step(closure=optimizer_closure)


def clip_and_warm_up(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer_closure()
    nn.utils.clip_grad_norm_(self.parameters(), 0.15)
    optimizer.param_groups[0]["lr"] = 0.002 * (self.global_step + 1)
    optimizer.step()


def backward_twice(self, loss):
    (loss / 4).backward(retain_graph=True)
    loss.backward()


def clip_the_head(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
    self.run.read.append(nn.utils.clip_grad_norm_(self.model.head.parameters(), 0.1, 1).item())


def start_afresh(self):
    self.trainer.optimizers = [self.run.new_optimizer()]


LIGHTNING_METHODS = {
    "step every other": {"optimizer_step": step_every_other},
    "clip and warm up": {"optimizer_step": clip_and_warm_up},
    "backward twice": {"backward": backward_twice},
    "clip the head": {"configure_gradient_clipping": clip_the_head},
    "keep zeros": {"optimizer_zero_grad": lambda self, epoch, batch_idx, optimizer: optimizer.zero_grad(False)},
    "new optimizer": {"on_train_epoch_start": start_afresh},
}


class Started(LightningEnvironment):
    """The test's ranks, which have a process group already."""

    creates_processes_externally = True

    def local_rank(self):
        return rank()


def under_lightning(run, keywords, folder):
    script = run.script
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"max_epochs": 2, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    options |= {"accelerator": "cpu", "devices": world(), "plugins": [Started()] if world() > 1 else []}
    if script.front_end == "automatic":
        options["accumulate_grad_batches"] = script.accumulation
        if CLIPPING[script.clipping]:
            options |= {"gradient_clip_val": CLIPPING[script.clipping], "gradient_clip_algorithm": script.clipping}
    trainer = pl.Trainer(
        strategy="auto" if keywords is None else FmptStrategy(**keywords),
        callbacks=[with_hooks(pl.Callback, run, LIGHTNING_HOOKS)],
        default_root_dir=folder,
        **options,
    )
    run.optimizers = lambda: trainer.optimizers
    module = subclass(Automatic if script.front_end == "automatic" else Manual, LIGHTNING_METHODS, script)(run)
    trainer.fit(module, DataLoader(X, ROWS), DataLoader(X[:ROWS], ROWS))
    return run.result(steps=trainer.global_step)


def with_hooks(kind, run, hooks):
    methods = {hook: lambda *args, hook=hook, **kwargs: run.at(hook) for hook in hooks}
    return type("Hooks", (kind,), methods)()


def subclass(kind, methods, script):
    chosen = {}
    for override in script.overrides:
        chosen |= methods.get(override, {})
    return type(kind.__name__, (kind,), chosen)


# The Trainer

TRAINER_HOOKS = [
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end", "on_log", "on_prediction_step", "on_evaluate", "on_epoch_end"),
    "on_train_end",
]


class Touching(transformers.Trainer):
    def create_optimizer(self, *args):
        self.optimizer = self.optimizer or self.run.new_optimizer()
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.run.at("before forward" if model.training else "in validation")
        outputs = model(**inputs)
        loss = outputs["loss"] + penalty(self.run)
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.run.at("after backward")
        return loss


def own_training_step(self, model, inputs, num_items_in_batch=None):
    model.train()
    loss = self.compute_loss(model, inputs) / self.current_gradient_accumulation_steps
    self.run.at("before backward")
    self.accelerator.backward(loss)
    self.run.at("after backward")
    return loss.detach()


def adversarial_training_step(self, model, inputs, num_items_in_batch=None):
    """A second gradient, from weights that have been moved up the first."""
    loss = Touching.training_step(self, model, inputs, num_items_in_batch)
    weight = self.run.model.head.weight
    backup = weight.data.clone()
    if weight.grad is not None:
        weight.data.add_(0.05 * weight.grad / (weight.grad.norm() + 0.01))
    Touching.training_step(self, model, inputs, num_items_in_batch)
    weight.data = backup
    return loss


def clip_by_the_sum(self, model):
    return self.accelerator.clip_grad_norm_(self.run.model.head.parameters(), self.args.max_grad_norm, 1)


TRAINER_METHODS = {
    "own training_step": {"training_step": own_training_step},
    "adversarial": {"training_step": adversarial_training_step},
    "clip the head": {"_clip_grad_norm": clip_by_the_sum},
}


def under_the_trainer(run, keywords, folder):
    script = run.script
    transformers.logging.set_verbosity_error()
    options = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], ROWS // world())
    options |= {"num_train_epochs": 2, "logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"}
    options |= {"gradient_accumulation_steps": script.accumulation, "max_grad_norm": CLIPPING[script.clipping] or 0}
    options |= {"lr_scheduler_type": "linear", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    kind = subclass(Touching, TRAINER_METHODS, script)
    if keywords is not None:
        kind = with_fmpt(kind, **keywords)
    rows = [{"x": row, "labels": 0} for row in X]
    callbacks = [with_hooks(transformers.TrainerCallback, run, TRAINER_HOOKS)]
    arguments = transformers.TrainingArguments(folder, **options)
    trainer = kind(run.model, arguments, train_dataset=rows, eval_dataset=rows[:ROWS], callbacks=callbacks)
    trainer.run = run
    run.optimizers = lambda: [getattr(trainer.optimizer, "optimizer", trainer.optimizer)]
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    logged = "loss", "eval_loss", "grad_norm", "learning_rate"
    return run.result(log=[{key: row[key] for key in logged if key in row} for row in trainer.state.log_history])


# Drawing and running


class FrontEnd(NamedTuple):
    run: object
    hooks: list[str]
    overrides: list[str]


_IN_STEPS = ["before forward", "in validation"]
FRONT_ENDS = {
    "automatic": FrontEnd(under_lightning, [*LIGHTNING_HOOKS, *_IN_STEPS], [*LIGHTNING_METHODS, "penalty"]),
    "manual": FrontEnd(
        under_lightning,
        [*(hook for hook in LIGHTNING_HOOKS if "zero_grad" not in hook), *_IN_STEPS, "after backward", "after step"],
        ["two optimizers", "toggle", "closure", "backward twice", "penalty"],
    ),
    "trainer": FrontEnd(
        under_the_trainer,
        [*TRAINER_HOOKS, *_IN_STEPS, "before backward", "after backward"],
        [*TRAINER_METHODS, "penalty"],
    ),
}


def draw(front_end, seed):
    chance = random.Random(f"{front_end} {seed}")
    hooks, overrides = FRONT_ENDS[front_end][1:]
    touches = []
    for _ in range(chance.randint(1, 4)):
        touches.append(Touch(*(chance.choice(list(options)) for options in (hooks, TIMES, TOUCHES, WEIGHTS))))
    return Script(
        front_end,
        optimizer=chance.choice(list(OPTIMIZERS)),
        start=chance.choice(STARTS),
        accumulation=chance.choice([1, 1, 2, 3]),
        clipping=chance.choice(list(CLIPPING)),
        overrides=tuple(chance.sample(overrides, chance.randint(0, 2))),
        touches=tuple(touches),
    )


def run(script, keywords):
    """Give the last weights, and all that the script has read or logged. The ranks share each batch out."""
    with tempfile.TemporaryDirectory() as folder:
        return FRONT_ENDS[script.front_end].run(Run(script), keywords, folder)
