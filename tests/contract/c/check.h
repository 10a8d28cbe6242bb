/* What the test programs share. They link the stand-in unless they say otherwise. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

/* Not exit(): several of the programs check things inside exit handlers. */
#define CHECK(condition)                                                      \
  do {                                                                        \
    if (!(condition)) {                                                       \
      fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      abort();                                                                \
    }                                                                         \
  } while (0)

#ifdef CUDASIM_H
static inline void use_device(int device) {
  CUcontext context;
  CHECK(cuInit(0) == 0);
  CHECK(cuDevicePrimaryCtxRetain(&context, device) == 0);
  CHECK(cuCtxSetCurrent(context) == 0);
}

static inline CUstream new_stream(void) {
  CUstream stream;
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == 0);
  return stream;
}

static inline void write_on(CUstream stream, void *block, size_t size) {
  CHECK(block != NULL);
  CHECK(cudasim_write(stream, (uintptr_t)block, size) == 0);
}
#endif

#endif
