# frozen_string_literal: true

require_relative "helper"

# Exports and imports.
class SharingTest < PoolTest
  Buffer = VmmPool::Buffer
  Import = VmmPool::Import

  def test_another_process_reads_and_writes_each_kind
    assert_equal "[[\"hello\", \"HELLO\"]]\n", ruby("-rvmmpool", "-e", <<~RUBY, env: { "CUDASIM_BYTES" => "1" })
      require "./test/stand_in"
      importer = IO.popen("-", "r+")
      StandIn.use_device(0)
      until importer
        exit! unless (handle = $stdin.read(128))
        VmmPool::Import.new(handle) do |import|
          text = StandIn.read(import)
          StandIn.fill(import, text.upcase)
          $stdout.syswrite(text)
        end
      end
      texts = %i[device fixed network].map do |kind|
        VmmPool::Buffer.new(5, kind:) do |buffer|
          StandIn.fill(buffer, "hello")
          importer.write(buffer.export)
          [importer.read(5), StandIn.read(buffer)]
        end
      end
      importer.close
      p texts.uniq
    RUBY
  end

  def test_an_import_keeps_the_memory_until_it_is_closed
    import = Buffer.new(1000) { Import.new(VmmPool.export(_1.address), device: 1) }
    assert_equal [1000, 1, false], [import.size, import.device, import.closed?]
    VmmPool.trim
    assert_operator stat(:held_bytes), :>, 0
    2.times { import.close }
    assert_raises(VmmPool::Error) { import.address }
    assert_memory_returns
  end

  def test_a_collected_import_is_closed_later_and_not_by_the_collector
    Buffer.new(1000) { |buffer| drop { Import.new(buffer.export) } }
    waits = StandIn.cudasim_calls("cuCtxSynchronize")
    GC.start
    assert_equal waits, StandIn.cudasim_calls("cuCtxSynchronize")
    assert_memory_returns
  end

  def test_no_bytes
    assert_equal [0, 0, false], Import.new(Buffer.new(0, &:export)) { [_1.address, _1.size, _1.closed?] }
  end

  def test_refusals
    stale = Buffer.new(1000, &:export)
    assert_equal 12, assert_raises(VmmPool::Error) { Import.new(stale) }.status
    [stale.chop, "x" * 128].each { |handle| assert_raises(ArgumentError) { Import.new(handle) } }
    assert_raises(TypeError) { Import.new(nil) }
    assert_raises(VmmPool::Error) { Buffer.new(1, kind: :managed, &:export) }
    Buffer.new(1) { |buffer| Import.new(buffer.export) { |import| assert_raises(TypeError) { import.dup } } }
  end

  private

  # The exporter hears of a close on a thread of its own.
  def assert_memory_returns
    500.times do
      VmmPool.trim
      break if stat(:held_bytes).zero?

      sleep 0.01
    end
    assert_equal 0, stat(:held_bytes)
  end
end
