PYTHON ?= python3
BIN := .venv/bin
NEEDS_ENGINE := --config-settings cmake.define.TRIMTAB_NEEDS_ENGINE=ON
INSTALL := $(BIN)/pip install --disable-pip-version-check --quiet --constraint constraints.txt
ENGINE := $(wildcard $(addprefix engine/,*.* kernels/* patches/*/*))

.PHONY: serve test lint test-oldest test-peers test-processors test-trained test-vllm test-gpu gpu sweep bench docs constraints wheel pin

serve: .venv/installed  ## Serve MODEL (by default a small one) with the flags in ARGS.
	$(BIN)/trimtab serve $(MODEL) $(ARGS)

test: lint  ## The linters and the quick suite, on the real model.
	$(BIN)/pytest $(ARGS)

lint: .venv/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: .venv/tested  ## The quick suite on the oldest Numba and llguidance that pyproject.toml admits.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest numba==0.65.0 llvmlite==0.47.0 llguidance==1.7.6
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest $(ARGS)

test-peers: .venv/tested  ## Against real llama-server, Ollama, Chromium and agent frameworks.
	$(INSTALL) --editable '.[peers]'
	$(BIN)/pytest -m peers $(ARGS)

test-processors: .venv/tested  ## The edited kernels on Arm, under QEMU, and on older x86.
	$(BIN)/pytest -m processors -o faulthandler_timeout=0 $(ARGS)

test-trained: .venv/tested  ## Tools, infill and reasoning on trained models, which it fetches (7 GB) and converts.
	$(BIN)/pytest -m trained -o faulthandler_timeout=0 $(ARGS)

test-vllm: .peers/vllm-installed  ## The plug-in and the gateway against real vLLM, on the CPU.
	$(BIN)/pytest -m vllm -o faulthandler_timeout=0 $(ARGS)

test-gpu: .venv/tested  ## The Triton kernels on a GPU. It needs PyTorch's CUDA build.
	TRITON_INTERPRET=0 TRIMTAB_GPU_SAMPLING=1 $(BIN)/pytest tests/gpu tests/vllm $(ARGS)

gpu: .venv/tested  ## All that needs an NVIDIA card. Each step runs, whether or not the last one passed.
	failed=0; \
	$(BIN)/trimtab build-engine || failed=1; \
	$(INSTALL) flashinfer-python || failed=1; \
	$(MAKE) test-gpu || failed=1; \
	TRIMTAB_DEVICE=cuda $(BIN)/python -m bench gpu gpu_server gpu_invariance || failed=1; \
	exit $$failed

sweep: .venv/tested  ## The long tests: fuzzing, schemas, quantisations, installs.
	$(INSTALL) --editable '.[sweep]'
	$(BIN)/pytest -m sweep -o faulthandler_timeout=0 $(ARGS)

bench: .venv/tested  ## Every benchmark, or those named in ARGS.
	$(BIN)/python -m bench $(ARGS)

docs: .venv/tested  ## Rewrite the generated pages.
	$(BIN)/python -m tests.knobs.reference_page
	$(BIN)/python -m tests.apis.compatibility_page

wheel: | $(BIN)/pip  ## A wheel in dist/ that needs no compiler, with kernels for each kind of CPU.
	$(INSTALL) auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/pip wheel --no-deps $(NEEDS_ENGINE) --wheel-dir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

pin:  ## Move to the llama.cpp inside llama-cpp-python VERSION, or say which patch fails on it.
	$(PYTHON) engine/source.py pin build/pin $(VERSION)

constraints:  ## Pin what .venv holds now.
	$(BIN)/pip list --format freeze --exclude trimtab --exclude pip | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Trimtab needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(ENGINE) | $(BIN)/pip
	@echo "Installing into .venv. The first time, this compiles llama.cpp, which takes a few minutes."
	$(INSTALL) $(NEEDS_ENGINE) --editable .
	@touch $@

.venv/tested: .venv/installed
	$(INSTALL) --editable '.[transformers,dev]'
	@touch $@

.peers/vllm-installed: tests/vllm/real.py .venv/tested
	$(BIN)/python -m tests.vllm.real
	@touch $@
