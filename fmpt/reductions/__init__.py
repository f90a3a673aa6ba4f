"""The loss's reductions over rows: finding them, and giving each the whole batch's value and one piece's gradient."""
