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

  def test_trim_takes_keywords
    VmmPool::Buffer.new(480 * MIB).free
    assert_raises(ArgumentError) { VmmPool.trim(0, keep_bytes: MIB) }
    VmmPool.trim(device: 0, keep_bytes: 240 * MIB)
    assert_includes 1..(240 * MIB), stat(:held_bytes)
  end

  def test_query_has_every_field_of_the_header_and_finds_only_live_blocks
    struct = File.read("#{WORK}/prefix/include/vmmpool.h")[/struct pool_block_info_t \{.*?\} pool_block_info_t/m]
    buffer = VmmPool::Buffer.new(1000, kind: :fixed, device: 1)
    address = buffer.address
    block = VmmPool.query(address + 999)
    assert_equal struct.scan(/_t (\w+);/).flatten.map(&:to_sym), block.keys
    assert_equal [address, 1000, :fixed, 1], block.values_at(:address, :requested_bytes, :kind, :device)
    assert VmmPool.owns?(address)
    buffer.free
    assert_equal [nil, false, false], [VmmPool.query(address), VmmPool.owns?(address), VmmPool.owns?(0)]
  end

  def test_version
    assert_equal VmmPool::VERSION, VmmPool.version
  end

  def test_a_registration_is_taken_back_once
    stream = StandIn.slow_stream
    VmmPool.register_stream(stream)
    VmmPool.unregister_stream(stream)
    assert_raises(ArgumentError) { VmmPool.unregister_stream(stream) }
  end

  # A peer stays enabled, so this has a process of its own. Without it the stand-in stops the program.
  def test_an_enabled_peer_uses_a_block
    assert_equal "0\n", ruby("-rvmmpool", "-r./test/stand_in", "-e", <<~RUBY)
      buffer = VmmPool::Buffer.new(MIB, device: 1)
      VmmPool.enable_peer(1, 0)
      StandIn.use_device(0)
      p StandIn.cudasim_write(StandIn.slow_stream, buffer.address, MIB)
    RUBY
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
