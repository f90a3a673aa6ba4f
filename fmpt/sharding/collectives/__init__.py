"""What a layout makes the ranks send: all-gathers of weights, reductions of gradients, and split products."""
