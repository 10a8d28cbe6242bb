/* The C side of one_pool.rs: a shared library that links libvmmpool.so.1. */
#include <vmmpool.h>

uint64_t allocate_and_count(void) {
  pool_stats_t stats = {0};
  pool_malloc(1, NULL);
  pool_stats(0, &stats, sizeof stats);
  return stats.live_allocations;
}
