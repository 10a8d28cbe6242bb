# The vmmpool command, the demo and their tests.
.PHONY: cli demo test-cli
TESTS += test-cli

cli: lib sim
	$(CARGO) build --release -p vmmpool-cli

demo: cli
	@$(RELEASE)/vmmpool demo tests/traces/*.trace.gz

test-cli: cli
	$(CARGO) test --release -p vmmpool-cli
