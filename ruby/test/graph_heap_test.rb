# frozen_string_literal: true

require_relative "helper"

# Heaps whose graphs share memory.
class GraphHeapTest < PoolTest
  Heap = VmmPool::Heap

  def test_each_is_new_and_no_name_finds_it
    heap = Heap.for_graphs(device: 1)
    assert_equal 3, [heap, Heap.for_graphs(device: 1), Heap.new(heap.name, device: 1)].uniq.size
    assert_equal [1, 0], [heap.device, Heap.for_graphs.device]
    assert Ractor.shareable?(heap)
    assert_raises(TypeError) { Marshal.dump(heap) }
    heap.release
    assert_includes assert_raises(ArgumentError) { heap.stats }.message, heap.name
  end

  def test_its_graphs_share_its_memory
    heap = Heap.for_graphs
    stream = StandIn.slow_stream
    graphs = Array.new(3) do
      StandIn.capture(stream) { VmmPool::Buffer.new(64 * MIB, stream:, heap:) { StandIn.write(_1) } }
    end
    assert_equal 1, heap.stats[:held_bytes] / (64 * MIB)
    heap.release
    VmmPool.trim
    graphs.each { StandIn.check(StandIn.cuGraphLaunch(_1, stream)) }
  ensure
    # Their memory would stay held in later tests.
    graphs&.each { StandIn.check(StandIn.cuGraphExecDestroy(_1)) }
  end
end
