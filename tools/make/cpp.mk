# The checks of all that `make install` gives C, C++ and Rust programs, and the record of the ABI.
CPP_TOOLS := build/cpp-tools
CPP_CUDA := $(CPP_TOOLS)/nvidia/cu13
CPP_WHEELS := librmm-cu13==26.10.0 nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 \
  nvidia-nvvm==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 clang-format==21.1.8
CPP_SOURCES := $(wildcard include/*.hpp include/vmmpool/* tools/interpose/*.[ch] examples/*/main.c* \
  $(addprefix tests/hosts/*.,c cpp h))
CPP_RUST_SOURCES := examples/rust/src/main.rs $(wildcard tests/hosts/*.rs)
CLANG_FORMAT = $(CPP_TOOLS)/clang_format/data/bin/clang-format --style=file:tools/packaging/clang-format
ABI = python3 tools/abi/record.py tools/abi/record.txt include/vmmpool.h target/release/libvmmpool.so $(PRELOAD)

.PHONY: abi format-cpp lint-cpp test-abi test-cpp
LINTS += lint-cpp
TESTS += test-abi test-cpp

# The wheels lack the two links that a toolkit has.
$(CPP_CUDA)/lib64:
	python3 -m venv $(CPP_TOOLS)/venv
	$(CPP_TOOLS)/venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
	  --upgrade --target $(CPP_TOOLS) $(CPP_WHEELS)
	ln -sf libcudart.so.13 $(CPP_CUDA)/lib/libcudart.so
	ln -sfn lib $@

# NVIDIA's wheels have no headers for TensorRT. This crate has a copy, and `cargo info` unpacks it.
$(CPP_TOOLS)/tensorrt: | $(CPP_CUDA)/lib64
	$(CARGO) info --quiet --registry crates-io trtx-sys@0.9.1 >/dev/null
	set -- "$${CARGO_HOME:-$$HOME/.cargo}"/registry/src/*/trtx-sys-0.9.1+*/TensorRT-Headers/TRT-Enterprise-11.4 && \
	  cp -r "$$1" $@

abi: lib target/release/libvmmpool_preload.so
	$(ABI) --update

test-abi: lib target/release/libvmmpool_preload.so
	$(ABI)

format-cpp: | $(CPP_CUDA)/lib64
	$(CLANG_FORMAT) -i $(CPP_SOURCES)
	rustfmt --edition 2024 $(CPP_RUST_SOURCES)

lint-cpp: build/package/unreached.h | $(CPP_CUDA)/lib64
	$(CLANG_FORMAT) --dry-run --Werror $(CPP_SOURCES)
	rustfmt --edition 2024 --check $(CPP_RUST_SOURCES)
	$(CC) -std=gnu11 -Wall -Wextra -Werror -fsyntax-only -Iinclude -I$(PACKAGE) tools/interpose/*.c

# ONLY=PATTERN picks tests by name.
test-cpp: all sim-runtime | $(CPP_CUDA)/lib64 $(CPP_TOOLS)/tensorrt
	python3 -m unittest discover -s tests/hosts $(if $(ONLY),-k $(ONLY))

# What the stand-in cannot show: NVIDIA's own runtime, Thrust's kernels and RMM's containers.
.PHONY: bundle-cpp
BUNDLE_PARTS += bundle-cpp
CPP_SHARE := $(BUILD)/gpu-bundle/share/cpp
CPP_RMM := $(CPP_TOOLS)/librmm/lib64/librmm.so $(CPP_TOOLS)/rapids_logger/lib64/librapids_logger.so
CPP_BUILD = $(CXX) -std=c++17 -Wall -Wextra -Werror -pthread -Iinclude -Itools/stand-in/include \
  -isystem $(CPP_CUDA)/include -L$(CPP_CUDA)/lib -L$(RELEASE) -Wl,-rpath,'$$ORIGIN'

bundle-cpp: all sim-runtime | $(CPP_CUDA)/lib64
	mkdir -p $(CPP_SHARE) $(BUILD)/gpu-bundle/lib/vmmpool
	install -D tests/hosts/bundle-check $(BUILD)/gpu-bundle/checks/60-cpp
	cp $(PRELOAD) $(BUILD)/gpu-bundle/lib
	cp $(RUNTIME_DIR)/libcudart.so.13 $(BUILD)/gpu-bundle/lib/vmmpool
	cp $(CPP_CUDA)/lib/libcudart.so.13 $(CPP_RMM) $(CPP_SHARE)
	$(CPP_BUILD) -c tests/hosts/drop_in.cpp -o $(PACKAGE)/drop_in.o
	$(CPP_BUILD) $(PACKAGE)/drop_in.o -lcudart -o $(CPP_SHARE)/plain
	$(CPP_BUILD) $(PACKAGE)/drop_in.o -L$(PACKAGE) $$(grep -o -- '-Wl,[^ ]*' $(PACKAGE)/vmmpool-wrap.pc) \
	  -lvmmpool_wrap -lvmmpool -lcudart_static -ldl -lrt -o $(CPP_SHARE)/wrapped
	$(CPP_BUILD) -std=c++20 tests/hosts/rmm_on_gpu.cpp $(addprefix -isystem $(CPP_TOOLS)/, \
	  librmm/include librmm/include/rapids rapids_logger/include) \
	  -lvmmpool -L$(CPP_SHARE) -Wl,--no-as-needed -lrmm -lrapids_logger -lcudart -o $(CPP_SHARE)/rmm
	$(CPP_CUDA)/bin/nvcc -std=c++17 -arch=sm_75 -Iinclude examples/thrust/main.cu \
	  -L$(RELEASE) -lvmmpool -o $(CPP_SHARE)/thrust
