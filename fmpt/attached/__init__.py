"""`fmpt.attach`: a state behind a user's own model and torch optimizer. The front ends are built on it."""
