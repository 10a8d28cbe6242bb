# frozen_string_literal: true

module VmmPool
  # Another process's block, mapped in this one until #close, the end of the block given to ::new,
  # or else some time after it is collected.
  class Import
    # With a block, yields the import, closes it afterwards and returns the block's value.
    def self.new(*arguments, **options)
      import = super(*arguments, **options, &nil)
      return import unless block_given?

      begin
        yield import
      ensure
        import.close
      end
    end

    attr_reader :device

    # Opens a handle from VmmPool.export for a device, by default the current one.
    def initialize(handle, device: nil)
      device ||= Native.current_device
      acquire(handle, device)
      @device = device.to_int
    end

    def inspect
      place = closed? ? "closed" : "at 0x#{address.to_s(16)}"
      "#<#{self.class} #{size} bytes, #{place}>"
    end

    private

    def initialize_copy(_other)
      raise TypeError, "can't copy #{self.class}: open its handle again"
    end
  end
end
