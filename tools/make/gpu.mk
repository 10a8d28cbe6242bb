# The GPU bundle: one folder that checks the pool on a machine with only a driver. See docs/gpu.md.
# To add a check, name a target in BUNDLE_PARTS that copies it to $(BUILD)/gpu-bundle/checks/.
GPU_BUNDLE := $(BUILD)/gpu-bundle
GPU_CC = $(CC) -std=gnu11 -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -Itests/gpu -Iinclude -Itools/stand-in/include -Wa,-Itests/gpu tests/gpu/device.c
GPU_LIBS = -L$(GPU_BUNDLE)/lib -L$(RELEASE)/sim -l:libcuda.so.1 -pthread -ldl
PTXAS := $(BUILD)/ptxas/nvidia/cu13/bin/ptxas

.PHONY: gpu-bundle bundle-base test-gpu-bundle lint-gpu
TESTS += test-gpu-bundle
LINTS += lint-gpu

# Expanded late, since files that are included after this one add parts.
.SECONDEXPANSION:
gpu-bundle: bundle-base $$(BUNDLE_PARTS)
	@size=$$(du -sm --apparent-size $(GPU_BUNDLE) | cut -f1); echo "$(GPU_BUNDLE): $$size MiB"; \
	  test $$size -lt 40 || { echo "The bundle must stay under 40 MiB"; exit 1; }

bundle-base: lib sim cli
	rm -rf $(GPU_BUNDLE)
	mkdir -p $(addprefix $(GPU_BUNDLE)/,bin lib/vmmpool share)
	cp -r tests/gpu/run tests/gpu/checks $(GPU_BUNDLE)
	cp $(RELEASE)/vmmpool $(GPU_BUNDLE)/bin
	cp $(SIM_DRIVER) $(GPU_BUNDLE)/lib/vmmpool
	cp $(RELEASE)/libvmmpool.so $(GPU_BUNDLE)/lib/libvmmpool.so.1
	ln -s libvmmpool.so.1 $(GPU_BUNDLE)/lib/libvmmpool.so
	echo $$($(RELEASE)/vmmpool --version) $$(git describe --always --dirty 2>/dev/null) > $(GPU_BUNDLE)/VERSION
	$(GPU_CC) tests/gpu/child.c tests/gpu/conformance/*.c -o $(GPU_BUNDLE)/bin/conformance $(GPU_LIBS)
	$(GPU_CC) tests/gpu/child.c tests/gpu/contract/*.c -o $(GPU_BUNDLE)/bin/contract $(GPU_LIBS) -lvmmpool
	$(GPU_CC) tests/gpu/sleep_cycle.c -o $(GPU_BUNDLE)/bin/sleep-cycle $(GPU_LIBS) -lvmmpool
	$(GPU_CC) tests/gpu/overrun.c -o $(GPU_BUNDLE)/bin/overrun $(GPU_LIBS) -lvmmpool

test-gpu-bundle: gpu-bundle
	tests/gpu/test-run $(GPU_BUNDLE)

$(PTXAS):
	$(PYTHON) -m venv $(BUILD)/ptxas/venv
	$(BUILD)/ptxas/venv/bin/python $(PIP_INSTALL) --no-deps --target $(BUILD)/ptxas nvidia-cuda-nvcc==13.0.88

# The stand-in reads neither the PTX nor NVIDIA's header, so NVIDIA's own files judge both here.
lint-gpu: $(PTXAS) $$(RUNTIME_INCLUDE)/crt/host_config.h
	for arch in sm_75 sm_90 sm_120; do $(PTXAS) --warning-as-error -arch $$arch tests/gpu/kernels.ptx -o /dev/null || exit 1; done
	sed -nE 's/^ +(CU[A-Za-z_]+) = ([0-9]+),?$$/_Static_assert(\1 == \2, "");/p' tools/stand-in/include/cuda_driver.h | \
	  $(CC) -fsyntax-only -include $(RUNTIME_INCLUDE)/cuda.h -x c -
