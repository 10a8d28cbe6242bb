# Each part of the project adds its targets in tools/make/, and names its checks in TESTS and LINTS.
CARGO ?= cargo
RELEASE := $(CURDIR)/target/release
BUILD := $(CURDIR)/build
TESTS :=
LINTS :=

.DEFAULT_GOAL := lib
.NOTPARALLEL:
.PHONY: lib test lint clean

lib:
	$(CARGO) build --release

include $(sort $(wildcard tools/make/*.mk))

lint: $(LINTS)

# Many steps use one core, so the checks run in two lanes. What both need is made first, and the output of
# the first lane comes last.
FIRST_LANE := test-python test-cli test-gpu-bundle test-ruby
test: all sim-runtime torch-venv | $(PYTHON_TOOLS)/bin/ruff $(CPP_CUDA)/lib64
	@$(MAKE) $(FIRST_LANE) >$(BUILD)/first-lane.log 2>&1 & \
	$(MAKE) lint $(filter-out $(FIRST_LANE),$(TESTS)); second=$$?; \
	wait $$!; first=$$?; cat $(BUILD)/first-lane.log; test $$first = 0 -a $$second = 0

clean:
	rm -rf target $(BUILD)
