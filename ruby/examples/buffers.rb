# frozen_string_literal: true

require "fiddle"
require "vmmpool"

VmmPool.limit = 2 << 30

# Freed at the end of the block. The CPU can use managed memory too.
VmmPool::Buffer.new(1 << 20, kind: :managed) do |buffer|
  memory = Fiddle::Pointer.new(buffer.address, buffer.size)
  memory[0, 5] = "hello"
  puts "read back: #{memory[0, 5]}"
end

# Left to the collector, which knows their size.
1000.times { VmmPool::Buffer.new(16 << 20) }
puts "1000 dropped buffers of 16 MiB held at most #{VmmPool.stats[:peak_held_bytes] >> 20} MiB"

begin
  VmmPool::Buffer.new(3 << 30)
rescue VmmPool::OutOfMemoryError => e
  puts "refused: #{e.message}"
end

VmmPool.trim
