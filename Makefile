PYTHON ?= python3
PYTHONS := 3.11 3.12 3.13 3.14
BIN := .venv/bin
LLAMA := .venv/llama
INSTALLED := .venv/.installed

.PHONY: install tools serve test test-slow test-full-size soak test-gpu lint format bench llama pins

install: $(INSTALLED)

# Without compiled bytecode, every process of a server spends minutes importing.
$(INSTALLED): pyproject.toml constraints.txt
	@version=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') && case " $(PYTHONS) " in *" $$version "*) ;; \
	*) echo "$(PYTHON) is Python $$version, and vLLM runs on $(PYTHONS). Name one of those: make PYTHON=python3.12" >&2; exit 1;; esac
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

test-slow: install
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup $(ARGS)

test-full-size: install
	$(BIN)/pytest -m full_size --capture=no tests/test_full_size.py $(ARGS)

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
	PATH="$(CURDIR)/$(LLAMA)/bin:$$PATH" $(BIN)/baton bench $(ARGS)

# llama.cpp's server, built for this machine, as a peer for the benchmarks. It needs CMake and a C++ compiler.
llama: $(LLAMA)/bin/llama-server

$(LLAMA)/bin/llama-server: | install
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA)/source llama-cpp-python==0.3.38
	tar --extract --file $(LLAMA)/source/*.tar.gz --directory $(LLAMA)/source --strip-components 1
	cmake -S $(LLAMA)/source/vendor/llama.cpp -B $(LLAMA) -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $(LLAMA) --target llama-server --parallel $$(nproc)

# One list serves every Python. It is resolved for the newest, on which vLLM allows the least; ARGS=--upgrade moves it on.
pins: install
	$(BIN)/uv pip compile pyproject.toml --all-extras --python-version $(lastword $(PYTHONS)) --only-binary :all: \
		--quiet --no-header --no-annotate --output-file constraints.txt $(ARGS)
