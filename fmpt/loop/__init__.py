"""A whole job around the step: `fit` and `predict`."""
