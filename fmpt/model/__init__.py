"""The user's model as a function: a template without weights, and copies that a state's weights are bound to."""
