# frozen_string_literal: true

require "json"
require "vmmpool/native"
require_relative "vmmpool/buffer"
require_relative "vmmpool/heap"
require_relative "vmmpool/import"
require_relative "vmmpool/limit"
require_relative "vmmpool/version"

# The process's stream-aware CUDA memory pool.
module VmmPool
  EACH_DEVICE = -1
  # The numbers are those of POOL_KIND_*.
  KINDS = { device: 0, managed: 1, fixed: 2, network: 3 }.freeze
  private_constant :EACH_DEVICE, :KINDS, :Native

  class << self
    # The version of the C library that this process uses. VERSION is the gem's.
    def version = Native.version

    # A device's statistics, named as in pool_stats_t. The default is the current device.
    def stats(device: nil) = Native.stats(device || Native.current_device)

    # Sets each peak statistic to its present value.
    def reset_peaks(device: nil) = Native.reset_peaks(device || Native.current_device)

    # Gives idle memory back to the driver, down to keep_bytes held. The default is each device.
    # The bytes may also come first, with no keyword.
    def trim(bytes = nil, device: nil, keep_bytes: nil)
      raise ArgumentError, "trim got the bytes twice: name a device with device:" if bytes && keep_bytes

      Native.trim(device || EACH_DEVICE, [bytes, keep_bytes, 0].compact.first)
    end

    # Lets peer use all of device's blocks, present and future.
    def enable_peer(device, peer) = Native.enable_peer(device, peer)

    # The live block that contains an address, named as in pool_block_info_t; or nil.
    def query(address)
      block = Native.query(address)
      block&.merge(kind: KINDS.key(block[:kind]) || block[:kind])
    end

    # Whether an address lies in a live block.
    def owns?(address) = !Native.query(address).nil?

    # Promises that the stream lives, and is not captured, until it is unregistered. Warm calls on it
    # then need no driver call. nil is the legacy default stream.
    def register_stream(stream) = Native.register_stream(stream || 0)

    # Takes back one register_stream.
    def unregister_stream(stream) = Native.unregister_stream(stream || 0)

    # Names the live block that starts at an address to this user's other processes, which pass the
    # String to Import.new.
    def export(address) = Native.export(address)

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
