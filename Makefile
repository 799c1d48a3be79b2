PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# The main environment also gets `tasks`, which needs a newer pyarrow than the oldest that we support.
EXTRAS := gguf,parquet,retrieval,s3,tensorboard,transformers,dev

# megatron-core's release follows Python's, so `test-versions` needs a second environment. That one has the oldest
# release of every dependency that pyproject.toml allows.
OTHER_PYTHON ?= python3.12
OTHER_VENV ?= .venv-other

# What reads our exports in `test-runtimes`, beside the dependencies of $(VENV).
READERS ?= .venv-readers

# datatrove, likewise. It needs a newer huggingface-hub than transformers 4 allows.
DATATROVE ?= .venv-datatrove

# OLMo-core and torchtitan, likewise.
PEERS ?= .venv-peers

# The oldest torch that we support, and the range of which pip takes the newest. Their CUDA builds need no GPU.
TORCH_RANGE := $(shell grep -o 'torch>=[0-9.]*,<[0-9.]*' pyproject.toml)
FLA_RANGE := $(shell grep -o 'fla-core>=[0-9.]*,<[0-9.]*' pyproject.toml)
CUDA_TORCH := $(shell echo '$(TORCH_RANGE)' | sed 's/.*=//; s/,.*//')

# What megatron-core's release can change: its groups, schedules, buffers and optimizer, and what is saved of those.
ON_MEGATRON := tests/parallel tests/stored tests/convert/test_megatron.py tests/data/test_indexed.py tests/kernels/test_apex.py \
	tests/models/test_embedding.py tests/models/test_mlp.py tests/models/test_transformers.py \
	tests/training/test_checkpoint.py tests/training/test_precision.py tests/training/test_resume.py \
	tests/launch/test_plan.py::test_state_is_exact_for_models_with_every_option_between_them \
	tests/launch/test_plan.py::test_state_is_exact_where_the_gradients_fill_several_buckets
# What calls the other dependencies.
ON_LIBRARIES := tests/conf tests/data/test_prepare.py tests/data/test_documents.py tests/data/test_http.py \
	tests/data/test_retrieval.py tests/convert/test_other_formats.py tests/convert/test_release.py tests/loggers \
	tests/data/test_tokenizers.py tests/report/test_report.py

.PHONY: install cuda-torch gpu-kit train test test-slow test-long test-cuda test-gpu test-cluster test-s3 test-runtimes
.PHONY: test-versions test-install test-peers lint format reference
.PHONY: bench bench-checkpoint bench-data bench-convert bench-retro bench-optimizer bench-overlap bench-checks bench-distill bench-bucket

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$(EXTRAS),tasks]"
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py +exp=tiny

# Tests run in this many processes, with a thread each. On two cores, the third fills the time in which ranks wait.
WORKERS ?= 3
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal -m "not (slow or cuda or gpu or cluster or s3 or runtimes or versions or install or peers)"

# Each process takes a test at a time, and the longest come first.
test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist load --maxschedchunk 1 -m "slow and not long"

# CI has no time for these: whole training runs, the longest tests on the mock GPU, and 50 kills of pods.
# The last needs what test-cluster does.
test-long: $(INSTALLED) cuda-torch
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) -m long

cuda-torch: .cuda/.torch-$(CUDA_TORCH)

# With `===`, pip does not take a CPU build of that release.
.cuda/.torch-%: pyproject.toml | $(INSTALLED)
	rm -rf .cuda
	$(BIN)/python -m pip install --quiet --target .cuda "torch===$*" "$(FLA_RANGE)"
	touch $@

.cuda-newest/.installed: pyproject.toml | $(INSTALLED)
	rm -rf .cuda-newest
	$(BIN)/python -m pip install --quiet --target .cuda-newest "$(TORCH_RANGE)" "$(FLA_RANGE)"
	touch $@

CUDA_PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal tests/cuda
test-cuda: $(INSTALLED) cuda-torch .cuda-newest/.installed
	PYTHONPATH=$(abspath .cuda) $(CUDA_PYTEST) -m "cuda and not long"
	PYTHONPATH=$(abspath .cuda-newest) $(CUDA_PYTEST) -m "cuda and newest"

test-install: $(INSTALLED)
	$(BIN)/python -m pytest -q -m install tests/test_install.py

gpu-kit: $(INSTALLED)
	$(BIN)/python -m benchmarks.kit.pack gpu-kit

# Needs a GPU. DEVICE=cpu runs the same tests on the CPU, which shows only that they run through.
DEVICE ?= cuda
test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -q -m gpu --device=$(DEVICE)

