/*
 * warm HOLES REGISTERED: leaves that many live blocks with holes between them that are too small,
 * then makes warm calls. On a registered stream they may not touch the host's heap.
 */
#include <cuda_driver.h>
#include <cudasim.h>
#include <vmmpool.h>

#include "check.h"

void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static __thread size_t heap_calls;

void *malloc(size_t size) { return heap_calls++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return heap_calls++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return heap_calls++, __libc_realloc(old, size); }
int posix_memalign(void **out, size_t alignment, size_t size) {
  return heap_calls++, (*out = __libc_memalign(alignment, size)) == NULL;
}

/* The holes are 512 bytes short of these, so that even bins by size cannot tell them apart. */
static const size_t sizes[] = {256 << 10, 2 * MIB + 1024};

/* The function whose instructions are counted. */
__attribute__((noinline)) void measured(CUstream stream) {
  for (int round = 0; round < 500; round++) {
    void *small = pool_malloc(sizes[0], stream), *large = pool_malloc(sizes[1], stream);
    pool_stats_t stats;
    CHECK(small && large && pool_free(small, stream) == 0 && pool_free(large, stream) == 0);
    CHECK(round % 10 || pool_stats(0, &stats, sizeof stats) == 0);
  }
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  int count = 2 * atoi(argv[1]), registered = atoi(argv[2]);
  use_device(0);
  CUstream stream = new_stream();
  if (registered) CHECK(pool_register_stream(stream) == POOL_SUCCESS);

  void **blocks = calloc(count, sizeof *blocks);
  size_t before = heap_calls;
  for (int i = 0; i < count; i++) CHECK((blocks[i] = pool_malloc(sizes[i / 2 % 2] - 512, stream)));
  for (int i = 0; i < count; i += 2) CHECK(pool_free(blocks[i], stream) == POOL_SUCCESS);
  for (int i = 0; i < 2; i++) CHECK(pool_free(pool_malloc(sizes[i], stream), stream) == POOL_SUCCESS);
  CHECK(heap_calls > before);

  before = heap_calls;
  measured(stream);
  CHECK(!registered || heap_calls == before);
  return 0;
}
