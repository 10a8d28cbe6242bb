# frozen_string_literal: true

require_relative "helper"

# Named heaps, and buffers from them.
class HeapTest < PoolTest
  Buffer = VmmPool::Buffer
  Heap = VmmPool::Heap

  # Each test's heap has the test's own name, since heaps outlive their objects.
  def heap(**options) = Heap.new(name[0, 63], **options)

  def test_a_name_finds_one_heap_on_each_device
    first = Heap.new("é", device: 1)
    assert_equal ["é", 1], [first.name, first.device]
    StandIn.use_device(1)
    spellings = ["é".encode("UTF-16LE"), "é".encode("ISO-8859-1")]
    assert_equal [first], [first, *spellings.map { Heap.new(_1) }].uniq
    assert_equal '#<VmmPool::Heap "default" on device 1>', Heap.new(:default).inspect
    refute_equal first, Heap.new("é", device: 0)
  end

  def test_marshal_finds_a_heap_by_its_name
    first = heap
    dumped = Marshal.dump(first)
    first.release
    again = Marshal.load(dumped) # rubocop:disable Security/MarshalLoad
    assert_equal [heap, 0], [again, again.stats[:requested_bytes]]
    refute_equal first, again
  end

  def test_a_heap_counts_its_own_buffers_and_outlives_its_object
    buffers = [Buffer.new(1000, heap:), Buffer.new(24)]
    GC.start
    assert_equal [heap, nil], buffers.map(&:heap)
    assert_equal [1000, 24, 1024], [heap.stats, Heap.new("default").stats, VmmPool.stats].map { _1[:requested_bytes] }
    assert_equal VmmPool.stats.keys, heap.stats.keys
  end

  def test_a_limit_binds_its_heap_alone
    assert_nil heap.limit
    heap.limit = 64 * MIB
    assert_raises(ArgumentError) { heap.limit = 0.8 }
    assert_equal [64 * MIB, nil], [heap.limit, VmmPool.limit]
    assert_includes assert_raises(VmmPool::OutOfMemoryError) { Buffer.new(65 * MIB, heap:) }.message, name
    assert_equal 65 * MIB, Buffer.new(65 * MIB, &:size)
    heap.set_limit(nil)
    assert_equal 65 * MIB, Buffer.new(65 * MIB, heap:, &:size)
  end

  def test_a_full_heap_collects_its_dropped_buffers
    heap.limit = 64 * MIB
    drop { Buffer.new(64 * MIB, heap:) }
    assert_equal 64 * MIB, Buffer.new(64 * MIB, heap:, &:size)
  end

  def test_a_released_heap_is_refused_and_its_buffers_live_on
    stale = heap
    buffer = Buffer.new(MIB, heap: stale)
    stale.release
    calls = [-> { stale.stats }, -> { stale.limit = MIB }, -> { stale.release }, -> { Buffer.new(1, heap: stale) }]
    calls.each { |call| assert_match(/heap/, assert_raises(ArgumentError, &call).message) }
    refute_equal stale, heap
    StandIn.write(buffer)
    buffer.free
    assert_equal 0, stat(:live_allocations)
  end

  def test_the_default_heap_cannot_be_released
    assert_match(/default/, assert_raises(ArgumentError) { Heap.new("default").release }.message)
  end

  def test_a_heap_implies_its_device_and_refuses_another
    other = heap(device: 1)
    assert_equal 1, Buffer.new(1, heap: other, &:device)
    [{ device: 0 }, { stream: StandIn.slow_stream }].each do |options|
      assert_match(/device/, assert_raises(ArgumentError) { Buffer.new(1, heap: other, **options) }.message)
    end
    assert_match(/device/, assert_raises(VmmPool::Error) { heap(device: 7) }.message)
  end

  def test_bad_names
    ["", "x" * 64, "é" * 32, "a\nb", "a\0b", "\xFF", "\xED\xA0\x80", "é".b].each do |bad|
      assert_match(/name/, assert_raises(ArgumentError) { Heap.new(bad) }.message)
    end
    [nil, 1].each { |bad| assert_match(/name/, assert_raises(TypeError) { Heap.new(bad) }.message) }
    assert_match(/VmmPool::Heap/, assert_raises(TypeError) { Buffer.new(1, heap: "weights") }.message)
  end

  def test_a_heap_is_shared_between_ractors
    assert Ractor.shareable?(heap)
  end
end
