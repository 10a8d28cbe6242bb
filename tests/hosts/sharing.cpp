#include <sys/wait.h>
#include <unistd.h>

#include <type_traits>
#include <vmmpool/sharing.hpp>

#include "streams.h"

using vmmpool::buffer;
using vmmpool::export_block;
using vmmpool::imported_buffer;

static_assert(!std::is_copy_constructible_v<imported_buffer>);
static_assert(std::is_nothrow_move_constructible_v<imported_buffer>);
static_assert(std::is_nothrow_move_assignable_v<imported_buffer>);

static buffer of_kind(pool_kind_t kind, std::size_t bytes) {
  pool_options_t options{};
  options.kind = kind;
  return buffer(bytes, nullptr, options);
}

static void fill(const void* block, unsigned char value) {
  CHECK(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(block), value, 1000, nullptr) == 0);
}

static void expect(const void* block, unsigned char value) {
  CHECK(cudasim_expect(nullptr, reinterpret_cast<CUdeviceptr>(block), 1000, value) == 0);
}

CASE(another_process_imports_each_kind_that_can_be_exported) {
  pool_ipc_handle_t handles[3];
  int ends[2], status;
  CHECK(pipe(ends) == 0);
  const bool is_importer = fork() == 0;
  start_cuda();
  close(ends[is_importer]);
  if (is_importer) {
    CHECK(read(ends[0], handles, sizeof handles) == sizeof handles);
    for (const auto& handle : handles) {
      imported_buffer imported(handle, 0);
      CHECK(imported.size() == 1000);
      expect(imported.data(), 1);
      fill(imported.data(), 2);
    }
    return;
  }
  const buffer blocks[] = {buffer(1000), of_kind(POOL_KIND_FIXED, 1000),
                           of_kind(POOL_KIND_NETWORK, 1000)};
  for (int i = 0; i < 3; i++) {
    fill(blocks[i].data(), 1);
    handles[i] = export_block(blocks[i]);
  }
  CHECK(write(ends[1], handles, sizeof handles) == sizeof handles);
  CHECK(wait(&status) > 0 && status == 0);
  for (const buffer& block : blocks) expect(block.data(), 2);
}

CASE(an_import_is_closed_once_by_its_last_owner) {
  buffer kept(1000), replaced(2000);
  {
    imported_buffer first(export_block(kept), 0), second(export_block(replaced), 0);
    kept.reset();
    replaced.reset();
    CHECK(stats().pending_bytes == 1024 + 2048);
    imported_buffer moved(std::move(first));
    second = std::move(moved);
    CHECK(first.empty() && first.close() == POOL_SUCCESS && second.size() == 1000);
    CHECK(stats().pending_bytes == 1024);
  }
  CHECK(stats().pending_bytes == 0);
  const buffer block(1000);
  CHECK(pool_close_import(imported_buffer(export_block(block), 0).release()) == POOL_SUCCESS);
  CHECK(pool_last_status() == POOL_SUCCESS && imported_buffer(export_block(buffer()), 0).empty());
}

CASE(refusals_throw_with_their_cause) {
  const pool_ipc_handle_t stale = export_block(buffer(1000));
  const auto refusal = thrown_by<vmmpool::error>([&] { imported_buffer(stale, 0); });
  CHECK(refusal.status() == POOL_ERROR_SHARING && mentions(refusal, "stale"));
  const auto managed = [] { (void)export_block(of_kind(POOL_KIND_MANAGED, 1000)); };
  CHECK(thrown_by<vmmpool::error>(managed).status() == POOL_ERROR_NOT_SUPPORTED);
}

int main(int argc, char** argv) { return run_case(argc, argv); }
