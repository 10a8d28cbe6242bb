# The contract's tests, through the shipped library on the stand-in: see docs/testing.md.
# More threads than cores, as some tests mostly sleep.
CONTRACT = $(CARGO) test --release -p vmmpool-tests -- --test-threads=6
CHECKED := $(CURDIR)/target/checked

.PHONY: test-contract test-checked soak mutants
TESTS += test-contract test-checked

test-contract: lib sim
	$(CONTRACT)

# The build that checks its arithmetic and its invariants, and whose locks helgrind can see.
test-checked: sim
	CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS=true $(CARGO) build --release --features check --target-dir $(CHECKED)
	TEST_LIBRARY=$(CHECKED)/release/libvmmpool.so $(CONTRACT) \
		--include-ignored --skip soak random:: sleep:: locking:: graphs:: views:: page_policy:: arguments:: limits:: field_reports::sizes heap programs::a_warm_pair

soak: lib sim
	TEST_TIMEOUT=86400 $(CONTRACT) --ignored --nocapture random::soak

# Needs `cargo install cargo-mutants`. Those that the quick tests miss then face the rest.
# It works on a copy of the tests and the stand-in, so they may be rebuilt meanwhile.
MUTANTS := $(BUILD)/mutants
MUTATE = CARGO=$(CURDIR)/tests/contract/mutant-cargo CONTRACT_TESTS=$(MUTANTS)/deps/tests cargo-mutants mutants \
	--file 'src/order/*.rs' --file 'src/pages/*.rs' --gitignore true --timeout 900 --output $(MUTANTS)
mutants: sim
	install -D $(SIM_DRIVER) $(MUTANTS)/sim/libcuda.so.1
	install -D "$$($(CARGO) test --release -p vmmpool-tests --no-run 2>&1 | \
		sed -n 's/.*Executable.*(\(.*\))/\1/p')" $(MUTANTS)/deps/tests
	$(MUTATE) || THOROUGH=1 $(MUTATE) --iterate
