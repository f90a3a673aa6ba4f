"""Python imports this as it starts, in the programs that `reach_child_processes` has put it before."""

import os

from tests import cuda

if "WORLD_SIZE" in os.environ:
    cuda.prepare_rank(int(os.environ["WORLD_SIZE"]))
