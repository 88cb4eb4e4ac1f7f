# Each target sets up what it needs in .venv. The Python that creates it must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := install --quiet --constraint $(CURDIR)/constraints.txt

OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
SIDE_TRITON := $(abspath $(VENV))/triton-$(NEWEST_TRITON)
NEWEST_TRANSFORMERS := 5.27.1
SIDE_TRANSFORMERS := $(abspath $(VENV))/transformers-$(NEWEST_TRANSFORMERS)
# What that release imports beyond the packages in .venv.
TRANSFORMERS_NEEDS := huggingface_hub==2.8.0 httpx2==2.18.2 httpcore2==2.18.2 truststore==0.10.5
ON_LINUX := ; sys_platform == 'linux'

QUICK := --quick
# A file's tests stay on one worker, so that its models and processes are set up once. Workers share one GPU.
PYTEST = $(BIN)/pytest $(QUICK) --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-all lint pytest compile-matrix newest-transformers sweep-transformers test-newest test-install

demo: $(VENV)/.runtime
	$(BIN)/attnkit demo

test: lint pytest compile-matrix newest-transformers

# With the slow compilations and all of the interpreter's tests: for a change to a kernel.
test-all: QUICK :=
test-all: test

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

# transformers changes how it builds masks, so the integration's tests also run on its newest release.
newest-transformers: $(VENV)/.dev $(SIDE_TRANSFORMERS)/.installed
	PYTHONPATH=$(SIDE_TRANSFORMERS) $(PYTEST) --dist load tests/integrations/test_transformers.py \
		tests/integrations/test_transformers_rules.py tests/integrations/test_transformers_patterns.py \
		tests/integrations/test_serving.py

# Every text architecture against eager attention, on both releases. It is no part of `make test`.
sweep-transformers: $(VENV)/.dev $(SIDE_TRANSFORMERS)/.installed
	$(BIN)/python tests/integrations/sweep_transformers.py
	PYTHONPATH=$(SIDE_TRANSFORMERS) $(BIN)/python tests/integrations/sweep_transformers.py

# With the newest release of everything, in an environment of its own. It is no part of `make test`.
test-newest: BIN := $(VENV)/newest/bin
test-newest:
	$(PYTHON) -m venv $(VENV)/newest
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	$(PYTEST) --ignore tests/compile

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

# No constraints here: they pin the releases that these stand beside.
$(SIDE_TRANSFORMERS)/.installed: | $(VENV)/.runtime
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(SIDE_TRANSFORMERS) \
		"transformers==$(NEWEST_TRANSFORMERS)" $(TRANSFORMERS_NEEDS)
	touch $@
