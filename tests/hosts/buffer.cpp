#include <cstring>
#include <type_traits>
#include <vmmpool.hpp>

#include "streams.h"

using vmmpool::buffer;

static_assert(!std::is_copy_constructible_v<buffer> && !std::is_copy_assignable_v<buffer>);
static_assert(std::is_nothrow_move_constructible_v<buffer>);
static_assert(std::is_nothrow_move_assignable_v<buffer>);
static_assert(std::is_nothrow_copy_constructible_v<vmmpool::out_of_memory>);

buffer per_thread_buffer();

CASE(a_move_hands_the_block_over) {
  {
    buffer first(1000);
    const void* block = first.data();
    buffer second(std::move(first));
    CHECK(first.empty() && !first.data() && second.data() == block && second.size() == 1000);

    buffer third(2000);
    third = std::move(second);
    CHECK(third.data() == block && stats().requested_bytes == 1000);

    buffer& same = third;
    third = std::move(same);
    CHECK(third.data() == block && stats().requested_bytes == 1000);
  }
  CHECK(stats().live_allocations == 0 && stats().total_frees == 2);
}

CASE(empty_buffers_start_nothing) {
  buffer none, zero(0);
  CHECK(none.empty() && zero.empty() && !zero.data() && zero.reset() == POOL_SUCCESS);
  CHECK(cudasim_calls("*") == 0);
}

CASE(release_and_reset) {
  void* block = buffer(512).release();
  CHECK(pool_free(block, nullptr) == POOL_SUCCESS);

  buffer robbed(512);
  CHECK(pool_free(robbed.data(), nullptr) == POOL_SUCCESS);
  CHECK(robbed.reset() == POOL_ERROR_INVALID_POINTER && robbed.empty());
}

CASE(options_reach_the_pool) {
  pool_options_t options{};
  options.kind = POOL_KIND_MANAGED;
  options.alignment = 1 << 16;
  options.tag = 7;
  buffer managed(100, nullptr, options);
  std::memset(managed.data(), 1, managed.size());
  const pool_block_info_t block = block_at(managed.data());
  CHECK(block.kind == POOL_KIND_MANAGED && block.tag == 7 && block.address % (1 << 16) == 0);
}

CASE(failure_is_a_bad_alloc_with_the_message) {
  try {
    buffer huge(SIZE_MAX);
    CHECK(!"it threw");
  } catch (const std::bad_alloc& error) {
    CHECK(*error.what() && std::strcmp(error.what(), pool_last_error()) == 0);
    CHECK(dynamic_cast<const vmmpool::out_of_memory*>(&error));
  }

  pool_options_t options{};
  options.alignment = 3;
  const auto error = thrown_by<vmmpool::bad_alloc>([&] { buffer(1, nullptr, options); });
  // The thread's next failure replaces the pool's text, and must leave the exception's alone.
  CHECK(pool_free(&options, nullptr) != POOL_SUCCESS);
  CHECK(error.status() == POOL_ERROR_INVALID_ARGUMENT && mentions(error, "alignment"));
}

CASE(the_free_is_ordered_on_the_buffers_stream) {
  const CUstream a = new_stream(), b = new_stream();
  CHECK(pool_set_limit(0, 64 * MiB) == POOL_SUCCESS);
  for (const CUstream stream : {a, b, a}) {
    buffer whole(64 * MiB, stream);
    write_on(stream, whole.data(), whole.size());
  }
  {
    buffer whole(64 * MiB, a);
    CHECK(cuStreamSynchronize(a) == 0);
    whole.set_stream(b);
    write_on(b, whole.data(), whole.size());
  }
  buffer again(64 * MiB, a);
  write_on(a, again.data(), again.size());
}

CASE(null_means_what_it_does_in_the_calling_file) {
  const buffer legacy(512), per_thread = per_thread_buffer();
  CHECK(legacy.stream() == CU_STREAM_LEGACY && per_thread.stream() == CU_STREAM_PER_THREAD);
  CHECK(block_at(per_thread.data()).stream == 2);
}

int main(int argc, char** argv) { return run_case(argc, argv); }
