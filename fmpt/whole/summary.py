"""Says in words what a step has observed of its loss, and what that costs."""

from fmpt.step.recipe import Recipe
from fmpt.whole.observed import Observed


def what_was_observed(recipe: Recipe) -> list[str]:
    """Describe the loss as the step's training calls have found it, or else its evaluations."""
    observed = recipe.last_observed.get(True) or recipe.last_observed.get(False)
    if observed is None:
        return []
    return [*_described(observed), *sorted(observed.notes)]


def treats_batches_alone(recipe: Recipe) -> bool:
    """Tell whether evaluations have shown that a piece's rows need nothing of the other pieces in their call."""
    observed = recipe.last_observed.get(False)
    return observed is not None and bool(observed.understood) and not observed.roles.levels


def _described(observed: Observed) -> list[str]:
    roles = observed.roles
    if not observed.understood:
        return []
    count = sum(role.splits for role in roles.by_place.values())
    lines = [f"Observed: the loss has {count} reduction(s) over rows, which are taken over the whole batch."]
    if roles.is_opaque:
        lines.append("The count of one mean cannot be seen, so microbatches count by weight=, or else by their rows.")
    reasons = sorted(filter(None, observed.units.values()))
    if reasons and not observed.notes:
        lines.append(f"Rows belong together within each microbatch: {reasons[0]}.")
    forward = max(roles.levels, roles.loss_levels if observed.needs_totals else 0)
    if not forward:
        return [*lines, "That costs no further pass."]
    cost = f"{forward} further forward pass(es)"
    if not observed.needs_the_model:
        cost += " without the model's arithmetic"
    if roles.depth:
        cost += f" and {roles.depth} with backward"
    return [*lines, f"That costs {cost} where a rank has several microbatches, and else an all-reduce for each."]
