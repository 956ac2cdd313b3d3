PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
SERVERS := .servers/bin/kubectl

.PHONY: install sweep ui head test test-deployment test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	test -x $(BIN)/$(notdir $(PYTHON)) || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

sweep: $(INSTALLED)
	$(BIN)/python jobs/sweep_skip.py $(ARGS)

ui head: $(INSTALLED)
	$(BIN)/ctaod $@ $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadgroup $(ARGS)

$(SERVERS):
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4 seaweedfs=4.09 postgresql=18

test-deployment: $(INSTALLED) $(SERVERS)
	tests/deployment/isolated $(BIN)/python -m pytest tests/deployment $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow $(ARGS)
	$(MAKE) test-deployment ARGS="-m slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
