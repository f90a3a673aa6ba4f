"""What the second vote says of all ranks' pieces."""

from typing import NamedTuple

from fmpt.sharding.comm.group import VoteResult

MARKS = 1 << 32  # which a vote carries exactly


class Verdict(NamedTuple):
    """What the second vote says of all ranks' pieces."""

    is_unseen: bool  # one has taken a path that no trial has
    has_the_gradient: bool  # each had the totals that it needed, or a guess that will do
    has_guessed: bool
    has_one_loss: bool
    has_looped: bool
    has_one_path: bool  # all have taken the same branches on their own values of totals
    has_alike_results: bool  # they are the same functions of the totals
    has_alike_forms: bool

    @classmethod
    def of(cls, vote: VoteResult) -> "Verdict":
        """Read the vote."""
        has_one_loss = _has_one(vote, "guesses")
        return cls(
            is_unseen=vote.any("unseen"),
            has_the_gradient=not vote.any("lacks") and (has_one_loss or not vote.any("guessed")),
            has_guessed=vote.any("guessed"),
            has_one_loss=has_one_loss,
            has_one_path=_has_one(vote, "branches"),
            has_looped=vote.any("looped"),
            has_alike_results=_has_one(vote, "results"),
            has_alike_forms=not vote.sum("forms"),
        )


def as_a_range(name: str, marks: set[int]) -> dict[str, float]:
    """Give two numbers whose maxima show whether all marks are one, though a rank may have none."""
    return {name: max(marks, default=-1), f"least of {name}": MARKS - min(marks, default=MARKS + 1)}


def _has_one(vote: VoteResult, name: str) -> bool:
    return vote.max(name) < 0 or vote.max(name) == MARKS - vote.max(f"least of {name}")
