# `make PYTHON=python3 ...` uses an existing environment instead of .venv.
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

.PHONY: train test lint

train: $(ENVIRONMENT)
	$(PYTHON) -m ds_attn.cli train

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n 2 --dist worksteal

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache
	$(PYTHON) -m mypy

.venv/installed: pyproject.toml requirements-dev.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt -e '.[finetune,mpi,plot]'
	touch $@
