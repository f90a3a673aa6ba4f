"""Reading a config costs in proportion to its size, up to stated limits. Work is counted, and never timed."""

import contextlib
import sys
import tracemalloc
import warnings

import hjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmpt
from fmpt.integrations.configs import json_syntax

MOST_LINES = 3_000_000


class TooMuchWork(BaseException):
    pass


def cost(path, text):
    """The lines of Python that reading a file runs, the most bytes that it holds, and what it prints."""
    path.write_text(text)
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        if lines > MOST_LINES:
            raise TooMuchWork
        return count

    outer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        with warnings.catch_warnings(action="ignore"):
            printed = fmpt.read_config(path).source()
    except fmpt.ConfigError as error:
        printed = str(error)
    finally:
        sys.settrace(outer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return lines, peak, printed


def shared(n, last):
    doubling = (f"a{at + 1} = {{'x': a{at}, 'y': a{at}}}" for at in range(n // 10))
    return "\n".join(["a0 = {'enabled': False}", *doubling, last.format(f"a{n // 10}")])


def numbered(line, n):
    return "".join(line.format(at) for at in range(n))


GROWING = {
    "shared, as a number.py": lambda n: shared(n, "clip_grad_norm = {}"),
    "shared, as a flag.py": lambda n: shared(n, "zero = dict(level=2, cpu_offload={})"),
    "shared, as betas.py": lambda n: shared(n, "optimizer = dict(type=Adam, betas=[{0}, {0}])"),
    "shared, and switched off.py": lambda n: shared(n, "moe = {}\nclip_grad_norm = 1"),
    "shared, and changed.py": lambda n: shared(n, "clip_grad_norm = {}\n") + numbered("a{}.clear()\n", n // 10),
    "a branch.py": lambda n: "if x:\n" + numbered(" v{} = 1\n", n),
    "changes.py": lambda n: numbered("v{0} = dict(x=1)\nv{0}['x'] = 2\n", n // 2),
    "a sum.py": lambda n: "clip_grad_norm = x" + " + x" * (n // 4),
    "negations.py": lambda n: f"a = 0x{'f' * 100 * n}\n" + numbered("b{} = -a\n", n),
    "a string in a list.py": lambda n: f"s = '{'1' * 10 * n}'\noptimizer = dict(type=Adam, betas=[{'s,' * n}])",
    "repetition.py": lambda n: f"clip_grad_norm = 'a' * 10 ** {n // 50}",
    "triple quotes.json": lambda n: '{\n"a": [' + "'''a''', " * n + "]}",
    "keys.json": lambda n: '{"train_batch_size": 1' + numbered(', "key {}": 1', n // 4) + "}",
}


@pytest.mark.parametrize("name", GROWING)
def test_four_times_the_text_costs_four_times_as_much(name, tmp_path):
    path = tmp_path / name
    cost(path, GROWING[name](100))  # fills the caches
    lines, peak, _ = cost(path, GROWING[name](100))
    more_lines, higher_peak, printed = cost(path, GROWING[name](400))
    assert more_lines < 5 * lines
    assert higher_peak < 2 * peak  # most of which is the buffer that any file is read into
    assert len(printed) < 2000


@pytest.mark.parametrize("start", ["n", "t", "f", "1" * 99 + "x"])
def test_a_value_without_quotes_is_read_in_one_go(start, tmp_path):
    """Else it is read again from its start at each comma."""
    path = tmp_path / "config.json"
    cost(path, '{"a": 1}')
    plain, _, _ = cost(path, f'{{"a": x{"," * 1000}\n}}')
    assert cost(path, f'{{"a": {start}{"," * 1000}\n}}')[0] < plain + 100


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.py", "a\n" * 100_001, "over 100,000 words"),
        ("a.json", "[" + "1," * 50_000 + "]", "over 100,000 words"),
        ("a.py", "a = 4 // 2 + " + "(" * 51 + ")" * 51, "nested over 50"),
        ("a.py", "import a" + " . a" * 51, "nested over 50"),
        ("a.py", 'a = Rf"""' + "{a}\n" * 2500 + '"""', "f-string of over 10,000"),
        ("a.py", "a = dict(" + numbered("k{}=1,", 1001) + ")\n" + "b = {**a}\n" * 1000, "copy over 1,000,000"),
        ("a.py", "gradient_accumulation = 0x" + "f" * 9000, r"`0xf+` \(line 1\), which is too large"),
        ("a.py", "clip_grad_norm = [0b" + "1" * 20_000 + "]", "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_past_a_limit(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(fmpt.ConfigError, match=words):
        fmpt.read_config(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
def test_a_large_ordinary_config_is_read(tmp_path):
    path = tmp_path / "config.py"
    notes = '"""Steps: ' + "1) (it's\n(" * 100 + '"""\n'
    classes = "CLASSES = [" + numbered("'class {}', ", 21_843) + "]\n"
    path.write_text(
        notes + classes + "base = dict(level=2)\nzero = {**base, 'cpu_offload': True}\nclip_grad_norm = 3 // 2"
    )
    config = fmpt.read_config(path)
    assert (config["zero"], config["offload"], config["clip"]) == (2, True, 1)


def test_a_change_reaches_whatever_holds_the_dict(tmp_path):
    path = tmp_path / "config.py"
    path.write_text("a = dict(size=2)\nb = dict(tensor=a)\nparallel = {**b}\na['size'] = 4")
    with pytest.raises(fmpt.ConfigError, match=r"parallel is `a\['size'\] = 4` \(line 4\)"):
        fmpt.read_config(path)


WORDS = [
    "true",
    "null",
    "f",
    "1",
    "-",
    ".5",
    "e3",
    "0",
    " ",
    "\t",
    ",",
    "]",
    "}",
    "#",
    "//",
    "/**/",
    "\n",
    "x",
    ":",
    "b:",
]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5))
def test_values_without_quotes_are_hjsons(words):
    text = f"{{a: {''.join(words)}\n}}"
    ours = theirs = None
    with contextlib.suppress(fmpt.ConfigError):
        ours = json_syntax.settings(text)
    with contextlib.suppress(ValueError, IndexError, OverflowError):
        theirs = hjson.loads(text, object_pairs_hook=dict)
    assert ours == theirs
