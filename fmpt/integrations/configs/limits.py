"""The limits of a config file, and one scan of its text that refuses it before any parser meets what is past them.

Within them the cost of reading is linear in the file's size. docs/migrating.md states them.
"""

import re

from fmpt.errors import ConfigError

MOST_BYTES = 1_000_000
MOST_TOKENS = 100_000  # Python's syntax tree takes about a kilobyte for each
DEEPEST = 50  # brackets, and dots in one name, where Python's parser is quadratic
LONGEST_F_STRING = 10_000  # likewise. Each of its characters counts as a token.
MOST_MERGED = 1_000_000  # entries that `**` copies, in the whole file
LONGEST_KEY = 1000

_IN_QUOTES = r""" "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'? """
_OTHERS = r"(?P<word>\w++) | (?P<opening>[\[{(]) | (?P<closing>[]})]) | (?P<dot>\.) | [^\s\\]"
_JSON = re.compile(
    rf"""(?P<comment> (?:\#|//)[^\n]*+ | /\*.*?\*/) | (?P<endless>/\*) | '{{3}}.*?(?:'{{3}}|\Z) | {_IN_QUOTES}
    | {_OTHERS}""",
    re.VERBOSE | re.DOTALL,
)
_PYTHON = re.compile(
    rf"""(?P<comment>\#[^\n]*+)
    | (?P<f_string>(?i:r?[ft]r?))? (?: (?P<quotes>"{{3}}|'{{3}}) (?:(?!(?P=quotes))\\?+.)*+ (?P=quotes)? | {_IN_QUOTES})
    | {_OTHERS}""",
    re.VERBOSE | re.DOTALL,
)


def require_within_limits(text: str, is_python: bool) -> None:
    """Refuse a text with too many tokens or too deep a nesting, as soon as the scan comes to that."""
    tokens = depth = dots = 0
    last = None
    for token in (_PYTHON if is_python else _JSON).finditer(text):
        kind = token.lastgroup
        if kind == "comment":
            continue
        if kind == "endless":
            raise ConfigError("It has a /* comment that never ends. Close it with */.")
        tokens += _weight_of(token)
        depth = max(depth + (kind == "opening") - (kind == "closing"), 0)
        is_in_a_dotted_name = is_python and {last, kind} == {"word", "dot"}
        dots = dots + (kind == "dot") if is_in_a_dotted_name else 0
        last = kind
        if max(depth, dots) > DEEPEST:
            raise ConfigError(f"It is nested over {DEEPEST} deep, which no config is. Pass the config file itself.")
        if tokens > MOST_TOKENS:
            raise ConfigError(f"It has over {MOST_TOKENS:,} words and signs. Move the data in it to another file.")


def _weight_of(token: re.Match[str]) -> int:
    if not token.groupdict().get("f_string"):
        return 1
    if len(token[0]) > LONGEST_F_STRING:
        raise ConfigError(f"It has an f-string of over {LONGEST_F_STRING:,} characters. Move that to another file.")
    return len(token[0])
