# frozen_string_literal: true

module VmmPool
  # Translates a device's or a heap's limit. No limit is nil in Ruby, and the largest size in C.
  module Limit
    NONE = (2**64) - 1

    def self.of(stats)
      bytes = stats.fetch(:limit_bytes)
      bytes unless bytes == NONE
    end

    def self.to_native(bytes)
      # 0.8, meant as a share of the device, would be cut to a limit of no bytes.
      if bytes.is_a?(Numeric) && bytes != bytes.to_int
        raise ArgumentError, "the limit must be a whole number of bytes, not #{bytes}"
      end

      bytes.nil? ? NONE : bytes
    end
  end
  private_constant :Limit
end
