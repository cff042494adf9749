PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOAK_SECONDS ?= 180
PROCESSES ?= 3
ISOLATED ?= unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
PROTOC_VENV := .venv-protoc

# The tests start some hundred interpreters, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# Modules are then compiled when first imported. Compiling all of SciPy and scikit-learn would double the install time.
export PIP_COMPILE ?= 0

.PHONY: demo test test-full test-torch test-tele test-tensorflow test-clusters test-released soak lint bench peers protos docs

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/pytest -m "not huge and not slow and not tensorflow and not torch and not ray" --numprocesses $(PROCESSES) $(ARGS)

# Adds the slow sweeps, a model download, and the multi-gigabyte transfers, which need about 14 GiB of memory.
test-full: $(VENV)/.library-test $(VENV)/.gpt2
	$(BIN)/pytest -m "not tensorflow and not torch and not ray" $(ARGS)

test-torch: $(VENV)/.test $(VENV)/.torch $(VENV)/.gpt2
	$(BIN)/pytest --device torch:cpu --numprocesses $(PROCESSES) $(ARGS) tests/pytorch tests/processes/test_gpt2.py \
		tests/integration/test_array_api.py tests/integration/test_examples.py

test-tele: $(VENV)/.torch-test
	$(BIN)/pytest --numprocesses $(PROCESSES) $(ARGS) tests/tele

# TensorFlow listens on every interface, so this runs with loopback only. That takes root or user namespaces.
test-tensorflow: $(VENV)/.tensorflow-test
	$(ISOLATED) $(BIN)/pytest -m tensorflow --numprocesses $(PROCESSES) $(ARGS)

# So does Ray.
test-clusters: $(VENV)/.cluster-test
	$(ISOLATED) $(BIN)/pytest tests/processes/test_ray.py tests/processes/test_kubernetes.py $(ARGS)

# The last release, from git's history, against this checkout.
test-released: $(VENV)/.test
	$(BIN)/python -m tests.released

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak_memory
	$(BIN)/python -m tests.soak $(SOAK_SECONDS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses whichever peers are installed: `make peers` installs them all. The run itself has no network, so the models are
# fetched first; without them, only their own rows fail.
bench: $(VENV)/.bench
	-$(BIN)/python examples/gpt2.py --tokens 1
	-$(BIN)/python -c 'from benchmarks.torch_programs import fetch_models; fetch_models()'
	$(BIN)/python -m benchmarks.run $(ARGS)

# rgpu asks for a newer torch than it needs.
peers: $(VENV)/.peers
	$(BIN)/pip install --quiet --no-deps rgpu

docs: $(VENV)/.demo
	$(BIN)/python docs/make_op_reference.py
	$(BIN)/python docs/make_api_reference.py

protos: $(PROTOC_VENV)/.ready
	PATH="$(abspath $(PROTOC_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iteletensor/protos=protos \
		--python_out=src --mypy_out=quiet:src protos/*.proto
	PATH="$(abspath $(PROTOC_VENV))/bin:$$PATH" python -m grpc_tools.protoc -Iteletensor/protos=protos \
		--grpc_python_out=src --mypy_grpc_out=quiet:src protos/worker.proto protos/inspection.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra, so that each target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# An old generator on purpose: its output loads on protobuf 5 and later, which newer output does not.
$(PROTOC_VENV)/.ready:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.65.5 mypy-protobuf==3.6.0
	touch $@
