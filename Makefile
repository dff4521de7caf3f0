PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo docs site test test-bare test-lowest test-install lint

demo: $(VENV)/installed-all
	$(BIN)/acclimate demo

# Many tests start a new Python, which would compile the source again if it may not save bytecode.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist loadfile

# The tables' tests after a plain `pip install .`, which must have no PyTorch and stay small.
test-bare:
	$(PYTHON) -m venv --clear $(VENV)/bare
	$(VENV)/bare/bin/pip install --quiet --no-compile .
	$(VENV)/bare/bin/python tests/installed.py --bare
	$(VENV)/bare/bin/pip install --quiet pytest hypothesis
	$(VENV)/bare/bin/pytest -q tests/test_without_torch.py \
		tests/modalities/tables/test_columns.py tests/deploy/export/test_head_export.py

# The suite with every declared dependency at its lower bound, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv --clear $(VENV)-lowest
	$(VENV)-lowest/bin/pip install --quiet uv
	$(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest/bin/python \
		--resolution lowest-direct --editable ".[dev]"
	$(VENV)-lowest/bin/pytest -q -n 2 --dist loadfile

# The tutorial, from a wheel and from a git URL, and an MLflow export, each in a fresh environment.
test-install:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/python tests/installed.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate --check

# The reference and the results page.
docs: $(VENV)/installed-dev
	$(BIN)/python docs/generate

# The manual as a site, in site/. A broken link, or a page left out of mkdocs.yml, fails it.
site: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