# Needs root, Debian's slurm-wlm, munge, iproute2 and nginx-light, and SeaweedFS's `weed` on the PATH.
test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -q -m cluster

# Needs SeaweedFS's `weed` on the PATH.
test-s3: $(INSTALLED)
	$(BIN)/python -m pytest -q -m s3

# Needs llama.cpp's programs on the PATH.
test-runtimes: $(INSTALLED) $(READERS)/.installed $(DATATROVE)/.installed
	READERS_PYTHON=$(abspath $(READERS))/bin/python DATATROVE_PYTHON=$(abspath $(DATATROVE))/bin/python \
		$(BIN)/python -m pytest -q -m runtimes

# A new environment that also sees the packages of $(VENV).
borrowing = $(BIN)/python -m venv $(1) && \
	realpath $(VENV)/lib/*/site-packages > $$(echo $(1)/lib/*/site-packages)/borrowed.pth

$(READERS)/.installed: | $(INSTALLED)
	$(call borrowing,$(READERS))
	$(READERS)/bin/python -m pip install transformers==4.57.6 "lm_eval[hf]==0.4.13"
	touch $@

$(DATATROVE)/.installed: | $(INSTALLED)
	$(call borrowing,$(DATATROVE))
	$(DATATROVE)/bin/python -m pip install datatrove==0.10.1 orjson regex spacy xxhash
	touch $@

$(OTHER_VENV)/.installed: pyproject.toml
	test -x $(OTHER_VENV)/bin/python || $(OTHER_PYTHON) -m venv $(OTHER_VENV)
	sed -nE '/^requires =/d; s/.*"([A-Za-z0-9.-]+)(\[[a-z]+\])?>=([0-9.]+),.*/\1==\3/p' pyproject.toml \
		> $(OTHER_VENV)/oldest.txt
	$(OTHER_VENV)/bin/python -m pip install --constraint $(OTHER_VENV)/oldest.txt --editable ".[$(EXTRAS)]"
	touch $@

test-versions: $(INSTALLED) $(OTHER_VENV)/.installed
	$(OTHER_VENV)/bin/python -m pytest -q -m "not slow" $(ON_MEGATRON) $(ON_LIBRARIES)
	OTHER_PYTHON=$(abspath $(OTHER_VENV))/bin/python $(BIN)/python -m pytest -q -m versions

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: $(INSTALLED)
	$(BIN)/python -m shardwright.launch.reference > docs/reference.md

$(PEERS)/.installed: benchmarks/peers.txt | $(INSTALLED)
	$(call borrowing,$(PEERS))
	$(PEERS)/bin/python -m pip install --requirement benchmarks/peers.txt
	touch $@

# The torch of constraints.txt is the newest that OLMo-core allows. This has its CUDA build, if $(VENV) has not.
.cuda-peers/.installed: constraints.txt | $(INSTALLED)
	rm -rf .cuda-peers && mkdir .cuda-peers
	$(BIN)/python -c "import torch; exit(not torch.version.cuda)" || \
		$(BIN)/python -m pip install --quiet --target .cuda-peers "$$(sed -n 's/^torch==/torch===/p' constraints.txt)"
	$(BIN)/python -m pip install --quiet --target .cuda-peers "$(FLA_RANGE)"
	touch $@

test-peers: $(PEERS)/.installed cuda-torch .cuda-newest/.installed
	PEERS_PYTHON=$(abspath $(PEERS))/bin/python $(BIN)/python -m pytest -q -m peers tests/test_gpu_commands.py

# ARGS=--help lists the workloads.
bench: $(PEERS)/.installed .cuda-peers/.installed
	PYTHONPATH=$(abspath .cuda-peers) $(PEERS)/bin/python -m benchmarks.step $(ARGS)

bench-checkpoint: $(INSTALLED)
	$(BIN)/python -m benchmarks.checkpoint

# Needs SeaweedFS's `weed` on the PATH.
bench-bucket: $(INSTALLED)
	$(BIN)/python -m benchmarks.bucket

bench-data: $(INSTALLED)
	$(BIN)/python -m benchmarks.data

bench-overlap: $(INSTALLED)
	$(BIN)/python -m benchmarks.overlap

bench-convert: $(INSTALLED)
	$(BIN)/python -m benchmarks.convert

bench-optimizer: $(INSTALLED)
	$(BIN)/python -m benchmarks.optimizer
	$(BIN)/python -m benchmarks.sharding

bench-checks: $(INSTALLED)
	$(BIN)/python -m benchmarks.checks

bench-retro: $(INSTALLED)
	$(BIN)/python -m benchmarks.retro

bench-distill: $(INSTALLED)
	$(BIN)/python -m benchmarks.distill
