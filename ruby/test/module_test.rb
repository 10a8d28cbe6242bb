# frozen_string_literal: true

require_relative "helper"

# The module functions.
class ModuleTest < PoolTest
  def test_stats_has_every_field_of_the_header_in_order
    struct = File.read("#{WORK}/prefix/include/vmmpool.h")[/struct pool_stats_t \{.*?\} pool_stats_t/m]
    assert_equal struct.scan(/^ +uint64_t (\w+);/).flatten.map(&:to_sym), VmmPool.stats.keys
  end

  def test_stats_follow_a_buffer
    VmmPool::Buffer.new(1000) { assert_equal [1000, 1024], VmmPool.stats.values_at(:requested_bytes, :used_bytes) }
    assert_equal [0, 1024], VmmPool.stats.values_at(:used_bytes, :peak_used_bytes)
    VmmPool.reset_peaks
    assert_equal 0, stat(:peak_used_bytes)
  end

  def test_trim
    VmmPool::Buffer.new(480 * MIB).free
    VmmPool.trim(240 * MIB)
    assert_includes 1..(240 * MIB), stat(:held_bytes)
    VmmPool.trim(device: 1)
    assert_operator stat(:held_bytes), :>, 0
    VmmPool.trim
    assert_equal 0, stat(:held_bytes)
  end

  def test_limit
    assert_nil VmmPool.limit
    VmmPool.limit = 64 * MIB
    assert_equal 64 * MIB, VmmPool.limit
    assert_raises(VmmPool::OutOfMemoryError) { VmmPool::Buffer.new(65 * MIB) }
    VmmPool.limit = nil
    assert_equal 65 * MIB, VmmPool::Buffer.new(65 * MIB, &:size)
  end

  def test_a_bad_limit_changes_nothing
    VmmPool.limit = 1e9
    [-1, 0.8].each { |bytes| assert_raises(ArgumentError) { VmmPool.limit = bytes } }
    ["1G", false].each { |bytes| assert_raises(TypeError) { VmmPool.limit = bytes } }
    assert_raises(RangeError) { VmmPool.limit = 2**64 }
    assert_equal 10**9, VmmPool.limit
  end

  def test_the_default_device_is_the_current_one
    StandIn.use_device(1)
    VmmPool.limit = 64 * MIB
    VmmPool::Buffer.new(512) do |buffer|
      assert_equal [1, 512, 0], [buffer.device, stat(:used_bytes), VmmPool.stats(device: 0)[:used_bytes]]
    end
    assert_equal [nil, 64 * MIB], [VmmPool.limit(device: 0), VmmPool.limit(device: 1)]
  ensure
    VmmPool.set_limit(nil, device: 1)
  end

  def test_a_device_that_does_not_exist
    %i[stats trim limit reset_peaks snapshot].each do |name|
      assert_match(/device/, assert_raises(VmmPool::Error) { VmmPool.public_send(name, device: 7) }.message)
    end
  end

  def test_a_large_snapshot_is_whole
    buffers = Array.new(2000) { |index| VmmPool::Buffer.new(index + 1) }
    device = VmmPool.snapshot[:devices].first
    live = device[:regions].flat_map { _1[:ranges] }.select { _1[:state] == "live" }
    assert_equal(buffers.to_h { [_1.address, _1.size] }, live.to_h { _1.values_at(:address, :requested_bytes) })
    assert_equal VmmPool.stats, device[:stats]
  end
end
