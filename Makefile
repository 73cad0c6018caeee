# TORCH is what pip is asked for first, and so chooses the build. The README has the CPU-only form.
TORCH ?= torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
PINS ?=
TESTS ?= tests
MARKS ?= not slow and not sharded
ARGS ?=
# `make run LAUNCH=` leaves these to accelerate's own configuration, which may use every GPU.
LAUNCH ?= --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no

BIN := $(VENV)/bin
# fastai is a reference for one test and one benchmark. Its AWD_LSTM needs none of its heavy dependencies.
FASTAI := fastai==2.8.12 fastcore==2.3.24 fasttransform==0.0.5 fastdownload==0.0.8 fastprogress==1.0.3 \
	plum-dispatch==2.10.1 beartype

.PHONY: run test test-slow test-oldest test-sharded lint docs

run: $(VENV)/.installed
	@$(BIN)/accelerate launch $(LAUNCH) examples/run_iwfit.py $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "$(MARKS)" $(TESTS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow tests

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS=transformers==5.17.0 MARKS="not sharded" \
		TESTS="tests/models tests/padding tests/step tests/weighting tests/history tests/finetuning tests/test_trainer.py tests/test_distributed.py tests/test_formats.py"

# DeepSpeed has an environment of its own, since Trainer imports it wherever it is installed.
test-sharded:
	$(MAKE) .venv-sharded/.installed-dev VENV=.venv-sharded
	.venv-sharded/bin/python -m pip install --quiet deepspeed==0.20.3
	.venv-sharded/bin/python -m pytest -m sharded tests/devices

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	$(BIN)/python -m pip install --quiet --no-deps $(FASTAI)
	$(BIN)/python -c "import fastai.text.models"
	touch $@
