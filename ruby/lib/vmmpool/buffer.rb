# frozen_string_literal: true

module VmmPool
  # One block of the pool. It is freed by #free, at the end of the block given to ::new, or else
  # by the collector.
  class Buffer
    # The handles up to this one are CUDA's default streams, which are never destroyed.
    LAST_DEFAULT_STREAM = 2
    private_constant :LAST_DEFAULT_STREAM

    # With a block, yields the buffer, frees it afterwards and returns the block's value.
    def self.new(*arguments, **options)
      buffer = super(*arguments, **options, &nil)
      return buffer unless block_given?

      begin
        yield buffer
      ensure
        buffer.free
      end
    end

    attr_reader :kind, :heap

    # stream is a CUDA stream's handle, or nil for the default stream. A heap implies its device.
    def initialize(bytes, stream: nil, kind: :device, device: nil, heap: nil)
      number = KINDS.fetch(kind) do
        raise ArgumentError, "unknown kind #{kind.inspect}: use :device, :managed, :fixed or :network"
      end
      raise TypeError, "heap must be a VmmPool::Heap, not #{heap.inspect}" unless heap.nil? || heap.is_a?(Heap)

      @kind = kind
      @heap = heap
      acquire(bytes, stream || 0, number, device, heap ? heap.handle : 0)
    end

    # Frees the block in stream order, without waiting. Freeing it again does nothing.
    def free(stream: self.stream)
      @recorded&.each { record(_1) }
      release(stream || 0)
    end

    # Names one more stream whose work, up to the free, must finish before the block is reused.
    def record_stream(stream)
      handle = note_use(stream || 0)
      return record(handle) if handle <= LAST_DEFAULT_STREAM

      # Only #free tells the pool, since the stream may be gone by the time that the buffer is collected.
      @recorded = [*@recorded] | [handle]
      nil
    end

    # Names the block to this user's other processes, which pass the String to Import.new.
    def export = VmmPool.export(address)

    def inspect
      place = freed? ? "freed" : "at 0x#{address.to_s(16)}"
      "#<#{self.class} #{size} bytes, #{kind}, #{place}>"
    end

    private

    def initialize_copy(_other)
      raise TypeError, "can't copy #{self.class}: it is the only owner of its memory"
    end
  end
end
