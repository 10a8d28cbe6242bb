# frozen_string_literal: true

require "fiddle/import"

MIB = 1 << 20

# The stand-in driver's calls and controls.
module StandIn
  extend Fiddle::Importer
  dlload "libcuda.so.1"

  FOREVER = (2**64) - 1

  ["int cuInit(int)", "int cuDevicePrimaryCtxRetain(void*, int)", "int cuDevicePrimaryCtxReset_v2(int)",
   "int cuCtxSetCurrent(size_t)", "int cuCtxGetCurrent(void*)", "int cuCtxSynchronize()",
   "int cuStreamCreate(void*, int)", "int cuStreamDestroy_v2(size_t)",
   "int cuStreamBeginCapture_v2(size_t, int)", "int cuStreamEndCapture(size_t, void*)", "int cuGraphDestroy(size_t)",
   "int cuGraphInstantiateWithFlags(void*, size_t, size_t)", "int cuGraphLaunch(size_t, size_t)",
   "int cuGraphExecDestroy(size_t)",
   "int cuMemcpyHtoD_v2(size_t, void*, size_t)", "int cuMemcpyDtoH_v2(void*, size_t, size_t)",
   "int cudasim_write(size_t, size_t, size_t)", "int cudasim_stream_latency(size_t, size_t)",
   "size_t cudasim_calls(char*)", "void cudasim_fail(char*, size_t, size_t, int)", "void cudasim_clear_failures()",
   "void cudasim_hold(char*, size_t)", "int cudasim_wait_held(char*, size_t)",
   "void cudasim_release(char*)"].each { |declaration| extern declaration }

  class << self
    def check(result)
      raise "CUDA error #{result}" unless result.zero?
    end

    # The handle that a call writes through the pointer it is given.
    def handle
      out = Fiddle::Pointer.malloc(8, Fiddle::RUBY_FREE)
      check(yield(out))
      out[0, 8].unpack1("Q")
    end

    def use_device(device)
      check(cuInit(0))
      handle { |out| cuDevicePrimaryCtxRetain(out, device) }.tap { |context| check(cuCtxSetCurrent(context)) }
    end

    # A non-blocking stream whose work never finishes until the host waits for it.
    def slow_stream
      handle { |out| cuStreamCreate(out, 1) }.tap { |stream| check(cudasim_stream_latency(stream, FOREVER)) }
    end

    # The executable graph of what the block does on the stream.
    def capture(stream)
      check(cuStreamBeginCapture_v2(stream, 0))
      yield
      graph = handle { |out| cuStreamEndCapture(stream, out) }
      handle { |out| cuGraphInstantiateWithFlags(out, graph, 0) }.tap { check(cuGraphDestroy(graph)) }
    end

    # These two carry bytes only under CUDASIM_BYTES.
    def fill(buffer, text)
      check(cuMemcpyHtoD_v2(buffer.address, text, text.bytesize))
      check(cuCtxSynchronize)
    end

    def read(buffer) = ("\0" * buffer.size).tap { |text| check(cuMemcpyDtoH_v2(text, buffer.address, buffer.size)) }

    def write(buffer, stream = buffer.stream) = check(cudasim_write(stream, buffer.address, buffer.size))
  end
end
