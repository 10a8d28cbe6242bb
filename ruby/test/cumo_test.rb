# frozen_string_literal: true

require_relative "helper"

# The drop-in, on the extension in test/cumo. It changes a process for good, so each test has its own.
class CumoTest < PoolTest
  PRELUDE = <<~RUBY
    require "./test/stand_in"
    require "vmmpool/cumo"
    include Cumo::CUDA
    def array(size) = Cumo::UInt8.new(size).allocate
    def drop = Thread.new { yield && nil }.join
  RUBY

  # The side stream never allocates and is never cumo's current one, so the pool does not hear of it.
  FREED_UNDER_A_KERNEL = <<~RUBY
    used = array(64 * MIB)
    address = used.address
    StandIn.check(StandIn.cudasim_write(StandIn.slow_stream, address, 64 * MIB))
    used.free
  RUBY

  def test_arrays_come_from_the_pool_and_the_cpu_reads_them
    %w[context streams].each do |build|
      assert_prints(["hello", 0, 1, 512], <<~RUBY, build:)
        kept = Cumo::UInt8.from_binary("hello")
        p [kept.to_binary, Cumo.own_blocks, VmmPool.stats[:live_allocations], MemoryPool.used_bytes]
      RUBY
    end
  end

  def test_cumos_own_context_gives_way_to_the_primary
    assert_prints [true, 1], <<~RUBY
      p [StandIn.handle { StandIn.cuCtxGetCurrent(_1) } == StandIn.use_device(0), StandIn.cudasim_calls("cuCtxDestroy")]
    RUBY
  end

  def test_the_memory_pool_methods
    assert_prints [[1024, true, true], [0, true], nil, [0, 0, 0]], <<~RUBY
      kept = array(1000)
      live = [MemoryPool.used_bytes, MemoryPool.total_bytes == 1024 + MemoryPool.free_bytes, MemoryPool.free_bytes > 0]
      kept.free
      freed = [MemoryPool.used_bytes, MemoryPool.n_free_blocks > 0]
      p [live, freed, MemoryPool.free_all_blocks(0), %i[total_bytes free_bytes n_free_blocks].map { MemoryPool.send(_1) }]
    RUBY
  end

  def test_the_memory_pool_methods_leave_out_what_is_asleep
    assert_prints [0, 0, 0], <<~RUBY
      $kept = VmmPool::Buffer.new(1000)
      VmmPool.sleep
      p %i[used_bytes free_bytes total_bytes].map { MemoryPool.send(_1) }
    RUBY
  end

  def test_switching_while_pointers_are_live
    assert_prints [[true, false, false, false, true, true], [2, 1024], %w[on off], [0, 0]], <<~RUBY
      states = []
      drop do
        on = Array.new(2) { Cumo::UInt8.from_binary("on") }
        states << MemoryPool.disable << MemoryPool.disable << MemoryPool.enabled?
        StandIn.use_device(0)
        off = Array.new(2) { Cumo::UInt8.from_binary("off") }
        $both = [Cumo.own_blocks, MemoryPool.used_bytes]
        on.pop.free
        states << MemoryPool.enable << MemoryPool.enable << MemoryPool.enabled?
        off.pop.free
        $left = (on + off).map(&:to_binary)
      end
      GC.start
      p [states, $both, $left, [Cumo.own_blocks, MemoryPool.used_bytes]]
    RUBY
  end

  def test_cumos_setting_is_honoured
    assert_prints [false, 1], "array(1); p [MemoryPool.enabled?, Cumo.own_blocks]", env: { "CUMO_MEMORY_POOL" => "OFF" }
  end

  def test_bytes_are_counted_once
    assert_prints [1, true], <<~RUBY
      GC.start
      GC.disable
      before = GC.stat(:malloc_increase_bytes)
      array(16 * MIB)
      times = (GC.stat(:malloc_increase_bytes) - before).fdiv(16 * MIB).round
      GC.enable
      1000.times { array(16 * MIB) }
      p [times, VmmPool.stats[:peak_held_bytes] < 1024 * MIB]
    RUBY
  end

  def test_out_of_memory_collects_retries_then_raises_cumos_error
    assert_prints [80 * MIB, true], <<~RUBY
      VmmPool.limit = 100 * MIB
      GC.disable
      drop { array(80 * MIB) }
      kept = array(80 * MIB)
      begin
        array(80 * MIB)
      rescue Cumo::CUDA::OutOfMemoryError => e
        p [MemoryPool.used_bytes, e.message.include?("limit")]
      end
      kept.free
    RUBY
  end

  def test_stress_ractors_and_fork
    assert_prints [[true] * 4, true, "kept"], <<~RUBY
      Warning[:experimental] = false
      kept = Cumo::UInt8.from_binary("kept")
      GC.stress = true
      10.times { array(MIB) }
      GC.stress = false
      Process.wait(fork { kept.free })
      child = $?.success?
      ractors = Array.new(4) do |number|
        Ractor.new(number.to_s * 100) { |text| Array.new(500) { Cumo::UInt8.from_binary(text).to_binary }.all?(text) }
      end
      p [ractors.map(&:take), child, kept.to_binary]
    RUBY
  end

  # In the tests of streams, the stand-in stops the program if a block is reused too early.
  def test_a_free_waits_for_the_allocations_stream_and_the_current_one
    assert_prints [2, 0], <<~RUBY, build: "streams"
      own, other, third = Array.new(3) { StandIn.slow_stream }
      addresses = [own, other].map do |user|
        Runtime.current_stream = own
        used = array(64 * MIB)
        Runtime.current_stream = user
        address = used.launch.address
        Runtime.current_stream = other
        used.free
        Runtime.current_stream = third
        ($kept ||= []) << array(64 * MIB).launch
        StandIn.cuCtxSynchronize
        address == $kept.last.address
      end
      p [addresses.count(false), VmmPool.stats[:host_stalls]]
    RUBY
  end

  def test_a_block_is_reused_at_once_on_its_stream
    assert_prints [true, 0], <<~RUBY, build: "streams"
      Runtime.current_stream = StandIn.slow_stream
      first = array(64 * MIB).launch
      address = first.address
      first.free
      reused = array(64 * MIB).launch.address == address
      p [reused, %w[cuEventRecord cuCtxRecordEvent cuStreamWaitEvent].sum { StandIn.cudasim_calls(_1) }]
    RUBY
  end

  def test_a_third_stream_grows_past_memory_that_a_side_stream_uses
    assert_prints [false, 0], FREED_UNDER_A_KERNEL + <<~RUBY, build: "streams"
      Runtime.current_stream = StandIn.slow_stream
      p [array(64 * MIB).launch.address == address, StandIn.cudasim_calls("cuCtxRecordEvent")]
    RUBY
  end

  def test_under_a_limit_a_third_stream_gets_that_memory_after_the_side_stream
    assert_prints [true, 1], FREED_UNDER_A_KERNEL + <<~RUBY, build: "streams"
      VmmPool.limit = MemoryPool.total_bytes
      Runtime.current_stream = StandIn.slow_stream
      p [array(64 * MIB).launch.address == address, StandIn.cudasim_calls("cuCtxRecordEvent")]
    RUBY
  end

  def test_free_all_blocks_waits_for_a_side_stream
    %w[context streams].each do |build|
      assert_prints 0, "#{FREED_UNDER_A_KERNEL}MemoryPool.free_all_blocks; p MemoryPool.total_bytes", build:
    end
  end

  def test_arrays_may_be_more_than_the_device_has
    assert_prints [true, "last"], <<~RUBY, env: { "CUDASIM_CAPACITY" => "256M" }
      kept = [100, 100, 100, 300].map { array(_1 * MIB) }
      p [MemoryPool.used_bytes == kept.size * 150 * MIB, Cumo::UInt8.from_binary("last").to_binary]
    RUBY
  end

  def test_a_driver_that_does_not_oversubscribe_gives_cumos_error
    assert_prints 200 * MIB, <<~RUBY, env: { "CUDASIM_CAPACITY" => "256M", "CUDASIM_OVERSUBSCRIBE" => "0" }
      $kept = array(200 * MIB)
      begin
        array(200 * MIB)
      rescue Cumo::CUDA::OutOfMemoryError
        p MemoryPool.used_bytes
      end
    RUBY
  end

  def test_an_array_may_outlive_its_stream
    assert_prints 0, <<~RUBY, build: "streams"
      Runtime.current_stream = stream = StandIn.slow_stream
      old = array(64 * MIB).launch
      Runtime.current_stream = 0
      Runtime.cudaStreamDestroy(stream)
      old.free
      array(64 * MIB).launch.free
      p MemoryPool.used_bytes
    RUBY
  end

  # cumo's Stream#destroy and its finalizer both call free_all_blocks with the stream.
  def test_destroying_a_stream_trims_nothing_and_strands_nothing
    assert_prints [[true, 0], true], <<~RUBY, build: "streams"
      use_and_destroy_a_stream = lambda do
        Runtime.current_stream = stream = StandIn.slow_stream
        array(64 * MIB).launch.free
        Runtime.current_stream = 0
        Runtime.cudaStreamSynchronize(stream)
        Runtime.cudaStreamDestroy(stream)
        held, calls = MemoryPool.total_bytes, StandIn.cudasim_calls("*")
        MemoryPool.free_all_blocks(stream)
        calls = StandIn.cudasim_calls("*") - calls
        [MemoryPool.total_bytes == held, calls]
      end
      p [*Array.new(200) { use_and_destroy_a_stream.call }.uniq, VmmPool.stats[:peak_held_bytes] <= 2048 * MIB]
    RUBY
  end

  def test_the_user_is_told_when_cumo_was_loaded_first
    assert_match(/did not take hold: cumo is loaded already.*\n1\n/, refused("context", 'require "cumo"'))
  end

  def test_the_user_is_told_when_cumo_binds_to_itself
    assert_match(/did not take hold: .*-Bno-symbolic\n1\n/, refused("symbolic"))
  end

  private

  def assert_prints(expected, script, build: "context", env: {})
    assert_equal "#{expected.inspect}\n", ruby("-Icumo-#{build}", "-e", PRELUDE + script, env:)
  end

  # The message, then how many blocks an array takes from cumo's own allocator, which must still work.
  def refused(build, first = "")
    ruby("-Icumo-#{build}", "-e", first, "-e", <<~RUBY)
      begin
        require "vmmpool/cumo"
      rescue VmmPool::Error => e
        puts e.message
      end
      GC.disable
      before = Cumo.own_blocks
      Cumo::UInt8.new(1).allocate
      p Cumo.own_blocks - before
    RUBY
  end
end
