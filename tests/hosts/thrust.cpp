// Built for Thrust's host back end: its algorithms then really run, on managed blocks.
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <vmmpool/thrust.hpp>

#include "streams.h"

using allocator = vmmpool::device_allocator<int>;
using vector = thrust::device_vector<int, allocator>;

CASE(a_vector_keeps_its_values_as_it_grows) {
  {
    vector values(allocator(new_stream(), POOL_KIND_MANAGED));
    for (int i = 1; i <= 1000; i++) values.push_back(i);
    const vector copy = values;
    CHECK(thrust::reduce(copy.begin(), copy.end()) == 500500);
    CHECK(block_at(copy.data().get()).kind == POOL_KIND_MANAGED && stats().live_allocations == 2);
  }
  CHECK(stats().total_allocations > 2 && stats().live_allocations == 0);
}

CASE(the_stream_follows_the_block) {
  const allocator on_a(new_stream(), POOL_KIND_MANAGED), on_b(new_stream(), POOL_KIND_MANAGED);
  vector a(10, on_a), b(20, on_b);
  a.swap(b);
  CHECK(a.size() == 20 && a.get_allocator() == on_b && b.get_allocator() == on_a);
  a = std::move(b);
  CHECK(a.size() == 10 && a.get_allocator() == on_a && on_a != on_b);
  CHECK(allocator(vmmpool::device_allocator<char>(on_a)) == on_a);
}

CASE(a_new_block_is_ready_for_the_default_stream) {
  const CUstream stream = new_stream();
  allocator on_stream(stream);
  for (int round = 0; round < 3; round++) {
    const auto block = on_stream.allocate(MiB);
    write_on(nullptr, block.get(), 4 * MiB);  // As a container's fill does.
    CHECK(cuStreamSynchronize(nullptr) == 0);
    write_on(stream, block.get(), 4 * MiB);
    on_stream.deallocate(block, MiB);
  }
  CHECK(stats().host_stalls == 0);
}

// No block that the stream has freed ever finishes by itself, so only a wait can bring one back.
static void churn_on_a_busy_stream(pool_kind_t kind, std::size_t bytes) {
  constexpr std::size_t total = 4096 * MiB;
  const CUstream stream = new_stream(), unrelated = new_stream();
  write_on(unrelated, allocator().allocate(1).get(), 1);
  vmmpool::device_allocator<char> on_stream(stream, kind);
  for (std::size_t done = 0; done < total; done += bytes) {
    const auto block = on_stream.allocate(bytes);
    write_on(nullptr, block.get(), bytes);
    CHECK(cuStreamSynchronize(nullptr) == 0);
    write_on(stream, block.get(), bytes);
    on_stream.deallocate(block, bytes);
  }
  // The bound may be passed by one page.
  CHECK(stats().peak_held_bytes <= 2 * bytes + 1024 * MiB + 64 * MiB);
  CHECK(cuStreamQuery(unrelated) == CUDA_ERROR_NOT_READY);
}

CASE(a_busy_stream_is_bounded) { churn_on_a_busy_stream(POOL_KIND_DEVICE, 64 * MiB); }
CASE(a_busy_stream_is_bounded_in_small_blocks) {
  churn_on_a_busy_stream(POOL_KIND_DEVICE, MiB / 2);
}
CASE(a_busy_stream_is_bounded_if_managed) { churn_on_a_busy_stream(POOL_KIND_MANAGED, 64 * MiB); }
CASE(a_busy_stream_is_bounded_if_fixed) { churn_on_a_busy_stream(POOL_KIND_FIXED, 64 * MiB); }
CASE(a_busy_stream_is_bounded_if_network) { churn_on_a_busy_stream(POOL_KIND_NETWORK, 64 * MiB); }

CASE(with_no_stream_a_free_waits_for_the_device) {
  const CUstream stream = new_stream();
  allocator plain;
  const auto block = plain.allocate(MiB);
  write_on(stream, block.get(), 4 * MiB);
  CHECK(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY);
  plain.deallocate(block, MiB);
  CHECK(cuStreamQuery(stream) == CUDA_SUCCESS && stats().live_allocations == 0);
}

CASE(a_count_that_overflows_is_out_of_memory) {
  thrown_by<vmmpool::out_of_memory>([] { (void)allocator().allocate(SIZE_MAX / 4 + 2); });
  thrown_by<vmmpool::out_of_memory>([] { (void)vmmpool::scratch_allocator().allocate(-1); });
}

CASE(a_sort_takes_its_scratch_from_the_pool) {
  std::vector<int> values(10000);
  thrust::sequence(values.begin(), values.end(), 10000, -1);
  const vmmpool::scratch_allocator scratch(new_stream(), POOL_KIND_MANAGED);
  thrust::stable_sort(thrust::cpp::par(scratch), values.begin(), values.end());
  CHECK(values.front() == 1 && thrust::is_sorted(values.begin(), values.end()));
  CHECK(stats().total_allocations > 0 && stats().live_allocations == 0);
}

CASE(scratch_is_reused_in_stream_order) {
  const CUstream stream = new_stream();
  vmmpool::scratch_allocator scratch(stream);
  for (int round = 0; round < 10; round++) {
    char* block = scratch.allocate(64 * MiB);
    write_on(stream, block, 64 * MiB);
    scratch.deallocate(block, 64 * MiB);
  }
  CHECK(stats().held_bytes < 128 * MiB && stats().host_stalls == 0);
}

CASE(allocators_take_a_heap) {
  const vmmpool::heap cache(0, "cache");
  const CUstream stream = new_stream();
  const allocator from_cache(cache, stream, POOL_KIND_MANAGED);
  const vector values(1000, from_cache);
  CHECK(allocator(cache).allocate(10).get() && vmmpool::scratch_allocator(cache).allocate(2));
  CHECK(cache.stats().requested_bytes == 4042);
  CHECK(allocator(vmmpool::device_allocator<char>(from_cache)) == from_cache);
  CHECK(from_cache != allocator(stream, POOL_KIND_MANAGED));
}

int main(int argc, char** argv) { return run_case(argc, argv); }
