# Needs Python 3.11 or newer, make and a C++ compiler. Everything else goes into .venv.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
CUDA_ARCHS ?= 80 90

BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip install
INSTALL := $(INSTALLER) --constraint constraints.txt

.PHONY: setup serve test lint cuda

setup: .venv/.serve

# exec, so that a signal to make reaches the server.
serve: setup
	exec $(BIN)/tandem serve $(MODEL) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tandem -p benchmarks
	$(BIN)/lint-imports

# Compiles the CUDA kernels for Ampere and Hopper. Needs nvcc but no GPU.
cuda: .venv/.cublas
	for arch in $(CUDA_ARCHS); do $(BIN)/tandem build --cuda-arch $$arch || exit; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Tandem needs Python 3.11 or newer; name one with PYTHON=...' >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[cpu]'
	touch $@

.venv/.dev: .venv/.serve
	$(INSTALL) --editable '.[cpu,torch,dev]'
	$(INSTALL) --editable '.[mooncake]' || echo 'Mooncake did not install; its tests will skip.' >&2
	touch $@

.venv/.cublas: .venv/.serve
	$(INSTALL) nvidia-cublas
	touch $@
