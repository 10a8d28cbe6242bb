# frozen_string_literal: true

module VmmPool
  # One block of the pool. It is freed by #free, at the end of the block given to ::new, or else
  # by the collector.
  class Buffer
    # The numbers are those of POOL_KIND_*.
    KINDS = { device: 0, managed: 1, fixed: 2, network: 3 }.freeze
    private_constant :KINDS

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
    def free(stream: self.stream) = release(stream || 0)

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
