PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# megatron-core's release follows Python's, so `test-versions` needs an environment for each of two.
OTHER_PYTHON ?= python3.12
OTHER_VENV ?= .venv-other

# What reads our exports in `test-runtimes`, beside the dependencies of $(VENV).
READERS ?= .venv-readers

# The oldest torch that we support, built for CUDA. It installs and rehearses without a GPU.
CUDA_TORCH := 2.11.0

# What megatron-core's release can change: its groups, schedules, buffers and optimizer, and what is saved of those.
ON_MEGATRON := tests/parallel tests/stored tests/convert/test_megatron.py tests/data/test_indexed.py tests/kernels/test_apex.py \
	tests/models/test_embedding.py tests/models/test_mlp.py tests/models/test_transformers.py \
	tests/training/test_checkpoint.py tests/training/test_precision.py tests/training/test_resume.py \
	tests/launch/test_plan.py::test_state_is_exact_for_models_with_every_option_between_them \
	tests/launch/test_plan.py::test_state_is_exact_where_the_gradients_fill_several_buckets

.PHONY: install cuda-torch gpu-kit train test test-slow test-long test-cuda test-gpu test-cluster test-s3 test-runtimes test-versions lint format reference
.PHONY: bench bench-checkpoint bench-data bench-convert bench-retro bench-optimizer bench-checks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[fp8,gguf,parquet,retrieval,s3,tensorboard,transformers,dev]"
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py +exp=tiny

# The quick and the slow tests run in this many processes, with a thread each.
WORKERS ?= 2
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal -m "not (slow or cuda or gpu or cluster or s3 or runtimes or versions)"

# Each process takes a test at a time, and the longest come first.
test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist load --maxschedchunk 1 -m "slow and not long"

# Whole training runs of the shipped MoE and RETRO experiments, for which CI has no time.
test-long: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) -m long

cuda-torch: .cuda/.torch-$(CUDA_TORCH)

# With `===`, pip does not take a CPU build of that release.
.cuda/.torch-%: | $(INSTALLED)
	rm -rf .cuda
	$(BIN)/python -m pip install --quiet --target .cuda "torch===$*"
	touch $@

test-cuda: $(INSTALLED) cuda-torch
	PYTHONPATH=$(abspath .cuda) $(BIN)/python -m pytest -q -m cuda tests/cuda

gpu-kit: $(INSTALLED)
	$(BIN)/python -m benchmarks.kit.pack gpu-kit

# Needs a GPU. DEVICE=cpu runs the same tests on the CPU, which shows only that they run through.
DEVICE ?= cuda
test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -q -m gpu --device=$(DEVICE)

# Needs root, and Debian's slurm-wlm, munge and iproute2.
test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -q -m cluster

# Needs SeaweedFS's `weed` on the PATH.
test-s3: $(INSTALLED)
	$(BIN)/python -m pytest -q -m s3

# Needs llama.cpp's programs on the PATH.
test-runtimes: $(INSTALLED) $(READERS)/.installed
	READERS_PYTHON=$(abspath $(READERS))/bin/python $(BIN)/python -m pytest -q -m runtimes

$(READERS)/.installed: | $(INSTALLED)
	$(BIN)/python -m venv $(READERS)
	realpath $(VENV)/lib/*/site-packages > $$(echo $(READERS)/lib/*/site-packages)/borrowed.pth
	$(READERS)/bin/python -m pip install transformers==4.57.6 "lm_eval[hf]==0.4.13"
	touch $@

test-versions: $(INSTALLED)
	$(MAKE) install PYTHON=$(OTHER_PYTHON) VENV=$(OTHER_VENV)
	$(OTHER_VENV)/bin/python -m pytest -q -m "not slow" $(ON_MEGATRON)
	OTHER_PYTHON=$(abspath $(OTHER_VENV))/bin/python $(BIN)/python -m pytest -q -m versions

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: $(INSTALLED)
	$(BIN)/python -m shardwright.conf.reference > docs/reference.md

# ARGS=--help lists the workloads.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.step $(ARGS)

bench-checkpoint: $(INSTALLED)
	$(BIN)/python -m benchmarks.checkpoint

bench-data: $(INSTALLED)
	$(BIN)/python -m benchmarks.data

bench-convert: $(INSTALLED)
	$(BIN)/python -m benchmarks.convert

bench-optimizer: $(INSTALLED)
	$(BIN)/python -m benchmarks.optimizer
	$(BIN)/python -m benchmarks.sharding

bench-checks: $(INSTALLED)
	$(BIN)/python -m benchmarks.checks

bench-retro: $(INSTALLED)
	$(BIN)/python -m benchmarks.retro
