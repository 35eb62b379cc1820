# `make demo`, `make test` and `make lint` each set up .venv first, once. Choose its Python with PYTHON=...

PYTHON ?= python3.11 python3.12 python3.10 python3 python
PORTS ?= ../shared/ports
GPU_PYTHON ?= $(or $(wildcard .venv-torch/bin/python .venv-paddle/bin/python),python3)
DEVICE ?= cuda
BIN := .venv/bin
INSTALLED := .venv/installed
SUPPORTED := import sys, ensurepip; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))

# One thread each, since the pools of two processes would spin for the same cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# The tests that start many processes, or run many or large models.
SLOW_0 := tests/commands/compare/test_patch.py tests/test_examples.py tests/commands/compare/test_mutants.py tests/searching/test_search.py
SLOW_1 := tests/ranks/test_jobs.py tests/commands/compare/test_operators.py tests/reproducers tests/commands/compare/test_decoding.py
SLOW_1 += tests/commands/test_loops.py tests/conversion/test_libraries.py tests/commands/compare/test_failures_earn_nothing.py
SLOW_2 := tests/commands/compare/test_large_models.py tests/sides/test_workers.py tests/testing/test_plugin.py tests/cli/test_watch.py tests/commands/compare/test_raising.py
SLOW_2 += tests/searching/test_planted.py

.PHONY: demo test test-slow test-gpu test-pretrained lint bench bytecode install gpu

# The demo's port has faults on purpose, so the right status is 1, for a mismatch.
demo: $(INSTALLED)
	cd examples/port && ../../$(BIN)/onnxdiff compare model_paddle model_torch --input x.npy --sync-weights; test $$? -eq 1

test: bytecode
	$(PYTEST) $(addprefix --ignore=,$(SLOW_0) $(SLOW_1) $(SLOW_2))

# TURN=0, 1 or 2 runs a third of them.
test-slow: bytecode
	$(PYTEST) $(foreach turn,$(or $(TURN),0 1 2),$(SLOW_$(turn)))

# In each environment that `make gpu` has made, or with the Pythons in GPU_PYTHON. DEVICE=cpu tries the tests themselves.
test-gpu:
	@rm -f gpu-report.txt; status=0; \
	for python in $(GPU_PYTHON); do \
		"$$python" -c "import pytest" 2>/dev/null || "$$python" -m pip install --quiet pytest; \
		"$$python" -m pytest tests/gpu --device $(DEVICE) --summary gpu-report.txt --tb=short || status=1; \
	done; \
	cat gpu-report.txt; echo "To report a failure, paste gpu-report.txt."; exit $$status

# The examples that download pretrained models.
test-pretrained: $(INSTALLED) | .venv-formers/bin/pip
	$(BIN)/python -m pip install --quiet transformers
	.venv-formers/bin/python -m pip install --quiet --editable ".[paddle]" paddleformers==1.2.0
	FORMERS="$(CURDIR)/.venv-formers" $(BIN)/python -m pytest -m pretrained tests/test_examples.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# ROWS="edit one-call" runs only those rows, and ROUNDS=1 runs each once.
# The real ports bring PaddleFormers, and the module that lets it import beside transformers.
bench: bytecode
	$(BIN)/python -m pip install --quiet padiff==0.2.0 pyyaml
	test ! -e $(PORTS)/run || test -e .venv/ports/installed || $(PORTS)/run llama
	PYTHONPATH="$(abspath $(PORTS))/support:$(CURDIR)/.venv/ports" \
		$(BIN)/python benchmarks/speed.py --rounds $(or $(ROUNDS),3) $(ROWS)

install: $(INSTALLED)

# An installed package has its bytecode. An editable one may not, and each worker would then compile it again.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q onnxdiff converters

# torch's and Paddle's GPU builds bring different releases of NVIDIA's libraries, under the same file names.
# Paddle's CPU build brings none, so it can stand beside torch.
gpu: | $(if $(PADDLE_INDEX),.venv-torch/bin/pip .venv-paddle/bin/pip)
	$(if $(PADDLE_INDEX),,$(error Run make gpu PADDLE_INDEX=URL, with the package index that Paddle's installation guide gives for your CUDA version))
	.venv-paddle/bin/python -m pip install "paddlepaddle-gpu>=3.1" --index-url "$(PADDLE_INDEX)"
	.venv-paddle/bin/python -m pip install --editable ".[paddle-gpu]"
	.venv-torch/bin/python -m pip install --editable ".[gpu]" "paddlepaddle>=3.1"
	@echo "Now run: .venv-torch/bin/onnxdiff compare PADDLE_MODEL TORCH_MODEL --input x.npy --device cuda --python-a .venv-paddle"

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

# Each candidate is run, since a version manager's shim can exist without its Python.
$(BIN)/pip .venv-torch/bin/pip .venv-paddle/bin/pip .venv-formers/bin/pip:
	@for python in $(PYTHON); do \
		if "$$python" -c '$(SUPPORTED)' 2>/dev/null; then \
			echo "$$python -m venv $(@:/bin/pip=)"; exec "$$python" -m venv $(@:/bin/pip=); \
		fi; \
	done; \
	echo "onnxdiff needs Python 3.10, 3.11 or 3.12 with its venv module, because paddle2onnx supports no other." >&2; \
	echo "Install one, or name it: make PYTHON=/path/to/python3.11" >&2; \
	exit 1
