# frozen_string_literal: true

module VmmPool
  # A named set of blocks on one device, with its own statistics and limit. It lasts until
  # #release, whatever becomes of this object.
  class Heap
    # handle is the C library's pool_heap_t.
    attr_reader :name, :device, :handle

    # Makes a heap whose graphs share its memory. No name finds it. Its graphs must never run at the
    # same time, and one's scratch may lie where another's outputs do, or a buffer that was made later.
    def self.for_graphs(device: nil) = allocate.send(:initialize_for_graphs, device || Native.current_device)

    # Finds or makes the heap of that name on a device, by default the current one. A name is 1 to
    # 63 bytes of UTF-8 with no control character.
    def initialize(name, device: nil)
      @name = -utf8(name)
      device ||= Native.current_device
      @handle = Native.heap_get(device, @name)
      @device = device.to_int
      freeze
    end

    # The statistics of this heap alone, named as in pool_stats_t.
    def stats = Native.heap_stats(handle)

    # The most bytes that this heap may hold, or nil.
    def limit = Limit.of(stats)

    # Sets the limit. nil removes it.
    def limit=(bytes)
      Native.heap_set_limit(handle, Limit.to_native(bytes))
    end
    alias set_limit limit=

    # Gives its pages back to the driver and keeps every address. Until #wake its buffers may be
    # freed, but not used. discard saves nothing, and keep_buffer keeps the pinned host memory for
    # the next sleep.
    def sleep(discard: false, keep_buffer: false) = Native.sleep(device, handle, discard, keep_buffer)

    # Maps new pages at those addresses, and restores what was saved.
    def wake = Native.wake(device, handle)

    # Ends the heap and frees its name, without waiting. Live buffers stay valid until they are freed.
    def release = Native.heap_release(handle)

    def ==(other) = other.is_a?(Heap) && handle == other.handle
    def eql?(other) = self == other
    def hash = [Heap, handle].hash
    def inspect = "#<#{self.class} #{name.inspect} on device #{device}>"

    # Marshal carries a heap by name, since its handle may mean another heap in another process.
    def marshal_dump
      raise TypeError, "cannot dump #{inspect}: no name finds a graph heap" if @for_graphs

      [name, device]
    end

    def marshal_load((name, device)) = initialize(name, device:)

    private

    def initialize_for_graphs(device)
      @handle = Native.graph_heap_create(device)
      @name = -"graph heap 0x#{handle.to_s(16)}"
      @device = device.to_int
      @for_graphs = true
      freeze
    end

    # Refuses what a C string of UTF-8 cannot carry. The library judges the rest.
    def utf8(name)
      text = name.is_a?(Symbol) ? name.name : String.try_convert(name)
      raise TypeError, "a heap's name must be a String or a Symbol, not #{name.inspect}" unless text

      text = text.encode(Encoding::UTF_8)
      raise EncodingError unless text.valid_encoding?
      raise ArgumentError, "a heap's name must have no control character: #{name.inspect}" if text.include?("\0")

      text
    rescue EncodingError
      raise ArgumentError, "a heap's name must be text that converts to UTF-8, not #{name.inspect} (#{name.encoding})"
    end
  end
end
