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
      # A trim is the whole device's, so naming a stream changes nothing.
      def free_all_blocks(_stream = nil) = VmmPool.trim(device: Native.current_device)
      def n_free_blocks = VmmPool.stats.fetch(:free_blocks)
      def used_bytes = VmmPool.stats.then { _1.fetch(:used_bytes) - _1.fetch(:sleeping_bytes) }
      def free_bytes = VmmPool.stats.then { _1.fetch(:held_bytes) - _1.fetch(:used_bytes) + _1.fetch(:sleeping_bytes) }
      def total_bytes = VmmPool.stats.fetch(:held_bytes)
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
