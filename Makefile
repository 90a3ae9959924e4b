# Every target but gpu-check and bench-cuda sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH"
NATIVE = $(shell find csrc tests benchmarks -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo demo-cuda test older-check lint format bench bench-cuda cuda-report install-check sanitize gpu-check build
.PHONY: arm-check windows-check macos-check clang-check wheel-check

demo: build
	@$(RUN) python examples/demo.py

demo-cuda: build
	@$(RUN) python -m tests.pretend examples/demo_cuda.py

# Two processes share the cores, so a thread that waits must not spin.
test: build
	$(RUN) OMP_WAIT_POLICY=PASSIVE python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# The GPU tests on older versions. They go in front of .venv's own,
# which hides pytest plugins that only the newer packages have.
OLDER ?= torch==2.11.0 transformers==5.17.0
older-check: build
	rm -rf build/older
	$(RUN) pip install --quiet --target build/older $(OLDER)
	$(RUN) PYTHONPATH=$(CURDIR)/build/older OMP_WAIT_POLICY=PASSIVE PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		python -m pytest -p xdist.plugin -n 2 --dist loadfile $(or $(TESTS),-m 'gpu and not hub')

lint: build
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache
	@$(RUN) clang-format --dry-run --Werror $(NATIVE)

format: .venv/ready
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

build: .venv/ready
	@$(RUN) python setup.py --quiet build_ext --inplace

# From source, so that llama.cpp is built for this processor.
.venv/peers: .venv/ready
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(RUN) pip install --quiet \
		--no-binary llama-cpp-python llama-cpp-python==0.3.36
	$(RUN) pip install --quiet --no-deps openvino==2026.4.1 openvino-tokenizers==2026.4.1.0 openvino-genai==2026.4.1.0
	touch $@

# OpenVINO's exporter needs other versions than ours. Without its telemetry package it sends nothing.
build/openvino/ready:
	$(PYTHON) -m venv build/openvino
	build/openvino/bin/pip install --quiet torch==2.13.0 'optimum-intel[openvino]==2.4.0'
	build/openvino/bin/pip uninstall --quiet --yes torchvision openvino-telemetry
	touch $@

# Editable, and built in build/, so that `make build` compiles only what has changed.
.venv/ready: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	@echo "Installing the tools, then compiling the kernels: a few minutes, once."
	$(RUN) pip install --quiet -r requirements-dev.txt
	$(RUN) pip install --quiet --no-build-isolation --editable .
	touch $@
