PYTHON ?= python3
BIN := .venv/bin
# A worker with one thread on each core: most tests wait on Python, not on arithmetic.
# In the files' own order, the long ones come early, so that the workers end together.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist loadfile --no-loadscope-reorder
ON_LOWEST := tests/core/test_exactness.py tests/core/test_constraints.py tests/evals/test_running.py tests/evals/test_callback.py
TEST_REQUIREMENTS := $(addprefix requirements/,dev.txt ray.txt 4bit.txt datasets.txt)

.PHONY: run quick test test-lowest check docs benchmark gpu-check arm-check

run: .venv/installed
	$(BIN)/python app.py $(ARGS)

quick: .venv/installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) --ignore tests/app --ignore tests/deploy -m "not slow" $(ARGS)

test: .venv/installed-dev .venv-container/installed
	$(PYTEST) $(ARGS)

test-lowest: .venv-lowest/installed
	$(subst $(BIN),.venv-lowest/bin,$(PYTEST)) $(ON_LOWEST) $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.reference

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# With the Python that is active where there is no .venv, so that a machine without a network installs nothing.
gpu-check:
	HF_HUB_OFFLINE=1 $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

arm-check: .venv/installed
	tests/arm-check.sh $(ARGS)

# The libraries of the stock Inference Endpoints container, for the test of the exported handler.
.venv-container/installed: tests/deploy/container-pins.txt evals/export/templates/endpoint-requirements.txt
	$(PYTHON) -m venv .venv-container
	.venv-container/bin/pip install $(addprefix -r ,$^)
	touch $@

# The package without its extras, on the oldest libraries that it admits.
.venv-lowest/installed: tests/lowest-pins.txt pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -r tests/lowest-pins.txt -e .
	touch $@

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

.venv/installed-dev: .venv/installed $(TEST_REQUIREMENTS)
	$(BIN)/pip install $(addprefix -r ,requirements.txt $(TEST_REQUIREMENTS))
	touch $@
