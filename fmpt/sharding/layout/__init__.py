"""Where each value of a state lives: in which bucket, on which rank, and in which encoding."""
