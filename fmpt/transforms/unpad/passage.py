"""One call of a model on its way through the blocks. Each module that can runs on the packed row."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from fmpt._compat import has_hooks, is_in_backward, version
from fmpt.model.blocks import Block
from fmpt.positions.arguments import settings_of
from fmpt.positions.sandbox import says_nothing_of_a_module
from fmpt.runtime import rng
from fmpt.runtime.scopes import Scope
from fmpt.sharding.collectives.peers import Peers
from fmpt.sharding.layout.layout import Layout
from fmpt.transforms.unpad import sharing
from fmpt.transforms.unpad.attention import Unfit
from fmpt.transforms.unpad.calls import Rows, mixed
from fmpt.transforms.unpad.evidence import Attempt, Place, Reads, Use
from fmpt.transforms.unpad.outline import Outline, pays
from fmpt.transforms.unpad.packed import Along, Arguments, OnTokens, PackedRun, along, by_position
from fmpt.transforms.unpad.tokens import Tokens
from fmpt.transforms.unpad.trial import Trial, Verdict
from fmpt.transforms.unpad.twins import Twins

ON_THE_ROWS = object()  # in the place of an output: the module is yet to run, and its parts may be packed
_LEAST_SHARED = 0.02  # of the tokens. Sharing a first token alone would cost the kernels for plain causal attention.
_FEWEST_TOKENS = 4  # on which a trial shows anything


class Model(NamedTuple):
    """One state's model, in one call."""

    outline: Outline
    layout: Layout
    module: Callable[[str], nn.Module]  # by name
    forwards: dict[str, Callable[..., Any]]  # of the blocks, before any hook
    token_table: set[int]  # the ids of the table that the tokens are looked up in
    peers: Peers | None  # where other ranks run its blocks too
    is_forced: bool  # whether it pays or not
    sealed: Callable[[OnTokens | None], Scope]  # in which all modules run as they are, under that mode


