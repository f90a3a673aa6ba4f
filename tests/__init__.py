from tests import cuda  # noqa: F401  (a simulated device must come before torch)
