// The library's functions, taken from the copy that Python loaded. Linking would find them by
// name among all global libraries, and libsolv has a pool_free too.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <vmmpool.h>

// Defined in src/ffi/torch.rs and host_captures.rs, and not part of the public header.
extern "C" {
using pool_private_torch_run_visitor = void (*)(uint64_t address, uint64_t bytes, bool small, void* user);
void pool_torch_set_fraction(double fraction, int device);
double pool_private_torch_share(int device, size_t native_bytes);
void pool_private_torch_set_threshold(double threshold);
pool_status pool_private_torch_allocate(void** block, size_t size, int device, pool_stream_t stream);
void* pool_private_torch_reuse(size_t size, int device, pool_stream_t stream);
pool_status pool_private_torch_free(void* block);
pool_status pool_private_torch_register(pool_stream_t stream);
void pool_private_set_capture_probe(bool (*probe)(int device));
pool_status pool_private_fence_before_capture(int device);
pool_status pool_private_watch_capture(int device, pool_stream_t stream);
int pool_private_torch_fixed(int change);
pool_status pool_private_torch_gauges(int device, pool_stats_t* out, size_t out_size);
pool_status pool_private_torch_runs(int device, pool_private_torch_run_visitor visit, void* user);
}

namespace vmmpool {

class Pool {
  void* library_;

  void* find(const char* name) const {
    void* function = dlsym(library_, name);
    TORCH_CHECK(function, "the libvmmpool.so.1 that this process has loaded is not this package's version: it has no ", name);
    return function;
  }

 public:
  explicit Pool(void* library) : library_(library) {}

#define FUNCTION(name) decltype(&pool_##name) name = reinterpret_cast<decltype(&pool_##name)>(find("pool_" #name))
  FUNCTION(stats);
  FUNCTION(record_stream);
  FUNCTION(trim);
  FUNCTION(enable_peer);
  FUNCTION(last_error);
  FUNCTION(torch_set_fraction);
  FUNCTION(private_torch_share);
  FUNCTION(private_torch_set_threshold);
  FUNCTION(private_torch_allocate);
  FUNCTION(private_torch_reuse);
  FUNCTION(private_torch_free);
  FUNCTION(private_torch_register);
  FUNCTION(private_set_capture_probe);
  FUNCTION(private_watch_capture);
  FUNCTION(private_fence_before_capture);
  FUNCTION(private_torch_fixed);
  FUNCTION(private_torch_gauges);
  FUNCTION(private_torch_runs);
#undef FUNCTION

  void check(pool_status status) const { TORCH_CHECK(status == POOL_SUCCESS, "vmmpool: ", last_error()); }
};

}  // namespace vmmpool
