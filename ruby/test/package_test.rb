# frozen_string_literal: true

require "fileutils"
require "rbs"
require "tmpdir"
require_relative "helper"

# Installing and loading the gem, its signatures, and the examples.
class PackageTest < PoolTest
  def test_the_buffers_example
    assert_match(/\Aread back: hello\n.* at most \d{2,3} MiB\nrefused: .*raise the limit/m, ruby("examples/buffers.rb"))
  end

  def test_the_cumo_example
    assert_equal "read back: hello\ncumo uses 512 bytes, in 1 block of the pool\n",
                 ruby("-Icumo-context", "examples/arrays.rb")
  end

  def test_the_version_is_the_librarys
    version = Fiddle::Function.new(Fiddle.dlopen("libvmmpool.so.1")["pool_version"], [], Fiddle::TYPE_VOIDP)
    assert_equal version.call.to_s, VmmPool::VERSION
  end

  def test_loading_starts_no_driver_and_makes_no_pool_name_global
    assert_equal "false\nunknown\n", ruby("-rvmmpool", "-rfiddle", "-e", <<~RUBY)
      p File.read("/proc/self/maps").include?("libcuda")
      puts((Fiddle::Handle::DEFAULT["pool_free"] rescue "unknown"))
    RUBY
  end

  def test_a_copy_that_is_already_loaded_is_taken
    Dir.mktmpdir do |directory|
      FileUtils.cp("#{WORK}/prefix/lib/libvmmpool.so.1", directory)
      assert_equal "#{directory}/libvmmpool.so.1\n", ruby("-rfiddle", "-e", <<~'RUBY', directory)
        $library = Fiddle::Handle.new("#{ARGV[0]}/libvmmpool.so.1", Fiddle::RTLD_NOW)
        require "vmmpool"
        puts File.read("/proc/self/maps").scan(%r{/\S*libvmmpool\S*}).uniq
      RUBY
    end
  end

  def test_pkg_config_finds_the_library
    output, status = install("PKG_CONFIG_PATH" => "#{WORK}/prefix/lib/pkgconfig")
    assert_predicate status, :success?, output
  end

  def test_installing_without_the_library_says_what_to_do
    output, status = install("PKG_CONFIG_LIBDIR" => "/nonexistent", "PKG_CONFIG_PATH" => nil)
    skip "vmmpool is installed system-wide" if status.success? && !ENV["CI"]
    assert_match(/cannot find vmmpool.h.*make install.*--with-vmmpool-dir/m, output)
  end

  def test_a_library_that_has_moved
    File.rename("#{WORK}/prefix", "#{WORK}/moved")
    script = 'begin; require "vmmpool"; p VmmPool.limit; rescue LoadError => e; puts e.message; end'
    assert_match(/cannot load its C library.*LD_LIBRARY_PATH/, ruby("-e", script))
    path = "#{WORK}/moved/lib:#{ENV.fetch('LD_LIBRARY_PATH')}"
    assert_equal "nil\n", ruby("-e", script, env: { "LD_LIBRARY_PATH" => path })
  ensure
    File.rename("#{WORK}/moved", "#{WORK}/prefix")
  end

  def test_no_device
    script = "begin; VmmPool::Buffer.new(1); rescue VmmPool::Error => e; puts e.message; end"
    assert_match(/device/i, ruby("-rvmmpool", "-e", script, env: { "CUDASIM_DEVICES" => "0" }))
  end

  def test_the_signatures_name_every_public_method
    loader = RBS::EnvironmentLoader.new
    loader.add(path: Pathname(Gem.loaded_specs.fetch("vmmpool").gem_dir) / "sig")
    types = RBS::Environment.from_loader(loader).class_decls
    [VmmPool, VmmPool::Buffer, VmmPool::Heap].each do |type|
      declared = types.fetch(TypeName("::#{type}")).primary.decl.members.grep(RBS::AST::Members::MethodDefinition)
      defined = type.singleton_methods(false) + type.public_instance_methods(false)
      assert_equal defined.sort, (declared.map(&:name) - [:initialize]).sort
    end
  end

  private

  def install(env)
    Dir.mktmpdir do |directory|
      Open3.capture2e(env, "gem", "install", "--local", "--no-document", "--install-dir", directory,
                      "#{WORK}/vmmpool.gem")
    end
  end
end
