# The header and the other generated files, the Rust linters and the unit tests.
# Unoptimized: cbindgen takes far longer to optimize than to run.
HEADER = $(CARGO) run --quiet -p vmmpool-header

.PHONY: header lint-header lint-rust test-unit
LINTS += lint-header lint-rust
TESTS += test-unit

header:
	$(HEADER)

lint-header:
	$(HEADER) -- --check
	for mode in "" -DCUDA_API_PER_THREAD_DEFAULT_STREAM; do \
	  $(CC) -std=c99 -pedantic -Wall -Wextra -Werror $$mode -fsyntax-only -x c include/vmmpool.h && \
	  $(CXX) -std=c++11 -pedantic -Wall -Wextra -Werror $$mode -fsyntax-only -x c++ include/vmmpool.h \
	  || exit 1; done

lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --release --workspace --all-targets -- -D warnings

# Optimizing the library would take far longer than its unit tests run.
test-unit:
	$(CARGO) test --release -p vmmpool --lib --config profile.release.package.vmmpool.opt-level=0
