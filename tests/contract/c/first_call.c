/* Links no driver. Prints the status and the message of its first allocation. */
#include <vmmpool.h>

#include "check.h"

int main(void) {
  CHECK(pool_malloc(0, NULL) == NULL);
  CHECK(pool_free(NULL, NULL) == POOL_SUCCESS && pool_free_sync(NULL) == POOL_SUCCESS);
  CHECK(pool_record_stream(NULL, NULL) == POOL_SUCCESS && pool_query(NULL, NULL, 0) == POOL_SUCCESS);
  CHECK(pool_last_status() == POOL_SUCCESS);

  void *block = pool_malloc(MIB, NULL);
  pool_status status = pool_last_status();
  printf("status %d: %s\n", status, pool_last_error());

  pool_stats_t stats;
  CHECK((block == NULL) == (status != POOL_SUCCESS));
  CHECK(pool_stats(0, &stats, sizeof stats) == status);
  CHECK(pool_free(block, NULL) == POOL_SUCCESS);
  return 0;
}
