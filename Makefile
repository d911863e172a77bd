PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
READY := $(VENV)/.ready

.PHONY: setup demo test lint bench gpu-check docker-check kill-check
setup: $(READY)

$(READY): setup.py requirements.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e '.[all,dev]'
	touch $@

demo: setup
	$(VENV)/bin/deepspeed --hostfile /dev/null --num_gpus 1 --module minimind_ds demo

test: setup
	$(VENV)/bin/pytest -n 2 --dist worksteal

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# BENCH adds flags, such as BENCH="--data corpus.jsonl --suites speed".
bench: setup
	$(VENV)/bin/minimind-ds bench --peers benchmarks $(BENCH)

# No set-up: it runs from the bare tree, on the Python and torch that the GPU machine has.
gpu-check:
	PYTHON=$(PYTHON) benchmarks/gpu-check.sh $(or $(OUT),results/gpu-check) $(BENCH)

docker-check:
	docker/build-and-run.sh

kill-check: setup
	$(VENV)/bin/python benchmarks/kill_and_resume.py
