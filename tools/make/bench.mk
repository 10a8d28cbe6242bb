# The benchmarks. ARGS reaches vmmpool-bench: see `make bench ARGS=--help`.
# For record-traces it reaches the recorder: ARGS="--only NAME" records one trace.
TRACES ?= tests/traces tests/traces/survivors
BENCH := $(RELEASE)/vmmpool-bench
TORCH_PEER := $(BUILD)/bench/libtorch_peer.so
SWEEP_TARGET := $(CURDIR)/target/sweep

.PHONY: bench check-model bench-reading bench-replacement bench-sleep microbench sweep record-traces record-bounds test-bounds test-bench bundle-bench bench-tool torch-peer
TESTS += test-bounds test-bench
BUNDLE_PARTS += bundle-bench

bench-tool: lib sim
	$(CARGO) build --release -p vmmpool-bench

torch-peer: sim-runtime torch-venv
	@$(MAKE) --no-print-directory -s $(TORCH_PEER)

$(TORCH_PEER): tools/bench/torch_peer.cpp
	@mkdir -p $(@D)
	torch=$$($(TORCH_PYTHON) -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)') && \
	$(CXX) -std=c++17 -O2 -shared -fPIC -Wall -Wextra -Werror -isystem "$$torch/include" \
	  -isystem "$$torch/../nvidia/cu13/include" -isystem $(RUNTIME_INCLUDE) $< -o $@ \
	  -L"$$torch/lib" -lc10_cuda -lc10 -Wl,-rpath,"$$torch/lib"

microbench: bench-tool
	@$(BENCH) micro $(ARGS)

bench-sleep: bench-tool
	@$(BENCH) sleep $(ARGS)

# How the command copes with large snapshots. SNAPSHOTS may name files of your own.
SNAPSHOTS ?= $(BUILD)/bench/snapshots/21.pickle $(BUILD)/bench/snapshots/210.pickle

$(BUILD)/bench/snapshots/%.pickle: tools/bench/reading/snapshots.py | sim-runtime torch-venv
	$(ON_SIM) $(TORCH_PYTHON) $< $(@D) $*

bench-reading: cli $(SNAPSHOTS)
	@python3 tools/bench/reading/measure.py $(RELEASE)/vmmpool $(SNAPSHOTS)

bench: bench-tool torch-peer
	@$(BENCH) compare --torch-peer $(TORCH_PEER) --json $(BUILD)/bench/figures.json \
	  --chart $(BUILD)/bench/chart.svg $(ARGS) $(TRACES)

bench-replacement: lib target/release/libvmmpool_preload.so sim-runtime
	@python3 tools/bench/replacement.py $(TRACES)

sweep: bench-tool torch-peer
	$(CARGO) build --release --features sweep --target-dir $(SWEEP_TARGET)
	@$(BENCH) sweep --library $(SWEEP_TARGET)/release/libvmmpool.so --tuning src/tuning.rs \
	  --torch-peer $(TORCH_PEER) $(ARGS) $(TRACES)

record-traces: wheel sim-runtime torch-venv
	$(WITH_PACKAGE) $(TORCH_PYTHON) tools/bench/workloads/recorder.py tests/traces $(ARGS)

record-bounds: bench-tool
	$(BENCH) bounds --record tests/traces

test-bounds: bench-tool
	$(BENCH) bounds tests/traces

test-bench: bench-tool torch-peer
	$(CARGO) build --features sweep --target-dir $(SWEEP_TARGET)
	TORCH_PEER=$(TORCH_PEER) SWEEP_LIBRARY=$(SWEEP_TARGET)/debug/libvmmpool.so \
	  $(CARGO) test --release -p vmmpool-bench

# The command's model of PyTorch's allocators against the real ones, on every trace.
check-model: bench-tool torch-peer
	TORCH_PEER=$(TORCH_PEER) $(CARGO) test --release -p vmmpool-bench --test model -- --ignored --nocapture

bundle-bench: bench-tool
	mkdir -p $(BUILD)/gpu-bundle/share/traces
	cp tests/traces/*.trace.gz $(BUILD)/gpu-bundle/share/traces
	cp $(BENCH) $(BUILD)/gpu-bundle/bin
	cp tools/bench/bundle-check $(BUILD)/gpu-bundle/checks/40-traces
