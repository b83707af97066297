PYTHON ?= python3
BIN = .venv/bin
PINS = tested-versions.txt

.PHONY: demo docs figures test test-quick test-hooked test-lowest test-device lint benchmark benchmark-8b notebooks

demo: .venv/.base
	$(BIN)/tl-trajectory demo $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -n 2 --dist worksteal $(ARGS)

# The main paths on tiny models, with no download.
QUICK = tests/experiments/tracing/test_rows.py tests/experiments/patching/test_inside.py tests/experiments/steering \
	tests/experiments/circuits/test_find_circuit.py tests/analysis/decisions tests/edits/test_edits.py \
	tests/prompts/test_reading.py tests/results tests/cli/test_edits.py
test-quick: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# Runs the recipes on their real models, and draws their figures again. ARGS names some.
figures: .venv/.dev
	$(BIN)/python docs/draw.py $(ARGS)

# HookedTransformer exists only up to TransformerLens 3.9, so it has an environment of its own.
test-hooked: .venv-hooked/.ready
	.venv-hooked/bin/pytest -q tests/models/test_hooked_transformer.py

# The lowest versions that setup.cfg allows, with TransformerLens 3.9 and then with 4.5. It downloads several GB.
LOWEST = .venv-lowest
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	for lens in 3.9.0 4.5.0; do \
		$(LOWEST)/bin/uv pip install -q --python $(LOWEST) --upgrade --resolution lowest-direct \
			-e . transformer-lens==$$lens 'pytest>=9' 'hypothesis>=6.150' && \
		$(LOWEST)/bin/pytest -q tests/test_dependencies.py || exit 1; \
	done

DEVICE ?= cuda
test-device: .venv/.dev
	TL_TRAJECTORY_DEVICE=$(DEVICE) $(BIN)/pytest -q tests/devices/main_paths.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

# On a GPU, times in the shape of Llama-3.1-8B. On a CPU, counts on a narrow model of that depth.
benchmark-8b: .venv/.dev
	$(BIN)/python benchmarks/accelerator.py $(ARGS)

notebooks: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

.venv/.base: setup.cfg $(PINS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c $(PINS) -e .
	touch $@

# mistral-common, for the tests of Tekken tokenizers, caps NumPy below our version but works with it.
.venv/.dev: .venv/.base
	$(BIN)/pip install -q -c $(PINS) -e ".[dev,ray,notebooks]"
	$(BIN)/pip install -q -c $(PINS) --no-deps mistral-common
	touch $@

.venv-hooked/.ready: setup.cfg $(PINS)
	$(PYTHON) -m venv .venv-hooked
	grep -v '^transformer-lens==' $(PINS) > .venv-hooked/pins.txt
	.venv-hooked/bin/pip install -q -c .venv-hooked/pins.txt -e . transformer-lens==3.9.0 pytest hypothesis
	touch $@
