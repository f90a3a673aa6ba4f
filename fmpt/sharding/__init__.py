"""Where each weight lives, and how ranks exchange weights, gradients and activations."""
