PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --quiet --constraint constraints.txt
NATIVE := $(wildcard $(addprefix src/trimtab/local/engines/llamacpp/native/,*.cmake *.h))

.PHONY: serve test lint test-oldest test-peers test-processors test-trained test-vllm test-gpu sweep bench docs constraints

serve: .venv/llama  ## Serve MODEL (by default a small one) with the flags in ARGS.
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

sweep: .venv/tested  ## The long tests: fuzzing, schemas, quantisations, installs.
	$(INSTALL) --editable '.[sweep]'
	$(BIN)/pytest -m sweep -o faulthandler_timeout=0 $(ARGS)

bench: .venv/tested  ## Every benchmark, or those named in ARGS.
	$(BIN)/python -m bench $(ARGS)

docs: .venv/tested  ## Rewrite the generated pages.
	$(BIN)/python -m tests.knobs.reference_page
	$(BIN)/python -m tests.apis.compatibility_page

constraints:  ## Pin what .venv holds now.
	$(BIN)/pip list --format freeze --exclude trimtab --exclude pip | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Trimtab needs Python 3.11 or later; name one with PYTHON=")'
	@command -v $(firstword $(CXX)) c++ > /dev/null || { echo "Trimtab needs a C++ compiler, such as g++; name one with CXX=" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv."
	$(INSTALL) --editable .
	@touch $@

.venv/llama: .venv/installed $(NATIVE)
	PIP_CONSTRAINT=constraints.txt $(BIN)/trimtab build-engine
	@touch $@

.venv/tested: .venv/llama
	$(INSTALL) --editable '.[llamacpp,transformers,dev]'
	@touch $@

.peers/vllm-installed: tests/vllm/real.py .venv/tested
	$(BIN)/python -m tests.vllm.real
	@touch $@
