PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
# test-newest replays one in so many of the recordings that `make test` made; 1 replays them all.
REPLAY_EVERY ?= 5
BIN = .venv/bin
# Options for the target's own command, as in: make bench ARGS="--offline --batch 1"
ARGS ?=
# uv installs several times as fast as pip. It writes no bytecode, so only what is imported is ever compiled.
UV = .cache/uv/bin/uv
INSTALL = $(UV) pip install -q --python $(@D)
# Without bytecode, each process that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest lint test-slow conformance executorch-suite fuzz bench bench-serving bench-overheads bench-training bench-quantization bench-generation bench-op-shapes notebook ops-list schemas

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits/demo.py

# Each worker has one core, on which more threads of torch's or NumPy's would only spin.
test test-optimized test-newest: export OMP_NUM_THREADS = 1

# pytest's capture of logs would switch on torch's tracing of each export.
# ARGS may choose some of the tests, so only a run without it must have tested every kernel.
test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile --quick-xla -p no:logging -q $(or $(ARGS),-p tests.every_kernel)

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

.cache/extras/%/installed: pyproject.toml | $(UV)
	$(NEWEST_PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL) -e ".[$*]" pytest
	touch $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

# The README's commands for a language model, in a new environment. They download torch and the model.
.PHONY: test-readme
test-readme: .venv/installed
	$(BIN)/pytest -m slow tests/test_packaging.py -k readme $(ARGS)

# What `make test` runs, but with XLA's default options.
.PHONY: test-optimized
test-optimized: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -q $(ARGS)

conformance: .venv/installed
	$(BIN)/python -m tests.conformance all $(ARGS)

# Every generating class of transformers in a tiny form. It writes the tables of docs/architectures.md.
.PHONY: architectures
architectures: export OMP_NUM_THREADS = 1
architectures: .venv/installed
	$(BIN)/python -m tests.architectures $(ARGS)

executorch-suite: .venv/installed
	$(BIN)/python -m tests.backend.suite $(ARGS)

fuzz: .venv/installed
	$(BIN)/python -m tests.fuzz $(ARGS)

# The native kernels' properties, on at least EFFORT times as many examples as `make test` has, and on new ones each time.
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

# For any machine. JAX's CUDA plugin and NVIDIA's assembler take 600 MB, and must not be among .venv's packages.
.PHONY: gpu-compile
gpu-compile: .cache/h100/installed
	PYTHONPATH="$(CURDIR)/.cache/h100" $(BIN)/python -m tests.devices.compiling $(ARGS)

.cache/h100/installed: .venv/installed | $(UV)
	rm -rf $(@D)
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
	$(UV) pip install -q --python .venv --target $(@D) --no-deps \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	touch $@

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

.PHONY: bench-scan
bench-scan: .venv/installed
	$(BIN)/python -m benchmarks.scan $(ARGS)

bench-quantization: .venv/bench-installed
	$(BIN)/python -m benchmarks.quantization $(ARGS)

# Needs cmake and a C++ compiler, to build llama.cpp once.
bench-generation: .venv/installed
	$(BIN)/python -m benchmarks.generation $(ARGS)

.PHONY: bench-large bench-perplexity bench-token-counts
bench-large: .venv/installed
	$(BIN)/python -m benchmarks.large $(ARGS)

bench-perplexity: .venv/installed
	$(BIN)/python -m benchmarks.perplexity

bench-token-counts: .venv/installed
	$(BIN)/python -m benchmarks.token_counts

bench-op-shapes: .venv/bench-installed
	$(BIN)/python -m benchmarks.op_shapes $(ARGS)

notebook: .venv/installed | $(UV)
	$(UV) pip install -q --python .venv jupyterlab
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

# All that CI installs.
.PHONY: environments
environments: .venv/installed .venv-newest/installed $(EXTRAS:%=.cache/extras/%/installed)

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install -q uv

# The newest JAX that pyproject.toml admits. Leaving torch out saves gigabytes, and proves that exjax runs without it.
.venv-newest/installed: pyproject.toml | $(UV)
	$(NEWEST_PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL) -e . --group without-torch
	touch $@

# torch goes in first and by pip, whose settings may lead to a CPU build. uv does not read them.
.venv/installed: pyproject.toml | $(UV)
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip install -q --no-compile --no-deps torch==2.13.0
	$(INSTALL) -e . --group dev
	touch $@

# A peer that cannot be installed is skipped, and the benchmark says so.
.venv/bench-installed: .venv/installed | $(UV)
	-$(INSTALL) --group bench && touch $@
