# frozen_string_literal: true

ENV["CUDASIM_DEVICES"] = "2"

require "minitest/autorun"
require "open3"
require "vmmpool"
require_relative "stand_in"

# Each test starts with an empty pool, on device 0.
class PoolTest < Minitest::Test
  # Where test/run has installed everything.
  WORK = File.expand_path("..", __dir__)

  def setup
    StandIn.use_device(0)
    StandIn.cudasim_clear_failures
    # The stack is scanned conservatively, so the collector cannot be relied on to find them all.
    ObjectSpace.each_object(VmmPool::Buffer) { |buffer| buffer.free(stream: nil) }
    GC.start
    VmmPool.limit = nil
    VmmPool.trim
    VmmPool.reset_peaks
  end

  def teardown
    StandIn.check(StandIn.cuCtxSynchronize)
  end

  private

  def stat(name) = VmmPool.stats.fetch(name)

  # A thread's stack dies with it, so nothing that the block makes stays reachable by accident.
  def drop
    Thread.new do
      StandIn.use_device(0)
      yield
      nil
    end.join
  end

  # The output of a fresh Ruby, which must succeed.
  def ruby(*arguments, env: {})
    output, status = Open3.capture2e(env, RbConfig.ruby, "-w", *arguments, chdir: WORK)
    assert_predicate status, :success?, output
    output
  end
end
