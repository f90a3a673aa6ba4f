"""The whole batch's result from its pieces: observes the loss, cuts only what may be cut, and runs the passes."""
