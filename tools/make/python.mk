# The Python package, its tests on real PyTorch, and the linters for all Python in the repository.
PYTHON_SOURCES := pyproject.toml python/hatch_build.py python/dlpack.c $(shell find python/vmmpool -type f -not -name '*.pyc')
LIBRARY_SOURCES := Cargo.toml Cargo.lock build.rs include/vmmpool.h $(shell find src -name '*.rs')
COMMAND_SOURCES := $(shell find $(addprefix tools/,cli/src cli/Cargo.toml interpose stand-in/src stand-in/api stand-in/build.rs \
  stand-in/Cargo.toml) -type f)
PYTHON_TOOLS := $(BUILD)/python-tools
# The wheel, installed. It and the test tools lie beside PyTorch's environment, which others share.
PYTHON_SITE := $(BUILD)/python-site
PYTEST_SITE := $(BUILD)/python-test
# Numba, cuda.core and RMM, which only their own tests put on the path.
PYTHON_HOSTS := $(BUILD)/python-hosts
PYTORCH_CHECKS := $(BUILD)/pytorch-checks
TORCH_PAIR ?= $(BUILD)/torch-pair
TEXT_TRACES := $(patsubst tests/%.gz,$(BUILD)/%,$(wildcard tests/traces/*.trace.gz tests/traces/*/*.trace.gz))
# PyTorch is installed without bytecode, and an import that cannot cache any takes several times as long.
WITH_PACKAGE = PYTHONPATH=$(PYTHON_SITE):$(PYTEST_SITE) PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(BUILD)/pycache \
  TORCH_EXTENSIONS_DIR=$(BUILD)/adapters CXX="$(CXX) -Werror" $(ON_SIM)

.PHONY: wheel lint-python test-python test-python-newest example-torch example-turns bench-torch bench-graphs pytorch-checks bundle-pytorch
LINTS += lint-python
TESTS += test-python
BUNDLE_PARTS += bundle-pytorch

$(PYTHON_TOOLS)/bin/ruff:
	$(PYTHON) -m venv $(PYTHON_TOOLS)
	$(PYTHON_TOOLS)/bin/python $(PIP_INSTALL) ruff==0.17.8 mypy==2.5.0 hatchling

# mypy takes one top-level folder at a time, since scripts in two of them may share a name.
lint-python: TYPED_FILES = $(shell find * \( -name build -o -name target -o -name tests \) -prune -o -name '*.py' -print)
lint-python: | $(PYTHON_TOOLS)/bin/ruff
	$(PYTHON_TOOLS)/bin/ruff check
	$(PYTHON_TOOLS)/bin/ruff format --check
	for part in $(sort $(foreach file,$(TYPED_FILES),$(firstword $(subst /, ,$(file))))); do \
	  $(PYTHON_TOOLS)/bin/mypy $$(printf '%s\n' $(TYPED_FILES) | grep "^$$part/") || exit 1; done

wheel: $(PYTHON_SITE)/vmmpool

