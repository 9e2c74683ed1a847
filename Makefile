# Needs Python 3.11 to 3.13, make and a C++ compiler, and for a GPU its driver.
# Everything else goes into .venv.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
CUDA_ARCHS ?= 80 90

BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip install
INSTALL := $(INSTALLER) --constraint constraints.txt
# The extra gloo without its requirements, which are large and which Tandem never imports.
INSTALL_GLOO := $(INSTALL) --no-deps xoscar

PROBE := $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -P ops/driver.py 2>/dev/null
# Paddle's two builds share their files, so the one for the CPU must not go over the one for GPUs.
ifneq ($(wildcard .venv/lib/python*/site-packages/paddlepaddle_gpu-*.dist-info),)
override EXTRAS := gpu,nvidia
else
EXTRAS := $(shell $(PROBE) && echo cuda || echo cpu)
endif
SERVE := .venv/.serve-$(EXTRAS)

# A GPU has the memory for only one test at a time.
TEST_WORKERS ?= $(if $(filter cpu,$(EXTRAS)),2,0)
# Beside another worker, OpenMP's threads would spin, and Ray's actors starve at their low priority.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 RAY_worker_niceness=0 $(BIN)/pytest \
	--numprocesses $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder

CXX_SOURCES = $(shell find csrc tests benchmarks -regextype egrep -regex '.*\.(h|cc|cu|cuh)')
# The extra nvidia, for `make cuda`. Among the other packages it would make Tandem insist on a GPU.
NVCC_WHEELS := .venv/nvcc
# The libraries that write quantized checkpoints. transformers behaves differently if it finds them.
QUANTIZERS := .venv/quantizers

.PHONY: setup serve test lint cuda

setup: $(SERVE)

# exec, so that a signal to make reaches the server.
serve: setup
	exec $(BIN)/tandem serve $(MODEL) $(ARGS)

# With ARGS it is plain pytest. Without, both passes run, and a failure in either fails it.
test: .venv/.dev .venv/.quantizers
ifneq ($(strip $(ARGS)),)
	$(BIN)/pytest $(ARGS)
else
	$(PARALLEL_PYTEST) -m 'not serial'; status=$$?; $(BIN)/pytest -m serial && exit $$status
endif

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tandem -p benchmarks -p examples
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

# Compiles the CUDA kernels for Ampere and Hopper. Needs neither a GPU nor a CUDA toolkit.
cuda: .venv/.nvcc
	for arch in $(CUDA_ARCHS); do \
		PYTHONPATH=$(NVCC_WHEELS) $(BIN)/tandem build --cuda-arch $$arch || exit; \
	done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo 'Tandem needs Python 3.11, 3.12 or 3.13; name one with PYTHON=...' >&2; exit 1; }
	$(PYTHON) -m venv .venv

$(SERVE): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS)]'
	$(if $(filter cpu,$(EXTRAS)),$(INSTALL_GLOO) || echo 'Gloo did not install; CPU actors cannot span nodes.' >&2)
	touch $@

.venv/.dev: $(SERVE)
	$(INSTALL) --editable '.[$(EXTRAS),torch,dev]'
	$(INSTALL_GLOO)
	$(INSTALL) --editable '.[mooncake]' || echo 'Mooncake did not install; its tests will skip.' >&2
	touch $@

.venv/.nvcc: $(SERVE)
	rm -rf $(NVCC_WHEELS)
	$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["optional-dependencies"]["nvidia"], sep="\n")' <pyproject.toml >$@.txt
	$(INSTALL) --target $(NVCC_WHEELS) --requirement $@.txt
	touch $@

.venv/.quantizers: .venv/.dev
	rm -rf $(QUANTIZERS)
	$(BIN)/python -c 'import sys, tomllib; groups = tomllib.load(sys.stdin.buffer)["dependency-groups"]; \
		print(*groups["quantizers"], sep="\n")' <pyproject.toml >$@.txt
	$(INSTALL) --no-deps --no-compile --target $(QUANTIZERS) --requirement $@.txt && touch $@ || \
		{ rm -rf $(QUANTIZERS); echo 'The quantizers did not install; their tests will skip.' >&2; }
