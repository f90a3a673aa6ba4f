PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Two ranks on the CPU; on a machine with GPUs, one rank a GPU and at most two.
RANKS = $$($(BIN)/python -c 'import torch; print(min(torch.cuda.device_count(), 2) or 2)')

.PHONY: demo test lint test-long test-gpu gpu bench

demo: $(VENV)/.has-examples
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node $(RANKS) examples/finetune_gpt2.py $(if $(TEXT),--text "$(TEXT)")

test: lint
	$(BIN)/pytest -q

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-long: $(VENV)/.has-dev
	FMPT_KILLS=100 $(BIN)/pytest -q --timeout 7200 --hypothesis-profile long tests/laws/test_properties.py tests/test_fuzz.py tests/checkpoint/test_kills.py

# These two need no network once the set-up is there. BIN=... runs them in an environment that already exists.
test-gpu:
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "there is no GPU"'
	FMPT_TEST_GPU=1 $(BIN)/python -m pytest -q -m gpu tests/ops/test_gpu.py tests/test_on_gpu.py

gpu: test-gpu
	$(BIN)/python -m benchmarks.update
	$(BIN)/python -m benchmarks.speed --models gpt2-124m llama-1b --tokens 1x256 4x1024 --accum 1 --zero 0 3 --rounds 5

bench: $(VENV)/.has-examples
	$(PIP) ninja setuptools wheel
	DS_ACCELERATOR=cpu $(PIP) --no-build-isolation deepspeed
	for name in update overhead speed stages memory checkpoints tensor_parallel scale convergence; do $(BIN)/python -m benchmarks.$$name || exit 1; done

$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[$*]'
	touch $@
