"""The choice of a sweep's cases leaves no value out, and costs little more than was asked for."""

import itertools
import math

import pytest

from tests.covering import choose, values_of


def grid(*sizes):
    return [dict(zip("abcd", case, strict=False)) for case in itertools.product(*map(range, sizes))]


def tried(cases, chosen):
    return {item for at in chosen for item in cases[at].items()}


@pytest.mark.parametrize("sizes", [(1,), (7,), (3, 4), (2, 2), (4, 3, 4), (5, 2, 2, 3)], ids=str)
def test_every_value_runs_in_as_few_cases_as_can_be(sizes):
    cases = grid(*sizes)
    for every, passes in itertools.product([1, 2, 3, 4, 5, 1000], [1, 2]):
        chosen = list(itertools.chain(*choose(cases, every, passes)))
        assert tried(cases, chosen) == tried(cases, range(len(cases)))
        asked = min(math.ceil(len(cases) * passes / every), len(cases))
        assert len(chosen) == len(set(chosen)) == max(asked, *sizes)


def test_further_cases_bring_new_pairs():
    cases = grid(4, 4, 4)
    (chosen,) = choose(cases, 8)
    for one, other in itertools.combinations("abc", 2):
        assert len({(cases[at][one], cases[at][other]) for at in chosen}) == 8


def test_the_values_of_a_short_argument_run_equally_often():
    cases = grid(10, 2)
    (chosen,) = choose(cases, 2)
    assert sum(cases[at]["b"] for at in chosen) == 5


def test_the_items_of_dicts_and_the_members_of_tuples_are_values():
    settings = [{"zero": 3}, {"tp": 2}, {"zero": 3, "tp": 2}, {"zero": 1}, {}]
    assert choose([{"settings": each} for each in settings], 100) == [[2, 3, 4]]
    assert choose([{"pair": each} for each in [(1, 2), (1, 1), (2, 2), (2, 1)]], 100) == [[0, 3]]
    assert values_of({"amp": True}) != values_of({"amp": 1})


def test_each_of_two_passes_sees_all_values_where_it_can():
    cases = grid(2, 2)
    for chosen in choose(cases, 2, passes=2):
        assert tried(cases, chosen) == tried(cases, range(4))


def test_a_single_case_runs_in_the_first_pass():
    assert choose([{}], 2, passes=2) == [[0], []]


def test_the_choice_does_not_depend_on_addresses():
    def choice():
        makers = [lambda: None for _ in range(5)]
        return choose([{"make": make, "zero": zero} for make in makers for zero in range(4)], 3), makers

    choices = [choice() for _ in range(5)]
    assert all(chosen == choices[0][0] for chosen, _ in choices)
