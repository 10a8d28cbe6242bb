# frozen_string_literal: true

require "json"
require "vmmpool/native"
require_relative "vmmpool/buffer"
require_relative "vmmpool/heap"
require_relative "vmmpool/limit"
require_relative "vmmpool/version"

# The process's stream-aware CUDA memory pool.
module VmmPool
  EACH_DEVICE = -1
  private_constant :EACH_DEVICE, :Native

  class << self
    # A device's statistics, named as in pool_stats_t. The default is the current device.
    def stats(device: nil) = Native.stats(device || Native.current_device)

    # Sets each peak statistic to its present value.
    def reset_peaks(device: nil) = Native.reset_peaks(device || Native.current_device)

    # Gives idle memory back to the driver, down to keep_bytes held. The default is each device.
    def trim(keep_bytes = 0, device: nil) = Native.trim(device || EACH_DEVICE, keep_bytes)

    # Heap#sleep for all of a device's heaps. The default is each device.
    def sleep(discard: false, keep_buffer: false, device: nil)
      Native.sleep(device || EACH_DEVICE, 0, discard, keep_buffer)
    end

    # Heap#wake for the same.
    def wake(device: nil) = Native.wake(device || EACH_DEVICE, 0)

    # The most bytes that the pool may hold on a device, or nil.
    def limit(device: nil) = Limit.of(stats(device:))

    # Sets the current device's limit.
    def limit=(bytes)
      set_limit(bytes)
    end

    # Sets a device's limit, and trims down to it. nil removes it.
    def set_limit(bytes, device: nil) = Native.set_limit(device || Native.current_device, Limit.to_native(bytes))

    # The pool's blocks and pages, as parsed JSON with symbol keys. The default is each device.
    def snapshot(device: nil) = JSON.parse(Native.snapshot(device || EACH_DEVICE), symbolize_names: true)
  end
end
