# `make PYTHON=python3 ...` uses an existing environment instead of .venv.
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
OLDEST_VERSION := $(shell sed -n 's/.*"deepspeed>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST := .venv/deepspeed-$(OLDEST_VERSION)

.PHONY: train test test-oldest lint

train: $(ENVIRONMENT)
	$(PYTHON) -m ds_attn.cli train

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n 2 --dist worksteal

# The tests that lean most on DeepSpeed's internals, on the oldest version that pyproject.toml admits.
test-oldest: $(ENVIRONMENT) $(OLDEST)
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTHON) -m pytest -n 2 --dist worksteal tests/_deepspeed \
		tests/pipeline/test_gradients.py tests/pipeline/test_stage_engine.py tests/runtime/test_engine.py \
		tests/checkpoints/test_portable.py

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache
	$(PYTHON) -m mypy

.venv/installed: pyproject.toml requirements-dev.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt -e '.[finetune,mpi,plot]'
	touch $@

$(OLDEST): | $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet --no-deps --target $@ deepspeed==$(OLDEST_VERSION)
