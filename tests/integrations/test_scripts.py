"""Drawn scripts under fmpt, beside the stock front end in one process. Each gives the same, or raises `fmpt.Error`."""

import math
import os
import traceback

import pytest

import fmpt
from tests.integrations import scripts
from tests.programs import LONG
from tests.ranks import own_ranks, rank

pytestmark = pytest.mark.filterwarnings("ignore")
COUNT = 200 if LONG else 6  # for each front end
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def two():
    """Ranks of their own, since accelerate keeps its state in the process and reads the environment."""
    with own_ranks(2) as ranks:
        yield ranks


def as_under_torchrun(function, *args):
    """Lightning takes some of these out of the environment when it ends."""
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank())), MASTER_ADDR="127.0.0.1")
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"), OMP_NUM_THREADS="1")
    return function(*args)


def difference(got, want, path="result"):
    """Describe the first place where two results differ."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        pairs = [(got[key], want[key], f"{path}[{key!r}]") for key in want]
    elif isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        pairs = [(*pair, f"{path}[{at}]") for at, pair in enumerate(zip(got, want, strict=True))]
    elif isinstance(want, int | float) and isinstance(got, int | float):
        is_close = math.isclose(got, want, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10)
        return None if is_close else f"{path} is {got}, and not {want}"
    else:
        return None if got == want else f"{path} is {got!r:.200}, and not {want!r:.200}"
    return next(filter(None, (difference(*pair) for pair in pairs)), None)


def verdict(script, keywords, want):
    """Give "equal", "refused" or "wrong", and why."""
    try:
        got = scripts.run(script, keywords)
    except fmpt.Error as error:
        return "refused", str(error)
    except Exception:
        return "wrong", traceback.format_exc(limit=-8)
    found = difference(got, want)
    return ("wrong", found) if found else ("equal", "")


def with_stock_results(front_end, seeds):
    """Leave out what fails without fmpt too, as a write to a weight between forward and backward does."""
    for seed in seeds:
        script = scripts.draw(front_end, seed)
        try:
            want = scripts.run(script, None)
        except (RuntimeError, KeyError, ValueError):
            continue
        if difference(want, want) is None:  # no NaN
            yield script, want


@pytest.mark.parametrize("front_end", scripts.FRONT_ENDS)
def test_each_script_equals_stock_or_is_refused(front_end, two):
    verdicts = []
    for script, want in with_stock_results(front_end, range(COUNT)):
        two.send(as_under_torchrun, verdict, script, {"zero": 3}, want)
        alone = verdict(script, {}, want)
        first, second = two.answer(0), two.answer(1)
        for kind, cause in (alone, first, second):
            assert kind != "wrong", f"{script}\n{cause}"
        assert first[0] == second[0], f"{script}\n{first}\n{second}"
        verdicts.append((alone[0], first[0]))
    refused = [kinds.count("refused") for kinds in zip(*verdicts, strict=True)]
    print(f"Of {len(verdicts)} scripts, {refused[0]} are refused on one rank, and {refused[1]} at level 3 on two.")
    assert len(verdicts) >= 0.7 * COUNT and max(refused) <= 0.2 * len(verdicts)
