/* The C interface. Build it with pkg-config:
 *   libdir=$(pkg-config --variable=libdir vmmpool)
 *   cc main.c $(pkg-config --cflags --libs vmmpool) -Wl,-rpath,$libdir
 */
#include <inttypes.h>
#include <stdio.h>
#include <vmmpool.h>

static int fail(void) {
  fprintf(stderr, "%s\n", pool_last_error());
  return 1;
}

int main(void) {
  pool_stream_t stream = NULL; /* or any cudaStream_t */
  pool_stats_t stats;

  for (int step = 0; step < 100; step++) {
    void* block = pool_malloc(64 << 20, stream);
    if (!block) return fail();
    /* Launch work that uses the block on `stream` here. The free does not wait for it. */
    if (pool_free(block, stream) != POOL_SUCCESS) return fail();
  }

  if (pool_stats(0, &stats, sizeof stats) != POOL_SUCCESS) return fail();
  printf("%" PRIu64 " allocations, %" PRIu64 " MiB at the peak\n", stats.total_allocations,
         stats.peak_used_bytes >> 20);
  return 0;
}
