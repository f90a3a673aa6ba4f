"""The values in a JSON file, which may use all of Hjson, as DeepSpeed's may."""

import re
from typing import Any

from fmpt.errors import ConfigError, shown

_LITERAL = re.compile(
    r"(?:null|true|false|-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?)[ \t]*+(?:[],}#]|/[/*]|$)", re.M
)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)(?=[ \t]*+(?:[],}#]|/[/*]|$))", re.M | re.I)  # Python writes these
_REST_OF_THE_LINE = re.compile(r"[^][{},:].*")


def settings(text: str) -> dict[str, Any]:
    """Give the one object that the text holds."""
    try:
        values = _decoder().decode(text)
    except ConfigError:
        raise
    except (ValueError, IndexError, OverflowError) as error:
        hint = " It has typographic quotes: use plain ones." if re.search("[\u201c\u201d]", text) else ""
        raise ConfigError(f"It is not valid JSON: {error}.{hint}") from None
    if not isinstance(values, dict) or not values:
        raise ConfigError("It holds no settings. A DeepSpeed config is one JSON object.")
    return values


def _decoder() -> Any:
    """Make hjson's decoder, but for its two scanners whose time is quadratic in the length of a line."""
    try:
        from hjson import decoder  # here, so that training does without it
    except ImportError:
        raise ConfigError("Reading it needs hjson. Install that with: pip install hjson") from None

    def without_quotes(context: Any, text: str, start: int) -> tuple[Any, int]:
        if number := _NOT_FINITE.match(text, start):  # else the string would swallow the keys after it
            return float(number[0]), number.end()
        words = None if _LITERAL.match(text, start) else _REST_OF_THE_LINE.match(text, start)
        if words is None:
            return decoder.scantfnns(context, text, start)
        return words[0].strip(), words.end()

    def in_triple_quotes(text: str, start: int) -> tuple[str, int]:
        """No setting has several lines, so their indentation stays."""
        end = text.find("'''", start + 3)
        if end < 0:
            raise decoder.HjsonDecodeError("Unterminated string starting at", text, start)
        return text[start + 3 : end].strip(), end + 3

    made = decoder.HjsonDecoder(object_pairs_hook=_once_each)
    made.parse_tfnns = without_quotes
    made.parse_mlstring = in_triple_quotes
    made.scan_once, made.scan_object_once = decoder.make_scanner(made)
    return made


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ConfigError(f"The key {shown(key)} is given twice. Keep one.")
        if re.search("[\u201c\u201d\u2018\u2019]", key):
            raise ConfigError(f"The key {key[:80]} is in typographic quotes. Use plain ones.")
        values[key] = value
    return values
