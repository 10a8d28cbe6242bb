# frozen_string_literal: true

require_relative "../vmmpool"

# Loads cumo, and makes it allocate from the pool.
module VmmPool
  if defined?(::Cumo::NArray)
    raise Error, "vmmpool/cumo did not take hold: cumo is loaded already, and keeps its own pool. " \
                 'Put require "vmmpool/cumo" before anything that loads cumo. In a Gemfile, put ' \
                 'gem "vmmpool", require: "vmmpool/cumo" above cumo.'
  end

  require "vmmpool/cumo_hook"

  # The Ruby half of ext/vmmpool_cumo.
  module CumoHook
    BYPASSED = "vmmpool/cumo did not take hold: this build of cumo calls its own allocator directly, as it " \
               "does when linked with -Bsymbolic-functions. Build it again with: " \
               "gem install cumo -- --with-dldflags=-Wl,-Bno-symbolic"

    # Replaces the methods of Cumo::CUDA::MemoryPool. Like those, they are about the current device.
    module MemoryPool
      def enable = CumoHook.switch(true)
      def disable = CumoHook.switch(false)
      def enabled? = CumoHook.enabled?
      def n_free_blocks = VmmPool.stats.fetch(:free_blocks)
      def used_bytes = VmmPool.stats.then { _1.fetch(:used_bytes) - _1.fetch(:sleeping_bytes) }
      def free_bytes = VmmPool.stats.then { _1.fetch(:held_bytes) - _1.fetch(:used_bytes) + _1.fetch(:sleeping_bytes) }
      def total_bytes = VmmPool.stats.fetch(:held_bytes)

      # cumo names a stream as it destroys or collects it, since its own pool would strand that stream's
      # blocks. Here they pass to other streams, and a trim would wait for the device and empty its cache.
      # The null stream is never destroyed, so only a program that wants the memory back names it.
      def free_all_blocks(stream = 0)
        VmmPool.trim(device: Native.current_device) if Integer(stream || 0).zero?
      end
    end

    class << self
      def install
        context = current_context
        require "cumo"
        raise Error, BYPASSED unless reached?

        use_primary_context unless current_context == context
        find_streams
        # cumo's own pool stays off for good. Its state until now came from CUMO_MEMORY_POOL.
        switch(::Cumo::CUDA::MemoryPool.disable)
        ::Cumo::CUDA::MemoryPool.singleton_class.prepend(MemoryPool)
      end

      private

      def reached?
        catch(:vmmpool_reached) do
          probe { ::Cumo::UInt8.new(1).allocate }
          false
        end
      end
    end
  end

  private_constant :CumoHook
  CumoHook.install
end
