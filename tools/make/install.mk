# The interposers, the package files, and `make install`.
PREFIX ?= /usr/local
PACKAGE := build/package
PRELOAD := target/release/libvmmpool_preload.so
PACKAGE_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# The shell leaves the tilde of PREFIX=~/x alone in quotes.
install_root = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))

# SOURCE:PATH for each installed file. Nothing in them names the prefix, so the tree can be moved.
# The stand-in driver goes where no loader looks.
INSTALLED_PROGRAMS := \
  target/release/libvmmpool.so:lib/libvmmpool.so.1 \
  $(PRELOAD):lib/libvmmpool_preload.so \
  target/release/vmmpool:bin/vmmpool \
  target/release/sim/libcuda.so.1:lib/vmmpool/libcuda.so.1
INSTALLED_DATA := \
  $(foreach file,$(wildcard include/*.h include/*.hpp include/vmmpool/*.hpp),$(file):$(file)) \
  $(foreach file,LICENSE-APACHE LICENSE-MIT,$(file):share/doc/vmmpool/$(file)) \
  $(PACKAGE)/libvmmpool_wrap.a:lib/libvmmpool_wrap.a \
  $(foreach file,vmmpool.pc vmmpool-wrap.pc,$(PACKAGE)/$(file):lib/pkgconfig/$(file)) \
  $(foreach file,vmmpool-config.cmake vmmpool-config-version.cmake, \
    $(PACKAGE)/$(file):lib/cmake/vmmpool/$(file))
INSTALLED := $(INSTALLED_PROGRAMS) $(INSTALLED_DATA)

.PHONY: all install uninstall

all: lib cli sim $(filter $(PACKAGE)/%,$(subst :, ,$(INSTALLED)))

# `vmmpool run` looks for it beside itself.
cli: $(PRELOAD)

install:
	@# Under sudo there is often no cargo: it then installs what `make all` has built.
	@if $(CARGO) --version >/dev/null 2>&1; then $(MAKE) --no-print-directory all; fi
	@for pair in $(INSTALLED); do [ -f "$${pair%:*}" ] || \
	  { echo "$${pair%:*} is not built, and cargo does not run here: run 'make all' first" >&2; \
	    exit 1; }; done
	@for pair in $(INSTALLED_PROGRAMS); do \
	  install -D -m 755 "$${pair%:*}" "$(install_root)/$${pair#*:}" || exit 1; done
	@for pair in $(INSTALLED_DATA); do \
	  install -D -m 644 "$${pair%:*}" "$(install_root)/$${pair#*:}" || exit 1; done
	@ln -sf libvmmpool.so.1 "$(install_root)/lib/libvmmpool.so"
	@echo "Installed vmmpool $(PACKAGE_VERSION) in $(install_root)"

uninstall:
	@for pair in $(INSTALLED) :lib/libvmmpool.so; do \
	  rm -f "$(install_root)/$${pair#*:}" || exit 1; done
	@for folder in include/vmmpool lib/vmmpool lib/cmake/vmmpool share/doc/vmmpool; do \
	  [ ! -d "$(install_root)/$$folder" ] || \
	  rmdir --ignore-fail-on-non-empty "$(install_root)/$$folder" || exit 1; done
	@echo "Removed vmmpool from $(install_root)"

$(PACKAGE)/unreached.h: tools/interpose/unreached.txt
	@mkdir -p $(@D)
	@{ echo '#define UNREACHED \'; sed 's/.*/"&\\n" \\/' $<; echo '""'; } > $@

$(PACKAGE)/%.o: tools/interpose/%.c $(wildcard tools/interpose/*.h) include/vmmpool.h $(PACKAGE)/unreached.h
	$(CC) -std=gnu11 -O2 -fPIC -Wall -Wextra $(CFLAGS) -Iinclude -I$(PACKAGE) -c $< -o $@

$(PACKAGE)/libvmmpool_wrap.a: $(PACKAGE)/announce.o $(PACKAGE)/hooks.o $(PACKAGE)/wrap.o
	$(AR) rcs $@ $^

$(PRELOAD): $(PACKAGE)/announce.o $(PACKAGE)/hooks.o $(PACKAGE)/preload.o tools/interpose/preload.map
	@mkdir -p $(@D)
	$(CC) -shared $(LDFLAGS) -Wl,-z,defs,-soname,$(@F),-rpath,'$$ORIGIN' $(filter %.o,$^) \
	  -Wl,--version-script=tools/interpose/preload.map -ldl -pthread -o $@

# --undefined brings the hooks in even where the first cudaMalloc comes later on the link line.
$(PACKAGE)/%: tools/packaging/%.in $(PACKAGE)/wrap.o Cargo.toml
	@wrap=$$(nm $(PACKAGE)/wrap.o | sed -n 's/.* __wrap_/,--wrap=/p' | tr -d '\n') && \
	  sed -e 's/@VERSION@/$(PACKAGE_VERSION)/' \
	    -e "s/@WRAP@/--undefined=__wrap_cudaMalloc$$wrap/" $< > $@
