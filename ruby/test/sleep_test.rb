# frozen_string_literal: true

require_relative "helper"

# Sleep and wake.
class SleepTest < PoolTest
  Buffer = VmmPool::Buffer

  def setup
    super
    @heap = VmmPool::Heap.new(name[0, 63])
  end

  def teardown
    VmmPool.limit = nil
    VmmPool.wake
    @heap.release
    super
  end

  def test_a_heap_sleeps_alone_and_its_buffers_work_after_the_wake
    buffers = [Buffer.new(4 * MIB, heap: @heap), Buffer.new(MIB)]
    assert_nil @heap.sleep
    assert_equal [0, 4 * MIB], [@heap.stats[:held_bytes], stat(:sleeping_bytes)]
    assert_nil @heap.wake
    buffers.each { StandIn.write(_1) }
  end

  def test_the_options_reach_the_pool
    buffer = Buffer.new(MIB, heap: @heap)
    assert_equal [0, 0], cycle_calls(discard: true)
    assert_equal [1, 0], cycle_calls(keep_buffer: true)
    assert_equal [0, 1], cycle_calls
    buffer.free
  end

  def test_the_module_takes_one_device_or_each
    buffers = [0, 1].map { |device| Buffer.new(MIB, device:) }
    VmmPool.sleep(device: 1, discard: true)
    assert_equal [0, MIB], asleep
    VmmPool.sleep
    VmmPool.wake(device: 1)
    assert_equal [MIB, 0], asleep
    buffers.each(&:free)
  end

  def test_a_wake_that_lacks_memory_collects_garbage_before_it_raises
    weights = Buffer.new(32 * MIB, heap: @heap)
    @heap.sleep(discard: true)
    VmmPool.limit = 48 * MIB
    Buffer.new(32 * MIB) { assert_raises(VmmPool::OutOfMemoryError) { @heap.wake } }
    drop { Buffer.new(32 * MIB) }
    @heap.wake
    StandIn.write(weights)
  end

  private

  def asleep = [0, 1].map { |device| VmmPool.stats(device:)[:sleeping_bytes] }

  # How often a sleep and a wake pin host memory, and free it.
  def cycle_calls(**options)
    calls = -> { %w[cuMemHostAlloc cuMemFreeHost].map { StandIn.cudasim_calls(_1) } }
    before = calls.call
    @heap.sleep(**options)
    @heap.wake
    calls.call.zip(before).map { |now, earlier| now - earlier }
  end
end
