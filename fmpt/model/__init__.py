"""The user's model as fmpt holds it: a weightless template, and shells that a state's weights are bound to."""
