"""Runs a mixture's experts where their weights are quantised, split, or spread over ranks.

`find.py` finds them. `layer.py` stands in for transformers' experts as a whole, and `weight.py` for each product of any
other model's. Both make a task of `tasks.py`, which `routed.py` runs here or sends to the ranks that hold the experts.
"""
