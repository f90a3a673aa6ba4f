"""Computing in 16 bits: the autocast policy, and the loss scale."""
