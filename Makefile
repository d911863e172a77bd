PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
READY := $(VENV)/.ready

.PHONY: setup demo tour test lint bench gpu-check gpu-rehearsal docker-check kill-check tour-check lowest-check
setup: $(READY)

# torch goes first, in the build that suits this machine's driver and cards.
$(READY): setup.py requirements.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	torch=$$($(VENV)/bin/python -m minimind_ds.runtime.torch_build) && $(VENV)/bin/pip install --quiet $$torch
	grep -v '^torch==' constraints.txt >$(VENV)/constraints.txt
	DS_ACCELERATOR=cpu $(VENV)/bin/pip install --quiet -c $(VENV)/constraints.txt -e '.[all,dev]'
	touch $@

demo: setup
	$(VENV)/bin/deepspeed --hostfile /dev/null --num_gpus 1 --module minimind_ds demo

tour: setup
	examples/tour.sh

# A process trains on one kind of device, so the tests marked gpu get their own. Without a GPU they skip.
test: setup
	$(VENV)/bin/pytest --quiet --gpu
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

# The CUDA path on a driver that computes nothing. It installs torch's CUDA build by itself, and checks no numbers.
gpu-rehearsal:
	rehearsal/python -m pytest -n 2 --dist worksteal rehearsal

docker-check:
	docker/build-and-run.sh

# It needs SeaweedFS, as .ci/run installs it, and root for its two hosts.
kill-check: setup
	$(VENV)/bin/python benchmarks/kill_and_resume.py
	$(VENV)/bin/pytest launch/test_restarts.py

# The oldest releases that requirements.txt allows, in an environment of their own. The peers need newer ones.
LOWEST ?= .venv-lowest
lowest-check: setup
	$(VENV)/bin/pip install --quiet uv
	uv venv --quiet --allow-existing --python $(VENV)/bin/python $(LOWEST)
	DS_ACCELERATOR=cpu uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -e '.[gguf,openai,parquet,s3]'
	uv pip install --quiet --python $(LOWEST) pytest pytest-xdist hypothesis
	$(LOWEST)/bin/pytest -n 2 --dist worksteal $(addprefix tests/,zero runs rewards generation/test_remote.py \
		data/read data/clean data/store evaluation/test_answering.py export/test_serve.py runtime/test_cluster.py \
		test_privacy.py train/engine/test_zero_internals.py)

tour-check: setup
	$(VENV)/bin/pytest examples/test_tour.py
