# frozen_string_literal: true

require "objspace"
require_relative "helper"

# Buffers that are left to the collector.
class CollectorTest < PoolTest
  Buffer = VmmPool::Buffer

  def test_dropped_buffers_keep_the_pool_small
    1000.times { Buffer.new(16 * MIB) }
    assert_operator stat(:peak_held_bytes), :<, 1024 * MIB
  end

  def test_so_do_those_on_a_stream
    stream = StandIn.slow_stream
    1000.times { StandIn.write(Buffer.new(16 * MIB, stream:)) }
    assert_operator stat(:peak_held_bytes), :<, 1024 * MIB
  end

  def test_memsize_counts_device_bytes_until_the_free
    buffer = Buffer.new(MIB)
    assert_operator ObjectSpace.memsize_of(buffer), :>, MIB
    buffer.free
    assert_operator ObjectSpace.memsize_of(buffer), :<, 1024
  end

  def test_out_of_memory_collects_and_retries
    VmmPool.limit = 100 * MIB
    GC.disable
    [nil, StandIn.slow_stream].each do |stream|
      # Many, since a stale word on the stack may keep one of them.
      drop { 20.times { StandIn.write(Buffer.new(4 * MIB, stream:)) } }
      assert_operator stat(:used_bytes), :>=, 80 * MIB
      Buffer.new(70 * MIB) do |buffer|
        StandIn.write(buffer)
        assert_includes (70 * MIB)..(78 * MIB), stat(:used_bytes)
      end
    end
  ensure
    GC.enable
  end

  def test_out_of_memory_then_raises_and_the_pool_goes_on
    VmmPool.limit = 100 * MIB
    Buffer.new(80 * MIB) do
      collections = GC.count
      error = assert_raises(VmmPool::OutOfMemoryError) { Buffer.new(80 * MIB) }
      assert_match(/limit/, error.message)
      assert_includes 1..3, GC.count - collections
    end
    assert_equal 80 * MIB, Buffer.new(80 * MIB, &:size)
  end

  def test_a_buffer_may_outlive_its_stream
    stream = StandIn.slow_stream
    GC.disable
    drop { 10.times { StandIn.write(Buffer.new(MIB, stream:)) } }
    StandIn.check(StandIn.cuStreamDestroy_v2(stream))
    GC.enable
    GC.start
    stalls = stat(:host_stalls)
    Buffer.new(MIB) { |buffer| StandIn.write(buffer) }
    assert_equal [0, stalls + 1], [stat(:live_allocations), stat(:host_stalls)]
  end

  def test_a_dropped_buffer_does_not_spoil_a_capture
    stream = StandIn.slow_stream
    drop { Buffer.new(MIB, stream:) }
    StandIn.check(StandIn.cuStreamBeginCapture_v2(stream, 0))
    GC.start
    Buffer.new(MIB, stream:) { |buffer| StandIn.write(buffer) }
    StandIn.check(StandIn.cuGraphDestroy(StandIn.handle { |out| StandIn.cuStreamEndCapture(stream, out) }))
    assert_equal 1, stat(:live_allocations)
    VmmPool.trim
    assert_equal 0, stat(:live_allocations)
  end

  def test_stress_and_compaction
    assert_equal "0\n", ruby("-rvmmpool", "-r./test/stand_in", "-e", <<~RUBY)
      StandIn.use_device(0)
      stream = StandIn.slow_stream
      VmmPool.limit = 64 * MIB
      GC.verify_compaction_references(toward: :empty)
      Thread.new do
        StandIn.use_device(0)
        GC.stress = true
        kept = Array.new(4) do |index|
          VmmPool::Buffer.new(MIB, stream: index.odd? ? stream : nil)
          VmmPool::Buffer.new(MIB, kind: :managed) { VmmPool.stats }
          VmmPool::Buffer.new(MIB)
        end
        begin
          VmmPool::Buffer.new(65 * MIB)
        rescue VmmPool::OutOfMemoryError
          GC.stress = false
        end
        abort "no error was raised" if GC.stress
        kept.each { |buffer| StandIn.write(buffer) }
        nil
      end.join
      GC.start
      VmmPool.trim
      p VmmPool.stats[:live_allocations]
    RUBY
  end

  def test_buffers_that_live_until_exit
    assert_equal "", ruby("-rvmmpool", "-r./test/stand_in", "-e", <<~RUBY)
      StandIn.use_device(0)
      stream = StandIn.slow_stream
      $kept = [VmmPool::Buffer.new(MIB), VmmPool::Buffer.new(MIB, stream: stream)]
      StandIn.cuStreamDestroy_v2(stream)
    RUBY
  end
end
