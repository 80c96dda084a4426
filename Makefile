PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
# test-newest replays one in so many of the recordings that `make test` made; 1 replays them all.
REPLAY_EVERY ?= 5
BIN = .venv/bin
# Options for the target's own command, as in: make bench ARGS="--offline --batch 1"
ARGS ?=
# Without bytecode, each process that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest lint test-slow conformance executorch-suite fuzz bench bench-serving bench-overheads bench-training bench-quantization bench-generation bench-op-shapes notebook ops-list schemas

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits/demo.py

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --quick-xla -q $(ARGS)

test-newest: .venv-newest/installed
	.venv-newest/bin/pytest -p tests.without_torch --replay-every $(REPLAY_EVERY) -n 2 -q $(ARGS)

# Each extra, with the newest libraries that it admits and without torch, does its main job.
EXTRAS = $(patsubst tests/extras/check_%.py,%,$(wildcard tests/extras/check_*.py))
.PHONY: test-extras extras-recording
.PRECIOUS: .cache/extras/%/installed
test-extras: $(EXTRAS:%=test-extra-%)

test-extra-%: .cache/extras/%/installed
	.cache/extras/$*/bin/pytest -q tests/extras/check_$*.py $(ARGS)

test-extra-generate: extras-recording
extras-recording: .venv/installed
	$(BIN)/python -m tests.extras.record .cache/extras/recording

.cache/extras/%/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q --no-compile -e ".[$*]" pytest
	touch $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

conformance: .venv/installed
	$(BIN)/python -m tests.conformance all $(ARGS)

executorch-suite: .venv/installed
	$(BIN)/python -m tests.backend.suite $(ARGS)

fuzz: .venv/installed
	$(BIN)/python -m tests.fuzz $(ARGS)

# The native kernels' properties, on EFFORT times as many examples as `make test` has, and on new ones each time.
.PHONY: test-native test-aarch64
test-native: .venv/installed
	NATIVE_EFFORT=$(or $(EFFORT),20) $(BIN)/pytest -q tests/native $(ARGS)

# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
test-aarch64: .venv/installed
	NATIVE_TARGETS="qemu qemu-without-dot" NATIVE_EFFORT=$(or $(EFFORT),5) $(BIN)/pytest -q tests/native -k qemu $(ARGS)

# For a machine with a GPU. It installs nothing: it runs this checkout with PYTHON, or else with .venv if that exists.
.PHONY: gpu-check
gpu-check: GPU_PYTHON = $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
gpu-check:
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/ir:$(CURDIR)/kernels_jax$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

# torchvision is built against a CUDA torch, so it has an environment of its own, of about 6 GB.
.PHONY: test-torchvision
test-torchvision: .cache/torchvision/installed
	.cache/torchvision/bin/pytest -q tests/kernels/test_torchvision.py $(ARGS)

.cache/torchvision/installed: pyproject.toml
	$(PYTHON) -m venv .cache/torchvision
	.cache/torchvision/bin/pip install -q --no-compile torch==2.14.1 torchvision==0.29.1 pytest -e .
	touch $@

bench: .venv/bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-serving: .venv/bench-installed
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-overheads: .venv/installed
	$(BIN)/python -m benchmarks.overheads

bench-training: .venv/bench-installed
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-quantization: .venv/bench-installed
	$(BIN)/python -m benchmarks.quantization $(ARGS)

# Needs cmake and a C++ compiler, to build llama.cpp once.
bench-generation: .venv/installed
	$(BIN)/python -m benchmarks.generation $(ARGS)

.PHONY: bench-perplexity bench-token-counts
bench-perplexity: .venv/installed
	$(BIN)/python -m benchmarks.perplexity

bench-token-counts: .venv/installed
	$(BIN)/python -m benchmarks.token_counts

bench-op-shapes: .venv/bench-installed
	$(BIN)/python -m benchmarks.op_shapes $(ARGS)

notebook: .venv/installed
	$(BIN)/pip install -q jupyterlab
	$(BIN)/jupyter lab notebooks

ops-list: .venv/installed
	$(BIN)/python scripts/write_ops_list.py

schemas: .venv/installed
	$(BIN)/python scripts/write_schemas.py

.PHONY: sharing
sharing: .venv/installed
	$(BIN)/python scripts/write_sharing.py $(ARGS)

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

# The newest JAX that pyproject.toml admits. Leaving torch out saves gigabytes, and proves that exjax runs without it.
.venv-newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --no-compile "pip>=25.1"
	.venv-newest/bin/pip install -q --no-compile --upgrade --upgrade-strategy eager -e . --group without-torch
	touch $@

# torch goes in first and alone, or another package's requirement would pick the newest CUDA build.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1" torch==2.13.0
	$(BIN)/pip install -q -e . --group dev
	touch $@

# A peer that cannot be installed is skipped, and the benchmark says so.
.venv/bench-installed: .venv/installed
	-$(BIN)/pip install -q --retries 0 --group bench && touch $@
