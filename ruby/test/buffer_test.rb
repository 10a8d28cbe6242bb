# frozen_string_literal: true

require_relative "helper"

# A buffer that is freed by its user.
class BufferTest < PoolTest
  Buffer = VmmPool::Buffer

  def test_a_buffer_describes_its_block
    buffer = Buffer.new(1000)
    assert_equal [1000, :device, 0, 0], [buffer.size, buffer.kind, buffer.stream, buffer.device]
    assert_equal 0, buffer.address % 512
    assert_equal "#<VmmPool::Buffer 1000 bytes, device, at 0x#{buffer.address.to_s(16)}>", buffer.inspect
    StandIn.write(buffer)
  end

  def test_free_twice_leaves_the_next_owner_alone
    buffer = Buffer.new(1000)
    address = buffer.address
    buffer.free
    other = Buffer.new(1000)
    buffer.free
    assert_equal [address, 1], [other.address, stat(:live_allocations)]
    assert_predicate buffer, :freed?
    assert_raises(VmmPool::Error) { buffer.address }
  end

  def test_the_block_form_frees_however_it_is_left
    assert_equal :value, Buffer.new(1) { :value }
    assert_raises(IOError) { Buffer.new(1) { raise IOError } }
    Buffer.new(1) { break }
    Buffer.new(1, &:free)
    assert_equal 0, stat(:live_allocations)
  end

  # Each buffer gets the last one's memory, and the stand-in stops the program if that is too early.
  def test_a_recorded_stream_is_waited_for_and_may_be_gone_before_a_collection
    VmmPool.limit = 64 * MIB
    stream = StandIn.slow_stream
    use = lambda do |buffer|
      StandIn.check(StandIn.cuCtxSynchronize)
      buffer.record_stream(stream)
      StandIn.write(buffer, stream)
    end
    Buffer.new(64 * MIB, &use)
    Buffer.new(64 * MIB) { StandIn.write(_1) }
    drop { use.call(Buffer.new(64 * MIB)) }
    StandIn.check(StandIn.cuStreamDestroy_v2(stream))
    freed = Buffer.new(64 * MIB) { _1.tap { |buffer| StandIn.write(buffer) } }
    assert_raises(VmmPool::Error) { freed.record_stream(nil) }
  end

  def test_no_bytes
    Buffer.new(0) { |buffer| assert_equal [0, 0, nil, false], %i[address size device freed?].map { buffer.send(_1) } }
  end

  def test_the_cpu_can_use_managed_memory
    Buffer.new(4096, kind: :managed) do |buffer|
      Fiddle::Pointer.new(buffer.address)[4091, 5] = "hello"
      assert_equal "hello", Fiddle::Pointer.new(buffer.address + 4091).to_str(5)
    end
  end

  def test_each_kind_comes_from_its_own_driver_call
    { device: "cuMemCreate", managed: "cuMemAllocManaged", fixed: "cuMemAlloc" }.each do |kind, function|
      before = StandIn.cudasim_calls(function)
      Buffer.new(8 * MIB, kind:) { assert_operator StandIn.cudasim_calls(function), :>, before, kind }
    end
  end

  def test_each_network_buffer_has_a_handle_of_its_own
    Buffer.new(1, kind: :network) do |first|
      before = StandIn.cudasim_calls("cuMemCreate")
      Buffer.new(1, kind: :network) { |second| assert_operator (second.address - first.address).abs, :>=, 2 * MIB }
      assert_equal before + 1, StandIn.cudasim_calls("cuMemCreate")
    end
  end

  def test_a_named_device
    assert_equal 1, Buffer.new(1, device: 1, &:device)
    assert_raises(ArgumentError) { Buffer.new(1, device: 1, stream: StandIn.slow_stream) }
  end

  def test_a_free_is_ordered_on_the_buffers_stream
    stream = StandIn.slow_stream
    address = Buffer.new(48 * MIB, stream:) { |buffer| StandIn.write(buffer) || buffer.address }
    Buffer.new(48 * MIB, stream: StandIn.slow_stream) { |buffer| StandIn.write(buffer) }
    assert_equal address, Buffer.new(48 * MIB, stream: Fiddle::Pointer.new(stream), &:address)
  end

  def test_a_free_on_another_stream
    stream = StandIn.slow_stream
    buffer = Buffer.new(48 * MIB)
    address = buffer.address
    StandIn.write(buffer, stream)
    buffer.free(stream:)
    Buffer.new(48 * MIB) do |other|
      refute_equal address, other.address
      StandIn.write(other)
    end
  end

  def test_bad_arguments
    assert_match(/negative size/, assert_raises(ArgumentError) { Buffer.new(-1) }.message)
    assert_match(/:managed/, assert_raises(ArgumentError) { Buffer.new(1, kind: :host) }.message)
    assert_raises(ArgumentError) { Buffer.new(1, steam: 0) }
    assert_raises(TypeError) { Buffer.new("1") }
    assert_raises(TypeError) { Buffer.new(1, stream: "default") }
    assert_raises(RangeError) { Buffer.new(2**64) }
    assert_raises(VmmPool::OutOfMemoryError) { Buffer.new((2**64) - 1) }
    assert_equal 0, stat(:live_allocations)
  end

  def test_a_block_has_one_owner
    Buffer.new(1) do |buffer|
      assert_raises(TypeError) { buffer.dup }
      assert_raises(TypeError) { Marshal.dump(buffer) }
      assert_raises(TypeError) { buffer.send(:initialize, 1) }
    end
  end

  def test_a_driver_failure_is_not_out_of_memory
    StandIn.cudasim_fail("cuMemAllocManaged", 1, 1, 999)
    error = assert_raises(VmmPool::Error) { Buffer.new(8 * MIB, kind: :managed) }
    assert_instance_of VmmPool::Error, error
    assert_match(/cuMemAllocManaged/, error.message)
  end

  def test_a_buffer_from_before_a_reset_frees_nothing
    assert_equal "1\n", ruby("-rvmmpool", "-r./test/stand_in", "-e", <<~RUBY)
      StandIn.use_device(0)
      old = VmmPool::Buffer.new(512)
      StandIn.check(StandIn.cuDevicePrimaryCtxReset_v2(0))
      StandIn.use_device(0)
      VmmPool::Buffer.new(512) do
        old.free
        p VmmPool.stats[:live_allocations]
      end
    RUBY
  end
end
