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

test: lint $(TESTS)

clean:
	rm -rf target $(BUILD)
