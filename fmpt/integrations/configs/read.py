"""`fmpt.read_config`: from a file's bytes to its values, and on to the importer for its kind."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fmpt.build import build_step
from fmpt.errors import MOST_RANKS, ConfigError, printable, require_count, require_path
from fmpt.integrations.configs import colossalai, deepspeed, json_syntax, limits, python_syntax
from fmpt.integrations.configs.config import Config
from fmpt.integrations.configs.section import Findings, Section
from fmpt.sharding.comm.connections import running_ranks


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
    config = Config(str(path))
    findings = Findings(auto or {})
    try:
        text = _text(Path(path))
        is_python = Path(path).suffix.lower() == ".py"
        limits.require_within_limits(text, is_python)
        if is_python:
            names = python_syntax.assignments(text)
            if isinstance(names.get("CONFIG"), dict):
                names = names["CONFIG"]
            colossalai.read(Section(names, findings), config)
        else:
            deepspeed.read(Section(json_syntax.settings(text), findings), config, ranks)
        build_step(len, **config)  # so that a value out of range is refused here, with the file's name
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: It is nested too deeply. Write its values as plain constants.") from None
    config.ignored = findings.ignored
    if config["accum"] > 1:
        config.notes.append(
            f"An update there takes {config['accum']} of the loader's batches. Feed the step config.group(loader), "
            f"or batches {config['accum']} times as large."
        )
    if config.notes:
        warnings.warn(printable(f"{path}: {' '.join(config.notes)}"), stacklevel=2)
    return config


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
