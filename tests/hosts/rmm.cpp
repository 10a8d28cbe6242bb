// The resource inside RMM's own adaptors. librmm has the real runtime linked in, which does not run
// on the stand-in, so this keeps to the parts of RMM that make no runtime call.
#include <cuda.h>
#include <cudasim.h>

#include <rmm/mr/aligned_resource_adaptor.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <rmm/mr/thread_safe_resource_adaptor.hpp>
#include <rmm/mr/tracking_resource_adaptor.hpp>
#include <vmmpool/rmm.hpp>

#include "check.h"

using namespace rmm::mr;

static_assert(cuda::mr::resource_with<vmmpool::resource, cuda::mr::device_accessible>);
static_assert(!cuda::mr::resource_with<vmmpool::resource, cuda::mr::host_accessible>);

static cuda::stream_ref new_stream() {
  CUcontext context;
  CUstream stream;
  CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0);
  CHECK(cuCtxSetCurrent(context) == 0 && cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == 0);
  return stream;
}

static void write_on(cuda::stream_ref stream, void* block, std::size_t bytes) {
  CHECK(cudasim_write(stream.get(), reinterpret_cast<std::uint64_t>(block), bytes) == 0);
}

CASE(streams_pass_through_a_stack_of_adaptors) {
  statistics_resource_adaptor counted{vmmpool::resource{}};
  tracking_resource_adaptor tracked{counted};
  thread_safe_resource_adaptor top{tracked};
  const auto a = new_stream(), b = new_stream();
  CHECK(pool_set_limit(0, 64 * MiB) == POOL_SUCCESS);

  // All three get the same memory, so a lost stream is a race.
  for (const auto stream : {a, b, a}) {
    void* block = top.allocate(stream, 64 * MiB, 256);
    CHECK(block_at(block).stream == reinterpret_cast<std::uint64_t>(stream.get()));
    CHECK(tracked.get_allocated_bytes() == stats().requested_bytes);
    write_on(stream, block, 64 * MiB);
    top.deallocate(stream, block, 64 * MiB, 256);
  }
  CHECK(counted.get_allocations_counter().total == 3 && stats().total_frees == 3);
}

CASE(under_rmms_limit_and_alignment) {
  const auto stream = new_stream();
  limiting_resource_adaptor limited{aligned_resource_adaptor{vmmpool::resource{}, 4096}, MiB};
  void* block = limited.allocate(stream, MiB, 256);
  CHECK(reinterpret_cast<std::uintptr_t>(block) % 4096 == 0 && block_at(block).id != 0);
  thrown_by<rmm::out_of_memory>([&] { (void)limited.allocate(stream, 256, 256); });
  limited.deallocate(stream, block, MiB, 256);
  CHECK(stats().live_allocations == 0);
}

CASE(rmms_failure_callback_can_spill) {
  const auto stream = new_stream();
  vmmpool::rmm_resource pool;
  CHECK(pool_set_limit(0, 64 * MiB) == POOL_SUCCESS);
  void* spare = pool.allocate(stream, 64 * MiB);
  const auto spill = [&](std::size_t, void*) {
    pool.deallocate(stream, spare, 64 * MiB);
    return std::exchange(spare, nullptr) != nullptr;
  };
  failure_callback_resource_adaptor<> spilling{pool, spill, nullptr};

  CHECK(spilling.allocate(stream, 64 * MiB, 256) && !spare);
  const auto error =
      thrown_by<rmm::out_of_memory>([&] { (void)spilling.allocate(stream, MiB, 256); });
  CHECK(*pool_last_error() && mentions(error, pool_last_error()));
}

CASE(rmms_resource_fails_with_rmms_exceptions) {
  const auto stream = new_stream();
  vmmpool::rmm_resource pool;
  rmm::device_async_resource_ref erased{pool};
  constexpr std::size_t too_much = std::size_t{1} << 50;
  thrown_by<rmm::out_of_memory>([&] { (void)erased.allocate(stream, too_much, 256); });
  thrown_by<rmm::out_of_memory>([&] { (void)erased.allocate_sync(too_much, 256); });

  // Spilling would not mend this one.
  const auto error = thrown_by<rmm::bad_alloc>([&] { (void)pool.allocate(stream, 100, 768); });
  CHECK(mentions(error, pool_last_error()) && !mentions(error, "out_of_memory"));
}

CASE(the_plain_resource_keeps_its_own_exceptions) {
  thrown_by<vmmpool::out_of_memory>([] { (void)vmmpool::resource{}.allocate_sync(SIZE_MAX); });
  const auto error =
      thrown_by<vmmpool::bad_alloc>([] { (void)vmmpool::resource{}.allocate_sync(100, 768); });
  CHECK(error.status() == POOL_ERROR_INVALID_ARGUMENT);
}

CASE(the_sync_pair_has_the_rules_of_cuda_malloc) {
  const auto stream = new_stream();
  vmmpool::resource pool;
  rmm::device_resource_ref erased{pool};
  const cuda::stream_ref legacy{cudaStreamLegacy};
  void* busy = pool.allocate(legacy, 4 * MiB);
  write_on(legacy, busy, 4 * MiB);
  pool.deallocate(legacy, busy, 4 * MiB);

  void* block = erased.allocate_sync(4 * MiB, 256);
  write_on(stream, block, 4 * MiB);
  erased.deallocate_sync(block, 4 * MiB, 256);
  CHECK(cuStreamQuery(stream.get()) == CUDA_SUCCESS && stats().live_allocations == 0);
}

CASE(kinds_alignment_and_equality) {
  const auto stream = new_stream();
  vmmpool::resource device, fixed{POOL_KIND_FIXED};
  CHECK(block_at(fixed.allocate(stream, 100)).kind == POOL_KIND_FIXED);
  CHECK(device.allocate(stream, 100));
  CHECK(block_at(device.allocate(stream, 100, 1 << 16)).address % (1 << 16) == 0);
  CHECK(device.allocate(stream, 0) == nullptr);
  thrown_by<vmmpool::bad_alloc>([&] { (void)device.allocate(stream, 100, 768); });

  const cuda::mr::any_resource<cuda::mr::device_accessible> one{device}, same{device}, other{fixed};
  CHECK(one == same && one != other);
}

CASE(a_resource_takes_a_heap) {
  const auto stream = new_stream();
  const vmmpool::heap cache(0, "cache");
  vmmpool::basic_resource<rmm::out_of_memory> pool{cache};
  statistics_resource_adaptor counted{pool};
  CHECK(counted.allocate(stream, 1000, 256) && pool.allocate_sync(24));
  CHECK(cache.stats().requested_bytes == 1024);
  cache.set_limit(64 * MiB);
  const auto error = thrown_by<rmm::out_of_memory>([&] { (void)pool.allocate(stream, 65 * MiB); });
  CHECK(mentions(error, "cache"));
  CHECK(vmmpool::resource{cache} == vmmpool::resource{cache});
  CHECK(vmmpool::resource{cache} != vmmpool::resource{});
}

int main(int argc, char** argv) { return run_case(argc, argv); }
