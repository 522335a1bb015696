PYTHON ?= python3
VENV ?= .venv
CONFIG ?= config.toml

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt kernels/shard_kernels/cpu/isa.py $(shell find kernels/shard_kernels/cpu/src -type f)
PROTO_OUT ?= proto

# "default", or cu126 or cu129 where the driver or the cards need one. If nvidia-smi cannot tell, what is there stays.
INSTALLED_BUILD := $(patsubst $(VENV)/.torch-%,%,$(wildcard $(VENV)/.torch-*))
ifndef TORCH_BUILD
TORCH_BUILD := $(or $(shell $(PYTHON) -I launcher/host/builds.py),$(INSTALLED_BUILD),default)
endif
TORCH_INDEX_URL ?= https://download.pytorch.org/whl/$(TORCH_BUILD)
TORCH := $(VENV)/.torch-$(TORCH_BUILD)

APART := --ignore tests/browser --ignore tests/clients --ignore tests/deploy

.PHONY: run test test-long test-browser test-deploy test-clients test-corpora test-configs test-gpu test-cluster lint soak proto constraints clean

run: $(VENV)/.installed
	@exec $(BIN)/launcher run $(CONFIG)

# Hundreds of processes start, and where Python may not write bytecode each would compile the project again.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q launcher shard kernels proto
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(APART) --ignore tests/cluster -m "not long" $(ARGS)

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest $(APART) -m long $(ARGS)

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest tests/browser $(ARGS)

test-deploy: $(VENV)/.installed-dev
	$(INSTALL) --quiet kubernetes-validate
	$(BIN)/pytest tests/deploy $(ARGS)

test-cluster: $(VENV)/.installed-dev
	$(BIN)/pytest tests/cluster $(ARGS)

test-clients: $(VENV)/.installed-dev
	$(INSTALL) --editable '.[clients]'
	$(BIN)/pytest tests/clients $(ARGS)

test-corpora: $(VENV)/.installed-dev
	$(BIN)/python -m tests.corpora

test-configs: $(VENV)/.installed-dev
	$(if $(CONFIGS),,$(error Name a folder of configs: make test-configs CONFIGS=folder))
	$(BIN)/python -m tests.shrunk "$(CONFIGS)" $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m tests.gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent proto PROTO_OUT="$$fresh" && \
		diff -r -x '*.proto' -x __init__.py -x __pycache__ proto/shard_proto/v1 "$$fresh/shard_proto/v1" || \
		{ echo "The generated protobuf code is out of date: run make proto"; exit 1; }

soak: $(VENV)/.installed-dev
	ORDINARY_STARTS=1 $(BIN)/pytest tests/system/supervision/test_chaos.py --faults 900 --timeout 7200 $(ARGS)

proto: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(PROTO_OUT) \
		--plugin=$(BIN)/protoc-gen-mypy --mypy_out=quiet:$(PROTO_OUT) proto/shard_proto/v1/*.proto
	$(BIN)/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(PROTO_OUT) \
		--plugin=$(BIN)/protoc-gen-mypy_grpc --mypy_grpc_out=quiet:$(PROTO_OUT) proto/shard_proto/v1/inference.proto

# Pins what is installed now. A local suffix such as +cpu is dropped, so that any build of that version fits.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

clean:
	rm -rf $(VENV) build dist *.egg-info kernels/shard_kernels/cpu/*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shardkeeper needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV)/bin; exit 1; }

$(TORCH): | $(BIN)/python
	$(if $(INSTALLED_BUILD),$(BIN)/python -m pip uninstall --yes torch && rm $(VENV)/.torch-*)
	$(if $(filter-out default,$(TORCH_BUILD)),$(BIN)/python -m pip install --index-url $(TORCH_INDEX_URL) $(shell grep ^torch== constraints.txt))
	@touch $@

$(VENV)/.installed: $(BUILD_INPUTS) $(TORCH)
	$(INSTALL) --editable '.[all]'
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) $(TORCH)
	$(INSTALL) --editable '.[all,dev]'
	$(INSTALL) --no-deps text-generation
	@touch $@ $(VENV)/.installed
