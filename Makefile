PYTHON ?= python3
BIN := .venv/bin
SURFACE := tests/golden/public-surface.txt

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# The fast tests cover the way from files to batches, and the public names.
QUICK := $(addprefix tests/,datasets catalog media planning scheduling loading released/test_surface.py cli/test_help.py)

.PHONY: demo quick test test-cpu test-gpu lint generated

demo: .venv/.train
	$(BIN)/reelfeed demo

quick: lint
	$(BIN)/pytest -q -n 2 --dist loadfile $(QUICK)

# Side by side, so that no core idles while a test waits for its processes.
test: .venv/.dev
	$(MAKE) --jobs 3 --keep-going lint test-cpu test-gpu

test-cpu: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-gpu: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: .venv/.dev
	$(BIN)/python scripts/option_types.py > src/reelfeed/_options.pyi
	PYTHONPATH=tests $(BIN)/python -m support.surface | LC_ALL=C sort -u - $(SURFACE) -o $(SURFACE)
	$(BIN)/python scripts/reference.py

# Installs the extra that the marker file is named after.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
