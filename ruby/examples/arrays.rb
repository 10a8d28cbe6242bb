# frozen_string_literal: true

require "vmmpool/cumo" # in place of require "cumo"

array = Cumo::UInt8.from_binary("hello")
puts "read back: #{array.to_binary}"
puts "cumo uses #{Cumo::CUDA::MemoryPool.used_bytes} bytes, in #{VmmPool.stats[:live_allocations]} block of the pool"
