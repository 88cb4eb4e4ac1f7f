# Each target sets up what it needs in .venv. The Python that creates it must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := install --quiet --constraint $(CURDIR)/constraints.txt

OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
SIDE_TRITON := $(abspath $(VENV))/triton-$(NEWEST_TRITON)
ON_LINUX := ; sys_platform == 'linux'

# A file's tests stay on one worker, so that its models and processes are set up once. Workers share one GPU.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test lint pytest compile-matrix test-install

demo: $(VENV)/.runtime
	$(BIN)/attnkit demo

test: lint pytest compile-matrix

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: $(VENV)/.dev
	$(PYTEST) --durations 10

# Gluon changes from one release of Triton to the next, so the Hopper kernels are also compiled with the newest.
compile-matrix: $(VENV)/.dev $(SIDE_TRITON)/.installed
	PYTHONPATH=$(SIDE_TRITON) $(PYTEST) --dist load tests/compile -m hopper

# Installs a wheel, and the last commit by its git URL, each in a new environment outside the checkout.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cd "$$work"; \
	$(PYTHON) -m pip wheel --quiet --no-deps "$(CURDIR)"; \
	for source in "$$work"/attnkit-*.whl "git+file://$(CURDIR)"; do \
		echo "Installing $$source"; \
		$(PYTHON) -m venv --clear env; \
		env/bin/pip $(INSTALL) "$$source"; \
		env/bin/attnkit demo; \
	done

# Triton goes in first. A GPU build of PyTorch then replaces it with its own release, and a CPU build leaves the oldest.
$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) "triton==$(OLDEST_TRITON) $(ON_LINUX)"
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip $(INSTALL) --editable ".[dev]"
	touch $@

$(SIDE_TRITON)/.installed: | $(VENV)/.runtime
	$(BIN)/pip $(INSTALL) --no-deps --upgrade --target $(SIDE_TRITON) "triton==$(NEWEST_TRITON)"
	touch $@
