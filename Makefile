PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# pip leaves bytecode to the first import. Unless that may keep it, every process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal
# Two ranks on the CPU; on a machine with GPUs, one rank a GPU and at most two.
RANKS = $$($(BIN)/python -c 'import torch; print(min(torch.cuda.device_count(), 2) or 2)')

.PHONY: demo check test lint test-long test-gpu gpu bench

demo: $(VENV)/.has-examples
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node $(RANKS) examples/finetune_gpt2.py $(if $(TEXT),--text "$(TEXT)")

check: lint
	$(PYTEST) -p tests.no_processes

test: lint
	$(PYTEST)
	FMPT_TEST_GPU=1 $(PYTEST)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-long: $(VENV)/.has-dev
	FMPT_LONG=1 $(PYTEST) --timeout 7200
	FMPT_LONG=1 FMPT_TEST_GPU=1 $(PYTEST) --timeout 7200

# These two install and download nothing. They run in .venv if it exists, and else in PYTHON's own environment.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

test-gpu:
	FMPT_TEST_GPU=1 $(GPU_PYTHON) -m pytest -q

gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(WHEELS),--wheels "$(WHEELS)") $(if $(REPORT),--out "$(REPORT)") $(if $(PARTS),--parts $(PARTS))

bench: $(VENV)/.has-examples
	$(PIP) trl ninja setuptools wheel
	DS_ACCELERATOR=cpu $(PIP) --no-build-isolation deepspeed
	for name in speed skipping post_training finetune memory plans long_rows experts budget host_time overhead whole_batch one_line generation update tensor_parallel pipeline checkpoints export slow_link scale; do $(BIN)/python -m benchmarks.$$name || exit 1; done

$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[$*]'
	touch $@
