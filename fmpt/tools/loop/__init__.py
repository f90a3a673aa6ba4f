"""A whole job around the step: `fit`, its callbacks, and `predict`."""
