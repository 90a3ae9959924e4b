# Every target but gpu-check and bench-cuda sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH"
NATIVE = $(shell find csrc tests benchmarks -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Most of what the packages hold is never imported, so Python compiles each file at its first import.
# It must then keep the result, or every process would compile torch again.
INSTALL := $(RUN) pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Two processes share the cores. So a test has one thread unless it asks for more, and a thread that waits must not spin.
PYTEST := $(RUN) OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE python -m pytest -n 2 --dist worksteal

.PHONY: demo demo-cuda test test-slow older-check lint format bench bench-cuda cuda-report install-check sanitize
.PHONY: gpu-check build modules arm-check windows-check macos-check clang-check wheel-check

# Until another target has set up the development tools, the demo builds only what this machine can run.
ifeq ($(wildcard .venv/tools)$(filter-out demo,$(MAKECMDGOALS)),)
export KVEXT_THIS_CPU_ONLY ?= 1
export KVEXT_CUDA ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),1,0)
endif

demo: .venv/kvext modules
	@$(RUN) python examples/demo.py

demo-cuda: build
	@$(RUN) python -m tests.pretend examples/demo_cuda.py

test: build
	$(PYTEST) -m 'not slow'

test-slow: build
	$(PYTEST) -m slow

# The GPU tests on older versions. They go in front of .venv's own,
# which hides pytest plugins that only the newer packages have.
OLDER ?= torch==2.11.0 transformers==5.17.0
older-check: build
	rm -rf build/older
	$(INSTALL) --target build/older $(OLDER)
	PYTHONPATH=$(CURDIR)/build/older PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p xdist.plugin $(or $(TESTS),-m 'gpu and not hub')

lint: build
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache
	@$(RUN) clang-format --dry-run --Werror $(NATIVE)

format: .venv/tools
	$(RUN) ruff check --fix-only .
	$(RUN) ruff format .
	@$(RUN) clang-format -i $(NATIVE)

bench: build .venv/peers build/openvino/ready
	$(RUN) python -m benchmarks.generation

install-check: build
	$(RUN) bash tests/install_check.sh

sanitize: build
	$(RUN) python -m tests.sanitizers

# PARTS=kernels leaves out the real weights.
arm-check: build
	$(RUN) bash tests/platforms/arm.sh $(PARTS)

windows-check macos-check clang-check wheel-check: %-check: build
	$(RUN) bash tests/platforms/$*.sh

cuda-report: build
	$(RUN) python -m tests.machine_code

# These two are for a machine with a GPU and no network: they use its own Python and tools.
# They take DEADLINE=SECONDS, OUT=FOLDER, REUSE=ARCHIVE and STAGES="a b".
ON_A_GPU = $(if $(DEADLINE),--deadline "$(DEADLINE)") $(if $(OUT),--out "$(OUT)") \
	$(if $(REUSE),--reuse "$(REUSE)") $(STAGES)
bench-cuda:
	exec $(PYTHON) -m benchmarks.on_cuda $(ON_A_GPU)

gpu-check:
	exec $(PYTHON) -m tests.gpu.check $(ON_A_GPU)

build: .venv/tools .venv/kvext modules

# This compiles only what has changed, in build/.
modules: .venv/base
	@$(RUN) python setup.py --quiet build_ext --inplace

# From source, so that llama.cpp is built for this processor.
.venv/peers: .venv/tools
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(RUN) pip install --quiet \
		--no-binary llama-cpp-python llama-cpp-python==0.3.36
	$(RUN) pip install --quiet --no-deps openvino==2026.4.1 openvino-tokenizers==2026.4.1.0 openvino-genai==2026.4.1.0
	$(RUN) pip install --quiet --no-deps ik-llama-cpp-python==0.1.5
	touch $@

# OpenVINO's exporter needs other versions than ours. Without its telemetry package it sends nothing.
build/openvino/ready:
	$(PYTHON) -m venv build/openvino
	build/openvino/bin/pip install --quiet torch==2.13.0 'optimum-intel[openvino]==2.4.0'
	build/openvino/bin/pip uninstall --quiet --yes torchvision openvino-telemetry
	touch $@

# The pinned torch, and what compiles the kernels.
.venv/base: requirements-dev.txt
	$(PYTHON) -m venv .venv
	@echo "Installing torch, then compiling the kernels: a few minutes, once."
	$(INSTALL) $$(grep -E '^(torch|cmake|ninja|pybind11|setuptools)\b' requirements-dev.txt)
	touch $@

.venv/tools: .venv/base
	$(INSTALL) -r requirements-dev.txt
	touch $@

# This waits for the modules, and for the tools if they are wanted, because it writes to the same folders.
.venv/kvext: .venv/base pyproject.toml | modules $(if $(filter-out demo,$(MAKECMDGOALS)),.venv/tools)
	$(INSTALL) --no-build-isolation --editable .
	touch $@
