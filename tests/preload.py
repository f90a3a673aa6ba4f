"""What the server that forks test ranks imports once for all of them."""

import gc

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import tests.oracle  # noqa: F401

gc.freeze()  # or each rank's first collection would copy all of the server's pages
