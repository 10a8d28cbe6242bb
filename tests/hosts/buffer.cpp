#include <cstring>
#include <type_traits>
#include <vector>
#include <vmmpool.hpp>

#include "streams.h"

using vmmpool::buffer;
using vmmpool::heap;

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

CASE(a_name_finds_one_heap_on_each_device_and_outlives_the_object) {
  heap(0, "cache").set_limit(64 * MiB);
  const heap cache(0, std::string("cache")), other(1, "cache");
  CHECK(cache.stats().limit_bytes == 64 * MiB && cache != other && other.device() == 1);
  CHECK(cache == heap(0, std::string_view("caches", 5)));
}

CASE(a_heap_counts_and_limits_its_own_buffers) {
  const heap cache(0, "cache");
  pool_options_t options{};
  options.tag = 7;
  const buffer inside(cache, 1000, new_stream(), options), outside(24);
  CHECK(block_at(inside.data()).heap == cache.handle() && block_at(inside.data()).tag == 7);
  CHECK(cache.stats().requested_bytes == 1000 && stats().requested_bytes == 1024);

  cache.set_limit(64 * MiB);
  CHECK(mentions(thrown_by<vmmpool::out_of_memory>([&] { buffer(cache, 65 * MiB); }), "cache"));
  CHECK(buffer(65 * MiB).data());
  cache.set_limit(heap::no_limit);
  CHECK(buffer(cache, 65 * MiB).data());
}

template <class Exception, class Action>
static bool is_refused(const char* word, Action action) {
  const auto error = thrown_by<Exception>(action);
  return error.status() == POOL_ERROR_INVALID_ARGUMENT && mentions(error, word);
}

CASE(a_released_heap_is_refused_and_its_buffers_live_on) {
  const heap stale(0, "cache");
  const CUstream stream = new_stream();
  buffer kept(stale, MiB, stream);
  stale.release();
  CHECK(is_refused<vmmpool::error>("heap", [&] { stale.stats(); }));
  CHECK(is_refused<vmmpool::error>("heap", [&] { stale.set_limit(MiB); }));
  CHECK(is_refused<vmmpool::error>("heap", [&] { stale.release(); }));
  CHECK(is_refused<vmmpool::bad_alloc>("heap", [&] { buffer(stale, 1); }));
  CHECK(is_refused<vmmpool::error>("default", [] { heap(0, "default").release(); }));
  write_on(stream, kept.data(), kept.size());
  CHECK(kept.reset() == POOL_SUCCESS && heap(0, "cache") != stale);
}

CASE(a_heap_implies_its_device_and_refuses_anothers_stream) {
  const heap other(1, "cache");
  const CUstream stream = new_stream();
  CHECK(block_at(buffer(other, 1).data()).device == 1);
  CHECK(is_refused<vmmpool::bad_alloc>("device", [&] { buffer(other, 1, stream); }));
  CHECK(thrown_by<vmmpool::error>([] { heap(7, "cache"); }).status() == POOL_ERROR_NO_DEVICE);
}

CASE(the_graphs_of_a_graph_heap_share_its_memory) {
  const heap shared = heap::for_graphs(0);
  const CUstream stream = new_stream();
  CUgraphExec replays[3];
  for (CUgraphExec& replay : replays) {
    CUgraph graph;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == 0);
    write_on(stream, buffer(shared, 64 * MiB, stream).data(), 64 * MiB);
    CHECK(cuStreamEndCapture(stream, &graph) == 0 && cuGraphInstantiate(&replay, graph, 0) == 0);
  }
  CHECK(shared.stats().held_bytes >= 64 * MiB && stats().held_bytes < 128 * MiB);
  shared.release();
  CHECK(pool_trim(0, 0) == POOL_SUCCESS);
  for (CUgraphExec replay : replays) CHECK(cuGraphLaunch(replay, stream) == 0);
  CHECK(heap::for_graphs(0) != heap::for_graphs(0) && heap::for_graphs(1).device() == 1);
  CHECK(thrown_by<vmmpool::error>([] { (void)heap::for_graphs(7); }).status() ==
        POOL_ERROR_NO_DEVICE);
}

