# frozen_string_literal: true

require_relative "helper"

# Threads, Ractors and fork.
class ConcurrencyTest < PoolTest
  Buffer = VmmPool::Buffer

  def test_threads_never_share_a_block
    VmmPool.limit = 256 * MIB
    threads = Array.new(8) do |number|
      Thread.new do
        Array.new(100) do
          Buffer.new(16 * MIB)
          Buffer.new(4096, kind: :managed) do |buffer|
            memory = Fiddle::Pointer.new(buffer.address)
            memory[0] = number
            Thread.pass
            memory[0]
          end
        end
      end
    end
    assert_equal((0...8).map { [_1] }, threads.map { |thread| thread.value.uniq })
  end

  def test_other_threads_run_during_an_allocation
    while_held("cuMemCreate", -> { Buffer.new(48 * MIB) }) { GC.start }
  end

  def test_other_threads_run_during_a_trim_and_a_lowered_limit
    [-> { VmmPool.trim }, -> { VmmPool.limit = 0 }].each do |call|
      Buffer.new(48 * MIB, stream: StandIn.slow_stream) { |buffer| StandIn.write(buffer) }
      while_held("cuEventSynchronize", call) { assert_operator stat(:held_bytes), :>, 0 }
      assert_equal 0, stat(:held_bytes)
    end
  end

  def test_other_threads_allocate_while_dropped_buffers_are_waited_for
    abandon_a_buffer
    while_held("cuCtxSynchronize", -> { VmmPool.trim }) { assert_equal 1, Buffer.new(1, &:size) }
  end

  def test_a_thread_killed_in_an_allocation_loses_no_memory
    while_held("cuMemCreate", -> { Buffer.new(48 * MIB) }, &:kill)
    assert_equal 48 * MIB, stat(:peak_used_bytes)
    GC.start
    assert_equal 0, stat(:used_bytes)
  end

  def test_ractors
    assert_equal "[4000, 0]\n", ruby("-W:no-experimental", "-rvmmpool", "-e", <<~RUBY)
      Array.new(4) { Ractor.new { 1000.times { VmmPool::Buffer.new(4096, &:address) } } }.each(&:take)
      p VmmPool.stats.values_at(:total_allocations, :live_allocations)
    RUBY
  end

  def test_every_operation_works_in_a_ractor
    assert_equal "[true, 1000, 1, 1]\n", ruby("-W:no-experimental", "-rvmmpool", "-e", <<~RUBY)
      ractor = Ractor.new(VmmPool::Heap.new("shared")) do |heap|
        %i[version stats reset_peaks limit trim snapshot].each { VmmPool.public_send(_1) }
        [VmmPool, heap, VmmPool::Heap.for_graphs].each { _1.set_limit(1 << 30) || _1.sleep || _1.wake }
        VmmPool.enable_peer(0, 1) || VmmPool.register_stream(nil) || VmmPool.unregister_stream(nil)
        VmmPool::Buffer.new(1000, heap:) do |buffer|
          buffer.record_stream(nil)
          VmmPool::Buffer.new(2 << 30)
        rescue VmmPool::OutOfMemoryError => e
          [VmmPool.query(buffer.address)[:heap] == heap.handle, VmmPool::Import.new(buffer.export, &:size),
           heap.stats[:live_allocations], e.status].tap { heap.release }
        end
      end
      p ractor.take
    RUBY
  end

  def test_a_buffer_or_an_import_stays_in_its_ractor_and_its_handle_crosses
    assert_equal "[6, 1000]\n", ruby("-W:no-experimental", "-rvmmpool", "-e", <<~RUBY)
      buffer = VmmPool::Buffer.new(1000)
      ractor = Ractor.new { VmmPool::Import.new(receive, &:size) }
      ways = [-> { ractor.send(_1) }, -> { ractor.send(_1, move: true) }, -> { Ractor.make_shareable(_1) }]
      refused = [buffer, VmmPool::Import.new(buffer.export)].product(ways).count do |owner, way|
        way.call(owner) && false
      rescue TypeError, Ractor::Error
        owner.address.positive?
      end
      p [refused, ractor.send(buffer.export).take]
    RUBY
  end

  def test_a_forked_child_fails_cleanly_and_harms_nothing
    kept = Buffer.new(MIB)
    abandon_a_buffer
    # The fork happens while another thread holds the extension's lock.
    while_held("cuCtxSynchronize", -> { VmmPool.trim }) do
      drop { Buffer.new(MIB) }
      report = in_child do
        kept.free
        GC.start
        [-> { Buffer.new(1) }, -> { VmmPool.trim }].map { assert_raises(VmmPool::Error, &_1).message }.join("\n")
      end
      assert_equal 2, report.lines.grep(/fork/).size, report
    end
    StandIn.write(kept)
  end

  def test_a_child_forked_before_first_use_has_its_own_pool
    assert_equal "512\n512\n", ruby("-rvmmpool", "-e", <<~RUBY)
      Process.wait(fork { p VmmPool::Buffer.new(512, &:size) })
      p VmmPool::Buffer.new(512, &:size)
    RUBY
  end

  private

  # Yields while another thread's call is stuck in a driver function. If that thread kept the GVL
  # this one would never run again, and test/run's time limit would end the tests.
  def while_held(function, call)
    StandIn.cudasim_hold(function, 1)
    thread = Thread.new { call.call && nil }
    assert_equal 1, StandIn.cudasim_wait_held(function, 20_000), "#{function} was not called"
    yield thread
  ensure
    StandIn.cudasim_release(function)
    thread.join
  end

  def abandon_a_buffer
    stream = StandIn.slow_stream
    drop { StandIn.write(Buffer.new(MIB, stream:)) }
    GC.start
  end

  def in_child
    IO.popen("-") do |pipe|
      next pipe.read if pipe

      $stdout.syswrite(yield)
    ensure
      exit! unless pipe
    end
  end
end
