PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
TORCH ?= 2.16.0
PROGRAMS ?= 2000
OTHER := .venv-$(TORCH)
CUDA_TORCH := 2.14.1
CUDA := .venv-cuda
# Python on the GPU if there is one, and on the emulator otherwise, which takes the argument.
ON_CUDA = $(CUDA)/bin/python $$($(CUDA)/bin/python -c \
	'import torch; print("" if torch.cuda.is_available() else "-m memfit.emulator $(1)")')
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
NODE_READY := viewer/node_modules/installed

.PHONY: demo test test-integration test-cuda test-torch lint lint-viewer viewer sweep architectures architectures-cuda gpu-report bench packages

demo: $(READY)
	$(BIN)/memfit demo

test: $(READY)
	$(BIN)/$(PYTEST) -m "not integration"

# Whole programs: the manual's examples, `run` and `plan`, trainers, and several ranks.
test-integration: $(READY)
	$(BIN)/$(PYTEST) -m integration

test-cuda: $(CUDA)/installed
	$(ON_CUDA) -m pytest -m cuda --require-cuda -rfEs --numprocesses 2

# The same tests with another PyTorch, as in `make test-torch TORCH=2.11.0`.
test-torch: $(OTHER)/installed
	$(OTHER)/bin/$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Style, types, and that the committed bundle is what the source builds.
lint-viewer: $(NODE_READY)
	npm --prefix viewer run lint

viewer: $(NODE_READY)
	npm --prefix viewer run format
	npm --prefix viewer run build

# Many more random models, generated programs and mutated files than `make test` tries.
sweep: $(READY) $(CUDA)/installed
	MEMFIT_SEEDS=160 $(BIN)/pytest tests/runtime/test_random_models.py tests/compiler/test_slicing_rules.py tests/formats/test_bad_files.py
	PYTHONPATH=tests $(BIN)/python -m support.verdicts $(PROGRAMS)
	PYTHONPATH=tests $(ON_CUDA) -m support.offloaded_verdicts 60

# Models from Transformers, timm and Diffusers. timm needs the torchvision that goes with TORCH.
architectures: $(OTHER)/installed
	$(OTHER)/bin/pip install --quiet torch==$(TORCH) timm diffusers
	$(OTHER)/bin/python benchmarks/architectures.py

# The same models on CUDA, and then memfit's workspace estimates for each of their operators.
architectures-cuda: $(CUDA)/installed
	$(CUDA)/bin/pip install --quiet torch==$(CUDA_TORCH) timm diffusers
	$(ON_CUDA) benchmarks/architectures.py
	$(ON_CUDA) benchmarks/workspace.py

# GRAPHS names a folder of published planning problems.
bench: $(READY) $(CUDA)/installed
	$(call ON_CUDA,--card RTX4090) benchmarks/start_up.py
	$(BIN)/python benchmarks/fit.py --svg docs/frontiers.svg
	$(BIN)/python benchmarks/fit.py --backend inductor llama vit resnet
	$(BIN)/python benchmarks/measuring.py
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/logits.py
	$(BIN)/python benchmarks/drift.py
	$(BIN)/python benchmarks/planning.py $(if $(GRAPHS),--graphs $(GRAPHS))
	$(BIN)/python benchmarks/plan.py
	$(call ON_CUDA,--memory 200GiB) benchmarks/plan_cuda.py
	$(call ON_CUDA,--card RTX4090 --memory 2TiB) benchmarks/offloading.py
	$(BIN)/python benchmarks/record.py
	$(BIN)/python benchmarks/first_recording.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/files.py
	$(BIN)/python benchmarks/report.py

packages:
	PYTHON=$(PYTHON) .ci/packages

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(CUDA)/installed: override TORCH = $(CUDA_TORCH)
$(OTHER)/installed $(CUDA)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' requirements.txt | $(@D)/bin/pip install --quiet torch==$(TORCH) --requirement /dev/stdin
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

$(NODE_READY): viewer/package.json viewer/package-lock.json
	npm --prefix viewer ci --ignore-scripts
	touch $@

# Installs nothing: PYTHON is one that has a CUDA build of torch. ARGS="--help" lists the options.
gpu-report:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_report.py $(ARGS)
