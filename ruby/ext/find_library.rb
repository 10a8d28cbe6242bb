# frozen_string_literal: true

require "mkmf"
require "shellwords"

# Finds the installed library for both extensions. Neither links it: see vmmpool/library.c.
module FindLibrary
  extend MakeMakefile

  MISSING = <<~TEXT

    vmmpool: cannot find %<what>s. This gem needs the C library to be installed first.
    In vmmpool's source tree, run

        make install PREFIX=$HOME/.local

    then install the gem again, naming that prefix:

        gem install --local vmmpool*.gem -- --with-vmmpool-dir=$HOME/.local

    With Bundler: bundle config build.vmmpool --with-vmmpool-dir=$HOME/.local

  TEXT

  class << self
    def configure
      include_dir, lib_dir = directories
      $INCFLAGS << " -I#{include_dir.shellescape}" if include_dir
      $LDFLAGS << " -L#{lib_dir.shellescape} -Wl,--enable-new-dtags,-rpath,#{lib_dir.shellescape}" if lib_dir
      check_installation
      have_library("dl", "dlopen")
      $CFLAGS << " -std=gnu11 -fvisibility=hidden"
      $CFLAGS << " -Wall -Wextra -Wno-unused-parameter -Werror" if enable_config("werror")
    end

    private

    def check_installation
      abort format(MISSING, what: "vmmpool.h") unless have_header("vmmpool.h")
      abort format(MISSING, what: "a vmmpool.h new enough to have heaps") unless have_type("pool_heap_t", "vmmpool.h")
      abort format(MISSING, what: "libvmmpool.so") unless linkable?
    end

    # The options come first, then pkg-config. With neither, the compiler's own paths are searched.
    def directories
      prefix = option("dir")
      { "include" => "includedir", "lib" => "libdir" }.map do |name, variable|
        option(name) || (prefix ? File.join(prefix, name) : from_pkg_config(variable))
      end
    end

    def option(name)
      value = with_config("vmmpool-#{name}")
      abort "vmmpool: --with-vmmpool-#{name} needs a value: --with-vmmpool-#{name}=DIRECTORY" if value == true
      File.expand_path(value) if value
    end

    def from_pkg_config(variable)
      value = pkg_config("vmmpool", "variable=#{variable}")
      File.expand_path(value.gsub("\\ ", " ")) unless value.nil? || value.empty?
    end

    def linkable?
      checking_for("libvmmpool.so") { try_func("pool_version", "-lvmmpool", "vmmpool.h") }
    end
  end
end
