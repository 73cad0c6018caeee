# TORCH is what pip is asked for first, and so chooses the build. The README has the CPU-only form.
TORCH ?= torch==2.13.0
PYTHON ?= python3
PIP_FLAGS ?=
TESTS ?= tests
ARGS ?=
# `make run LAUNCH=` leaves these to accelerate's own configuration, which may use every GPU.
LAUNCH ?= --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no

BIN := .venv/bin
INSTALL := -m pip install --quiet $(PIP_FLAGS)
PYTEST := -m pytest -n 2 --dist worksteal
# fastai is a reference for one test and one benchmark. Its AWD_LSTM needs none of its heavy dependencies.
FASTAI := fastai==2.8.12 fastcore==2.3.24 fasttransform==0.0.5 fastdownload==0.0.8 fastprogress==1.0.3 \
	plum-dispatch==2.10.1 beartype
# The tests of the code that leans on transformers' internals.
OLDEST_TESTS := tests/test_trainer.py tests/test_checkpoints.py tests/test_formats.py tests/step tests/history \
	tests/padding tests/finetuning tests/hub/test_guards.py tests/models/test_loading.py tests/models/test_with_trainers.py

# Without cached bytecode, every process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-oldest test-sharded coverage lint docs

run: .venv/.installed
	@$(BIN)/accelerate launch $(LAUNCH) examples/run_iwfit.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python $(PYTEST) -m "not slow and not sharded" $(TESTS)

test-slow: .venv/.installed-dev
	$(BIN)/python $(PYTEST) -m slow $(TESTS)

# pytest would find the plugin of .venv's huggingface_hub, which the older one here lacks.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST) -p no:huggingface_hub -m "not slow" $(OLDEST_TESTS)

test-sharded: .venv-sharded/.installed
	DS_ACCELERATOR=cpu .venv-sharded/bin/python -m pytest -m sharded tests/devices

coverage: .venv/.installed-dev
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST) -m "not sharded" $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

.venv/.installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) $(TORCH)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	$(BIN)/python $(INSTALL) --no-deps $(FASTAI)
	touch $@

# These two environments hold only what differs from .venv, and find the rest there.
# DeepSpeed stays out of .venv, since Trainer imports it wherever it is installed.
.venv-oldest/.installed: PACKAGES := transformers==5.17.0
.venv-sharded/.installed: PACKAGES := deepspeed==0.20.3
.venv-%/.installed: .venv/.installed-dev
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/.venv/lib/*/site-packages)')" \
		> "$$(echo $(@D)/lib/*/site-packages)/shared.pth"
	$(@D)/bin/python $(INSTALL) $(PACKAGES)
	touch $@
