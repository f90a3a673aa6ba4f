"""`fmpt.read_config`: from a file's bytes to its values, and on to the importer for its kind."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fmpt.build import build_step
from fmpt.errors import MOST_RANKS, ConfigError, printable, require_count, require_path
from fmpt.integrations.configs import colossalai, deepspeed, json_syntax, limits, python_syntax
from fmpt.integrations.configs.config import Config
from fmpt.integrations.configs.section import Findings, Section
from fmpt.sharding.comm.connections import running_ranks
from fmpt.transforms.accumulate import OfLoaderBatches


def read_config(path: str | os.PathLike, auto: Mapping[str, Any] | None = None, ranks: int | None = None) -> Config:
    """Read a DeepSpeed JSON file or a ColossalAI config.py as keywords for `build_step`. It is never executed.

    `auto` maps dotted keys, such as "optimizer.params.lr", to the values of those that are "auto". `ranks` is the
    number of ranks that will train; by default, the number running now.
    """
    if ranks is None:
        ranks = running_ranks()
    require_count("ranks", ranks, most=MOST_RANKS)
    require_path("path", path)
    if not isinstance(auto, Mapping | None):
        raise ConfigError('auto maps dotted keys to values, such as {"optimizer.params.lr": 1e-4}.')
    with naming(path):
        config = config_of(str(path), values_in(Path(path)), Findings(auto or {}), ranks)
    if config.notes:
        warnings.warn(printable(f"{path}: {' '.join(config.notes)}"), stacklevel=2)
    return config


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Open a scope whose errors begin with the name of a file."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: It is nested too deeply. Write its values as plain constants.") from None


def values_in(path: Path) -> dict[str, Any]:
    """Give the mapping that a file holds."""
    text = _text(path)
    if not _is_python(path):
        return values_in_json(text)
    limits.require_within_limits(text, is_python=True)
    names = python_syntax.assignments(text)
    if isinstance(names.get("CONFIG"), dict):
        return names["CONFIG"]
    return names


def values_in_json(text: str) -> dict[str, Any]:
    """Give the mapping that the text of a DeepSpeed file holds."""
    limits.require_within_limits(text, is_python=False)
    return json_syntax.settings(text)


def config_of(path: str, values: Mapping[str, Any], findings: Findings, ranks: int) -> Config:
    """Translate the `values` of the file at `path`."""
    config = Config(path)
    if _is_python(Path(path)):
        colossalai.read(Section(values, findings), config)
    else:
        deepspeed.read(Section(values, findings), config, ranks)
    build_step(len, **config)  # so that a value out of range is refused here, with the file's name
    config.ignored = findings.ignored
    config.stated = findings.stated
    if config.batches > 1:
        config.notes.append(
            f"An update there takes {config.batches} of the loader's batches. Feed the step config.group(loader), "
            f"or batches {config.batches} times as large."
        )
        config.keywords["accum"] = OfLoaderBatches(config["accum"], config.micro_batch)
    return config


def _is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def _text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(limits.MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"It cannot be read: {error.strerror}. Pass the path of a config file.") from None
    if len(data) > limits.MOST_BYTES:
        raise ConfigError("It is over 1 MB, which no config is. Pass the config file itself.")
    # Other encodings differ from UTF-8 only in comments and names, since every key and value that counts is ASCII.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff").rstrip("\x1a\0")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    if text.lstrip().startswith("```"):
        raise ConfigError("It is inside a Markdown fence. Remove the lines of backticks.")
    return text
