"""The `fmpt` command."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

import fmpt
from fmpt.errors import printable
from fmpt.model.huggingface import folders


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Stop with a message, which may repeat an argument."""
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    parser = _Parser(prog="fmpt", description="Plan a run's memory, or translate a config file.")
    parser.add_argument("--version", action="version", version=fmpt.__version__)
    commands = parser.add_subparsers(required=True)

    plan = commands.add_parser("plan", help="the settings that fit a causal language model, and a rank's memory")
    plan.add_argument("model", help="a Hugging Face model's name, folder or config.json; no weights are read")
    plan.add_argument("--ranks", type=int, default=1)
    plan.add_argument("--memory", help="of one rank, such as 80GiB")
    plan.add_argument("--rows", type=int, default=1, help="in one rank's microbatch (default: 1)")
    plan.add_argument("--tokens", type=int, default=1024, help="in a row (default: 1024)")
    plan.add_argument("--amp", choices=["bf16", "fp16", "none"], default="bf16")
    plan.add_argument("--fuse", action=argparse.BooleanOptionalAction, help="the output layer (default: if it pays)")
    plan.add_argument("--compact", action="store_true", help="count the state as compact=True stores it")
    plan.add_argument("--accum", type=int, default=1, help="microbatches for each rank in a step (default: 1)")
    plan.add_argument("--per-machine", type=int, help="ranks; with --bandwidths, it ranks pipelines and groups too")
    plan.add_argument("--bandwidths", nargs=2, metavar=("INSIDE", "ACROSS"), help="such as 300GB/s 200Gbit/s")
    plan.add_argument("--flops", type=float, default=4e14, help="that a rank achieves a second (default: 4e14)")
    plan.set_defaults(run=_plan)

    config = commands.add_parser("config", help="print a DeepSpeed or ColossalAI config as a build_step call")
    config.add_argument("file")
    config.add_argument("--auto", action="append", default=[], metavar="KEY=JSON", help='a value for an "auto" key')
    config.add_argument("--ranks", type=int, default=1)
    config.set_defaults(run=_config)

    options = parser.parse_args(argv)
    try:
        print(options.run(options))
    except fmpt.Error as error:
        print(f"fmpt: {error}", file=sys.stderr)
        return 2
    return 0


def _plan(options: argparse.Namespace) -> Any:
    for name in ("rows", "tokens"):
        fmpt.errors.require_count(f"--{name}", getattr(options, name))
    model = folders.blank_causal_model(options.model)
    ids = torch.empty(options.rows, options.tokens, dtype=torch.int64, device="meta")
    amp = None if options.amp == "none" else options.amp
    batch = {"input_ids": ids, "labels": ids}
    return fmpt.plan(
        model,
        options.ranks,
        options.memory,
        batch,
        amp=amp,
        fuse=options.fuse,
        compact=options.compact,
        accum=options.accum,
        per_machine=options.per_machine,
        bandwidths=options.bandwidths,
        flops=options.flops,
    )


def _config(options: argparse.Namespace) -> str:
    auto = {}
    for pair in options.auto:
        key, _, value = pair.partition("=")
        try:
            auto[key] = json.loads(value)
        except (ValueError, RecursionError):
            raise fmpt.ConfigError(f"--auto {pair} is not KEY=JSON. Write, for example, bf16.enabled=true.") from None
    with warnings.catch_warnings(action="ignore"):  # the notes are printed as comments
        return fmpt.read_config(options.file, auto, options.ranks).source()
