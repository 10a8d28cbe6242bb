# The stand-in driver. It gets a folder of its own, so that nothing finds it by accident.
SIM_DRIVER := $(RELEASE)/sim/libcuda.so.1

.PHONY: sim

# The copy is renamed into place, so that programs which have the old one loaded keep running.
sim:
	$(CARGO) build --release -p cudasim
	@mkdir -p $(RELEASE)/sim
	@cmp -s $(RELEASE)/libcudasim.so $(SIM_DRIVER) || \
		{ cp $(RELEASE)/libcudasim.so $(SIM_DRIVER).new && mv $(SIM_DRIVER).new $(SIM_DRIVER); }
	@ln -sf libcuda.so.1 $(RELEASE)/sim/libcuda.so

.PHONY: test-sim
TESTS += test-sim

test-sim: sim
	$(CARGO) test --release -p cudasim

.PHONY: bench-sim

bench-sim: sim
	LD_LIBRARY_PATH=$(RELEASE)/sim $(CARGO) run --release -p cudasim --example speed
