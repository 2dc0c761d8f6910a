PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install tools serve test soak test-gpu lint format bench pins

install: $(INSTALLED)

# Without compiled bytecode, every process of a server spends minutes importing.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Baton needs Python 3.11 or newer: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt --editable '.[piper,bench,dev]'
	touch $@

# The programs that check docker/ and deploy/. Their tests are skipped without them.
tools: .tools/.installed

.tools/.installed:
	micromamba create --yes --prefix $(CURDIR)/.tools --channel conda-forge kubernetes-helm docker-compose prometheus
	npm install --global --prefix .tools dockerfile-utils@0.16.3
	touch $@

serve: install
	$(BIN)/baton serve $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

soak: install
	$(BIN)/pytest -m soak --capture=no $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu --capture=no $(ARGS)
	$(BIN)/baton bench

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: install
	$(BIN)/baton bench $(ARGS)

pins: install
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable | grep -Ev '^(pip|uv)==' > constraints.txt
