# The stand-in runtime, and the PyTorch that runs on it: `$(ON_SIM) $(TORCH_PYTHON) script.py`.
PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --no-compile
RUNTIME_DIR := $(RELEASE)/sim
ON_SIM := $(RUNTIME_DIR)/run

# Set TORCH_VENV to use an environment that you already have.
TORCH_VENV ?= $(BUILD)/torch
TORCH_PYTHON = $(TORCH_VENV)/bin/python

RUNTIME_INCLUDE := $(BUILD)/cuda-headers/nvidia/cu13/include
RUNTIME_FLAGS = -O2 -shared -fPIC -Wall -Wextra -Werror -Itools/stand-in/include -Wl,-soname,$(@F)
RUNTIME_DRIVER = -L$(RUNTIME_DIR) -l:libcuda.so.1 -Wl,-rpath,'$$ORIGIN' -Wl,-z,defs
RUNTIME_FILES := $(addprefix $(RUNTIME_DIR)/,libcudart.so.13 libnvidia-ml.so.1 libcudamath.so run)

.PHONY: sim-runtime torch-venv

sim-runtime: $(RUNTIME_FILES)

torch-venv: | $(TORCH_VENV)/bin/torchrun

$(BUILD)/torch/bin/torchrun:
	$(PYTHON) -m venv $(BUILD)/torch
	$(BUILD)/torch/bin/python $(PIP_INSTALL) torch==2.11.0 numpy

$(RUNTIME_INCLUDE)/crt/host_config.h:
	$(PYTHON) -m venv $(BUILD)/cuda-headers/venv
	$(BUILD)/cuda-headers/venv/bin/python $(PIP_INSTALL) --target $(BUILD)/cuda-headers \
	  nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88

# -Bsymbolic: like the real runtime's, its own calls must not land in a preloaded library.
$(RUNTIME_DIR)/libcudart.so.13: $(wildcard tools/stand-in/runtime/*.cpp tools/stand-in/runtime/*.h) tools/stand-in/runtime/exports.map \
    | sim $(RUNTIME_INCLUDE)/crt/host_config.h
	$(CXX) -std=c++17 $(RUNTIME_FLAGS) -isystem $(RUNTIME_INCLUDE) $(filter %.cpp,$^) -o $@ \
	  -Wl,-Bsymbolic,--version-script=tools/stand-in/runtime/exports.map $(RUNTIME_DRIVER)

$(RUNTIME_DIR)/libnvidia-ml.so.1: tools/stand-in/runtime/nvml.c | sim
	$(CC) $(RUNTIME_FLAGS) -Wno-unused-parameter $< -o $@ $(RUNTIME_DRIVER)

$(RUNTIME_DIR)/libcudamath.so: tools/stand-in/runtime/math.c | sim
	$(CC) $(RUNTIME_FLAGS) -Wno-unused-parameter $< -o $@

$(RUNTIME_DIR)/run: tools/stand-in/runtime/run | sim
	cp $< $@