class Passage:
    """The tokens of one call of a model. Copies of a token are parted for good once anything has told them apart."""

    def __init__(
        self, model: Model, rows: Rows, kept: np.ndarray, keys: np.ndarray | None, attempt: Attempt | None, kind: int
    ) -> None:
        self.model = model
        self.rows = rows
        self.attempt = attempt
        self.kind = kind
        self.readers = sharing.GradientReaders(self._gradients_are_read)
        self.computed: dict[str, tuple[Tokens, Use]] = {}  # by the name of each module that could be packed
        self._kept = kept
        self._keys = keys
        self._tokens: dict[bool, Tokens] = {}  # by whether they have holes
        self._equal: dict[int, tuple[Tensor, int]] = {}  # tensors that are equal at all copies, with their versions
        self._nodes: set[Any] = set()  # of the blocks' outputs, in the graph
        self._has_seen_images = not rows.has_unplaced_inputs

    def now(self) -> "Passage":
        """Give the passage as it is, for a recomputation that starts here."""
        frozen = copy.copy(self)
        frozen._equal = {}
        frozen.readers = sharing.GradientReaders(lambda: None)
        return frozen

    @property
    def may_skip(self) -> bool:
        """Whether any position need not be computed."""
        return bool(self._kept.any()) and self.tokens(with_holes=True).count < self._kept.size

    def tokens(self, with_holes: bool) -> Tokens:
        """Give the tokens as they are now."""
        if with_holes not in self._tokens:
            kept = self._kept if with_holes else np.ones_like(self._kept)
            tokens = Tokens(kept, self._keys, self.model.layout.device)
            if tokens.shares and not self.model.is_forced and tokens.count > (1 - _LEAST_SHARED) * kept.sum():
                tokens = Tokens(kept, None, tokens.device)
            self._tokens[with_holes] = tokens
        return self._tokens[with_holes]

    def run(self, part: Block, place: Place, args: tuple, kwargs: dict) -> Any:
        """Run a block or a part of one, and give its output. Or give `ON_THE_ROWS`."""
        self.readers.look()
        rows, width = self._kept.shape
        arguments = Arguments(args, kwargs, rows, width, self.rows.foreign)
        inner = list(part.module.modules())
        if arguments.hidden is None or any(map(has_hooks, inner[1:])):  # a hook must see the rows
            return ON_THE_ROWS
        use = self.attempt.use_at(place) if self.attempt else Use.KEEP
        form = self.model.layout, part.name, arguments.form, settings_of(part.module)
        while True:
            tokens = self.tokens(with_holes=use != Use.KEEP)
            if not self._pays(part.name, tokens, arguments.leaves[arguments.hidden]):
                return ON_THE_ROWS
            key = *form, tokens.shares, tokens.has_holes, self.rows.has_padding_before_tokens
            known = self.model.outline.verdicts.get(key)
            if known is not None and known.is_position_wise and known.length < max(tokens.length, width):
                known = None
            if tokens.shares and (known is None or known.is_position_wise) and self._part_copies(arguments, tokens):
                continue
            verdict = known or self._try(key, part, arguments, tokens)
            if tokens.has_holes and not verdict.ignores_holes:
                self._fill_the_holes()
                continue
            if tokens.shares and not verdict.may_share:
                self._part_equal_copies()
                continue
            if not verdict.is_position_wise:
                return ON_THE_ROWS
            try:
                return self._run_packed(part, place, use, arguments, tokens)
            except Unfit:
                if not tokens.shares:
                    return ON_THE_ROWS
                self._set_keys(None)
            except Exception as error:  # if the module is at fault, it will raise on the rows too
                if says_nothing_of_a_module(error) or use == Use.WATCH or is_in_backward():
                    raise
                self.model.outline.verdicts[key] = verdict._replace(is_position_wise=False)

    def before_a_block(self, args: tuple, kwargs: dict) -> None:
        """Part the copies if what has made a block's input, since the block before, has other weights for each."""
        hidden = args[0] if args else kwargs.get("hidden_states")
        if self._keys is None or along(hidden, *self._kept.shape) != Along.ROWS or is_in_backward():
            return
        assert hidden is not None
        if hidden.grad_fn is None or hidden.grad_fn in self._nodes or not self.tokens(with_holes=True).shares:
            return
        self.readers.look()
        positions = by_position(hidden, Along.ROWS, len(hidden))
        with sharing.showing_differentiation(None):
            are_apart = sharing.copies_learn_apart(positions, self.tokens(True), self._nodes, self._may_be_by_row)
        if are_apart is not None and self._summed(are_apart.float()[None]).item():
            self._part_equal_copies()

    def after_a_block(self, output: Any, twins: Twins | None) -> None:
        """Note a block's outputs. Give them twins with NaN where a later call would leave holes."""
        outputs = [leaf for leaf in optree.tree_leaves(output) if along(leaf, *self._kept.shape) == Along.ROWS]
        self._nodes.update(leaf.grad_fn for leaf in outputs)
        if twins is None or not any(tokens.has_holes and use == Use.WATCH for tokens, use in self.computed.values()):
            return
        holes = ~torch.from_numpy(self._kept).to(self.model.layout.device)
        for leaf in filter(Tensor.is_floating_point, outputs):
            twins.add(leaf, leaf.detach().index_put((holes,), leaf.new_full((), torch.nan)), len(leaf))

    def end(self) -> None:
        """Let go of the rows' tensors, once the model has returned."""
        self.readers.look()
        self._equal = {}
        self._nodes.clear()

    def described(self) -> str:
        """Say what was skipped, for the step's report."""
        if not self.computed:
            return "computes all positions, since no module of the last call was position-wise and large enough to pay"
        tokens, use = min(self.computed.values(), key=lambda each: each[0].count)
        blocks = len(self.computed.keys() & self.model.forwards.keys())
        savings = {"skips the padding": tokens.has_holes, "shares prefixes": tokens.shares}
        places = {"whole block(s)": blocks, "part(s) of blocks": len(self.computed) - blocks}
        what = " and ".join(saving for saving, is_made in savings.items() if is_made)
        if use == Use.WATCH:
            what += " from the next update on"
        where = " and ".join(f"{count} {place}" for place, count in places.items() if count)
        return f"{what}, in {where}: the last call needed {tokens.count} of its {tokens.kept.size} positions"

    def _pays(self, name: str, tokens: Tokens, hidden: Tensor) -> bool:
        if tokens.count < _FEWEST_TOKENS or tokens.count == tokens.kept.size:
            return False
        skipped = tokens.kept.size - tokens.length
        return self.model.is_forced or pays(self.model.outline.weights[name], skipped, hidden.numel(), tokens.device)

    def _try(self, key: Hashable, part: Block, arguments: Arguments, tokens: Tokens) -> Verdict:
        forward = self.model.forwards.get(part.name, part.forward)
        with self.model.sealed(None), sharing.showing_differentiation(None):
            trial = Trial(part.module, forward, arguments, tokens)
            *flags, _ = trial.verdict()
        objections = self._summed(torch.tensor([not flag for flag in flags], dtype=torch.float32, device=tokens.device))
        verdict = self.model.outline.verdicts[key] = Verdict._make([*(objections == 0).tolist(), trial.length])
        return verdict

    def _run_packed(self, part: Block, place: Place, use: Use, arguments: Arguments, tokens: Tokens) -> Any:
        assert arguments.hidden is not None
        if tokens.shares:
            self.readers.watch(arguments.leaves[arguments.hidden])
        if use == Use.WATCH:
            output = self._watched(part, place, arguments, tokens)
        else:
            generators = rng.torch_states(tokens.device)
            run = PackedRun(arguments, tokens)
            try:
                with self.model.sealed(OnTokens(tokens)):
                    output = run.run(part.forward)
            except Exception:
                rng.set_torch_states(tokens.device, generators)
                raise
            unpack = functools.partial(self._unpack, place, use, tokens)
            run.fill_caches(unpack)
            output = run.unpacked(output, unpack)
        self.computed[part.name] = tokens, use
        if self.attempt is not None and (tokens.has_holes or use == Use.WATCH):
            self.attempt.used[place] = use
        if tokens.shares:
            self._note_as_equal(output, arguments)
        return output

    def _watched(self, part: Block, place: Place, arguments: Arguments, tokens: Tokens) -> Any:
        """Run a module on the rows, and see whether a gradient arrives where it would have left holes."""
        with self.model.sealed(None):
            output = part.forward(*arguments.args, **arguments.kwargs)

        def watched(leaf: Any) -> Any:
            how = along(leaf, tokens.rows, tokens.width)
            if how in (None, Along.ONE_ROW) or not leaf.requires_grad or any(leaf is each for each in arguments.leaves):
                return leaf
            positions = by_position(leaf.clone(), how, tokens.rows)
            self._guard(place, Use.WATCH, tokens, positions)
            return positions.view(leaf.shape).clone()

        return optree.tree_map(watched, output)

    def _unpack(self, place: Place, use: Use, tokens: Tokens, packed: Tensor) -> Tensor:
        positions = tokens.unpack(packed)
        node: Any = positions.grad_fn
        if node is not None:
            node.metadata[Tokens] = tokens  # which a compiled backward looks up
        if not tokens.has_holes:
            return positions
        if use == Use.PROBE:
            positions = positions.index_copy(0, tokens.holes, tokens.other_values(positions))
        if positions.requires_grad:
            self._guard(place, use, tokens, positions)
        return positions

    def _guard(self, place: Place, use: Use, tokens: Tokens, positions: Tensor) -> None:
        assert self.attempt is not None
        borders = tokens.on_device(self.rows.is_border[~tokens.kept])
        self.attempt.guard(place, use, positions, tokens.holes, borders)

    def _note_as_equal(self, output: Any, arguments: Arguments) -> None:
        """Keep the outputs, for the next module, and the arguments that all modules get."""
        assert arguments.hidden is not None
        tensors = [leaf for leaf in optree.tree_leaves(output) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            self.readers.watch(tensor)
        tensors += [arguments.leaves[at] for at in arguments.along if at != arguments.hidden]
        self._equal = {id(tensor): (tensor, version(tensor)) for tensor in tensors}

    def _part_copies(self, arguments: Arguments, tokens: Tokens) -> bool:
        """Make other tokens of copies whose inputs differ. Tells whether there were any. The host waits for a GPU."""
        assert arguments.hidden is not None and self._keys is not None
        if not self._has_seen_images:
            self._has_seen_images = True
            if sharing.has_a_blank_image(arguments.by_position(arguments.hidden), tokens):
                self._set_keys(None)
                return True
        unknown = [arguments.by_position(at) for at in arguments.along if not self._is_equal(arguments.leaves[at])]
        if not unknown:
            return False
        differ = self._summed(torch.stack([sharing.copies_differ(each, tokens) for each in unknown]).float()).tolist()
        if not any(differ):
            return False
        keys = self._keys
        for positions, differs in zip(unknown, differ, strict=True):
            if differs:
                fingerprints = self._summed(sharing.fingerprints(positions))
                keys = mixed(keys, sharing.as_keys(fingerprints).reshape(keys.shape))
        self._set_keys(keys)
        if self.tokens(tokens.has_holes).count == tokens.count:
            self._set_keys(None)
        return True

    def _may_be_by_row(self, leaf: Tensor) -> bool:
        """The tokens' own table is not, nor what an earlier stage of a pipeline has sent."""
        if self.model.layout.mesh.stage and not isinstance(leaf, nn.Parameter):
            return False
        return id(leaf) not in self.model.token_table

    def _part_equal_copies(self) -> None:
        """A later stage of a pipeline cannot tell by their values, so then all must learn of it."""
        if self.attempt is not None and self.model.layout.mesh.stages > 1:
            self.attempt.note(self.kind, Reads.GRADIENTS, is_too_late=False)
        self._set_keys(None)

    def _is_equal(self, tensor: Tensor) -> bool:
        _, then = self._equal.get(id(tensor), (None, None))
        return then == version(tensor)

    def _set_keys(self, keys: np.ndarray | None) -> None:
        self._keys = keys
        self._tokens = {}
        self._equal = {}

    def _fill_the_holes(self) -> None:
        assert self.attempt is not None
        is_too_late = any(tokens.has_holes and use != Use.WATCH for tokens, use in self.computed.values())
        self.attempt.note(self.kind, Reads.PADDING, is_too_late)
        self._kept = np.ones_like(self._kept)
        self._tokens = {}

    def _summed(self, values: Tensor) -> Tensor:
        """Add up over the ranks that run a block together, so that they all decide alike."""
        if self.model.peers is None:
            return values
        return self.model.peers.team_sum(values)

    def _gradients_are_read(self) -> None:
        uses = {use for tokens, use in self.computed.values() if tokens.shares}
        if uses and self.attempt is not None:
            self.attempt.note(self.kind, Reads.GRADIENTS, is_too_late=uses != {Use.WATCH})
