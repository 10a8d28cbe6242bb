# The contract's tests, through the shipped library on the stand-in: see docs/testing.md.
CONTRACT = $(CARGO) test --release -p vmmpool-tests --
CHECKED := $(CURDIR)/target/checked

.PHONY: test-contract test-checked soak mutants
TESTS += test-contract test-checked

test-contract: lib sim
	$(CONTRACT)

# The build that checks its invariants after every operation, and whose locks helgrind can see.
test-checked: sim
	$(CARGO) build --release --features check --target-dir $(CHECKED)
	TEST_LIBRARY=$(CHECKED)/release/libvmmpool.so $(CONTRACT) \
		--include-ignored --skip soak random:: locking:: graphs:: moves::

soak: lib sim
	TEST_TIMEOUT=86400 $(CARGO) test --release -p vmmpool-tests \
		--config profile.release.package.vmmpool-tests.opt-level=2 -- --ignored --nocapture random::soak

# Needs `cargo install cargo-mutants`. Those that the quick tests miss then face the rest.
MUTATE = CARGO=$(CURDIR)/tests/mutant-cargo cargo-mutants mutants --timeout 600 \
	--file 'src/order/*.rs' --file 'src/pages/*.rs' --output $(BUILD)
mutants: lib sim
	@mkdir -p $(BUILD)
	export CONTRACT_TESTS=$(CURDIR)/$$($(CARGO) test --release -p vmmpool-tests --no-run 2>&1 | \
		sed -n 's/.*Executable.*(\(.*\))/\1/p'); \
	$(MUTATE) || THOROUGH=1 $(MUTATE) --iterate