$(PYTHON_SITE)/vmmpool: $(PYTHON_SOURCES) $(LIBRARY_SOURCES) $(COMMAND_SOURCES) | $(PYTHON_TOOLS)/bin/ruff
	rm -rf $(BUILD)/wheel $(PYTHON_SITE)
	$(PYTHON_TOOLS)/bin/python -m pip wheel --quiet --disable-pip-version-check --wheel-dir $(BUILD)/wheel .
	$(PYTHON_TOOLS)/bin/python $(PIP_INSTALL) --target $(PYTHON_SITE) $(BUILD)/wheel/*.whl

# CuPy comes without its dependencies, which PyTorch's environment has.
$(PYTEST_SITE)/cupy: | $(PYTHON_TOOLS)/bin/ruff
	$(PYTHON_TOOLS)/bin/python $(PIP_INSTALL) --target $(PYTEST_SITE) pytest==9.2.0 pytest-xdist==3.9.0 auditwheel
	$(PYTHON_TOOLS)/bin/python $(PIP_INSTALL) --target $(PYTEST_SITE) --no-deps cupy-cuda13x==14.2.0

# cuda-core 1.3 refuses a driver that lacks any function it may call, and the stand-in has no textures, for one.
$(PYTHON_HOSTS)/rmm: | $(PYTHON_TOOLS)/bin/ruff
	$(PYTHON_TOOLS)/bin/python $(PIP_INSTALL) --target $(PYTHON_HOSTS) --no-deps numba==0.68.1 numba-cuda==0.30.4 \
	  llvmlite==0.50.0 cuda-core==1.2.2 rmm-cu13==26.10.0 librmm-cu13==26.10.0 rapids-logger==0.3.0

test-python: cli pytorch-checks sim-runtime torch-venv $(TORCH_PAIR) | $(PYTEST_SITE)/cupy $(PYTHON_HOSTS)/rmm
	TORCH_PAIR=$(TORCH_PAIR) $(WITH_PACKAGE) $(TORCH_PYTHON) -m pytest -q --numprocesses=2 --dist=worksteal $(PYTEST_FLAGS)

test-python-newest:
	$(PYTHON) -m venv $(BUILD)/torch-newest
	$(BUILD)/torch-newest/bin/python $(PIP_INSTALL) --upgrade torch numpy
	$(MAKE) test-python TORCH_VENV=$(BUILD)/torch-newest TORCH_PAIR=$(BUILD)/torch-newest/torch-pair

example-torch: wheel sim-runtime torch-venv
	@$(WITH_PACKAGE) $(TORCH_PYTHON) python/examples/transformer.py

example-turns: wheel sim-runtime torch-venv
	@$(WITH_PACKAGE) $(TORCH_PYTHON) python/examples/take_turns.py

$(TORCH_PAIR): python/benchmark/pair.cpp | sim-runtime torch-venv
	torch=$$($(TORCH_PYTHON) -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)') && \
	$(CXX) -std=c++20 -O2 -Wall -Wextra -Werror -isystem "$$torch/include" -isystem $(RUNTIME_INCLUDE) -Itools/stand-in/include \
	  $< -o $@ -L"$$torch/lib" -lc10_cuda -lc10 $(RUNTIME_DIR)/libcudart.so.13 $(SIM_DRIVER) -ldl -Wl,-rpath,"$$torch/lib"

$(BUILD)/traces/%.trace: tests/traces/%.trace.gz
	@mkdir -p $(@D)
	@gzip -dc $< > $@

bench-torch: wheel $(TORCH_PAIR) $(TEXT_TRACES)
	@adapter=$$($(WITH_PACKAGE) $(TORCH_PYTHON) -c 'from vmmpool import _adapter; print(_adapter.build())') && \
	$(ON_SIM) $(TORCH_PAIR) $(PYTHON_SITE)/vmmpool/libvmmpool.so.1 "$$adapter" $(TEXT_TRACES)

bench-graphs: wheel sim-runtime torch-venv
	@$(WITH_PACKAGE) $(TORCH_PYTHON) python/benchmark/serving_start.py $(BENCH_GRAPHS_FLAGS)

# This part of the GPU bundle is put together apart, so that the tests can run it without the rest.
pytorch-checks: wheel
	rm -rf $(PYTORCH_CHECKS)
	mkdir -p $(PYTORCH_CHECKS)/checks $(PYTORCH_CHECKS)/share/pytorch
	cp -r $(PYTHON_SITE)/vmmpool* python/examples/transformer.py python/examples/take_turns.py python/gpu/features.py $(PYTORCH_CHECKS)/share/pytorch
	cp python/gpu/check $(PYTORCH_CHECKS)/checks/60-pytorch-transformer
	cp python/gpu/check $(PYTORCH_CHECKS)/checks/61-pytorch-features
	cp python/gpu/check $(PYTORCH_CHECKS)/checks/62-pytorch-take_turns

bundle-pytorch: pytorch-checks
	cp -r $(PYTORCH_CHECKS)/. $(GPU_BUNDLE)