CASE(heaps_and_devices_sleep_and_wake) {
  const heap weights(0, "weights");
  const CUstream stream = new_stream();
  const buffer kept(weights, 4 * MiB, stream), other(2 * MiB, stream), far(heap(1, "far"), MiB);
  cudasim_transfers_t copied;
  weights.sleep({/*discard=*/false, /*keep_buffer=*/true});
  CHECK(weights.stats().held_bytes == 0 && stats().sleeping_bytes == 4 * MiB);
  weights.wake();
  vmmpool::sleep({/*discard=*/true, /*keep_buffer=*/true}, 0);
  CHECK(stats().held_bytes == 0 && stats(1).sleeping_bytes == 0);
  cudasim_transfers(-1, &copied);
  CHECK(copied.bytes_to_host == 4 * MiB && copied.pinned_bytes == 4 * MiB);
  vmmpool::sleep();
  vmmpool::wake(0);
  write_on(stream, kept.data(), kept.size());
  CHECK(stats().sleeping_bytes == 0 && stats(1).sleeping_bytes == MiB);
  CHECK(pool_set_limit(1, 0) == POOL_SUCCESS);
  CHECK(thrown_by<vmmpool::error>([] { vmmpool::wake(); }).status() == POOL_ERROR_OUT_OF_MEMORY);
  weights.release();
  CHECK(is_refused<vmmpool::error>("heap", [&] { weights.sleep(); }));
}

CASE(the_controls_act_on_the_device_that_they_name) {
  buffer(heap(1, "default"), 480 * MiB).free();
  CHECK(vmmpool::stats(1).peak_used_bytes == 480 * MiB && vmmpool::stats(0).held_bytes == 0);
  vmmpool::reset_peaks(1);
  vmmpool::trim(1, 240 * MiB);
  CHECK(stats(1).peak_used_bytes == 0 && stats(1).held_bytes && stats(1).held_bytes <= 240 * MiB);
  vmmpool::trim();
  vmmpool::set_limit(1, MiB);
  CHECK(stats(1).held_bytes == 0 && stats(1).limit_bytes == MiB);
  vmmpool::set_limit(1, vmmpool::no_limit);
  vmmpool::enable_peer(1, 0);
  write_on(new_stream(), buffer(heap(1, "default"), MiB).release(), MiB);
  CHECK(thrown_by<vmmpool::error>([] { vmmpool::stats(7); }).status() == POOL_ERROR_NO_DEVICE);
  CHECK(std::strcmp(vmmpool::version(), pool_version()) == 0);
}

CASE(queries_and_a_large_snapshot_find_live_blocks) {
  std::vector<buffer> blocks;
  while (blocks.size() < 1000) blocks.emplace_back(1000);
  const char* last = static_cast<char*>(blocks.back().data());
  const auto block = vmmpool::query(last + 999);
  CHECK(block && block->requested_bytes == 1000 && vmmpool::owns(last));
  const std::string json = vmmpool::snapshot(), address = std::to_string(block->address);
  CHECK(json.find(address) != json.npos && json.size() == std::strlen(json.c_str()));
  CHECK(vmmpool::snapshot(1).find(address) == json.npos);
  blocks.clear();
  CHECK(!vmmpool::query(last) && !vmmpool::owns(nullptr) && !vmmpool::owns(&blocks));
}

CASE(recorded_and_registered_streams) {
  const CUstream own = new_stream(), other = new_stream();
  vmmpool::set_limit(0, 64 * MiB);
  vmmpool::register_stream(own);
  for (const CUstream user : {other, own}) {
    const buffer whole(64 * MiB, own);
    CHECK(cuStreamSynchronize(own) == 0);
    write_on(user, whole.data(), whole.size());
    whole.record_stream(user);
  }
  vmmpool::unregister_stream(own);
  CHECK(is_refused<vmmpool::error>("registered", [&] { vmmpool::unregister_stream(own); }));
}

CASE(the_callback_makes_room_and_may_throw) {
  vmmpool::set_limit(0, 64 * MiB);
  buffer spare(64 * MiB);
  int calls = 0;
  vmmpool::set_oom_callback([&](int device, std::size_t bytes) {
    if (++calls > 1) throw calls;
    return device == 0 && bytes == 48 * MiB && spare.free() == POOL_SUCCESS;
  });
  const buffer kept(48 * MiB);
  thrown_by<vmmpool::out_of_memory>([] { buffer(48 * MiB); });
  vmmpool::set_oom_callback(nullptr);
  thrown_by<vmmpool::out_of_memory>([] { buffer(48 * MiB); });
  CHECK(calls == 2);
}

CASE(bad_names_are_refused) {
  const std::string names[] = {"", std::string(64, 'x'), "a\nb", std::string("a\0b", 3), "\xff"};
  for (const auto& name : names) CHECK(is_refused<vmmpool::error>("name", [&] { heap(0, name); }));
  CHECK(is_refused<vmmpool::error>("name", [] { heap(0, nullptr); }));
}

int main(int argc, char** argv) { return run_case(argc, argv); }
