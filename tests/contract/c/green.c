/* A green context shares the primary one's memory, but not its streams: it must be refused. */
#include <cuda_driver.h>
#include <cudasim.h>
#include <vmmpool.h>

#include "check.h"

static void is_refused(CUstream stream, void *block) {
  CHECK(pool_malloc(MIB, stream) == NULL && pool_last_status() == POOL_ERROR_INVALID_CONTEXT);
  CHECK(pool_free(block, stream) == POOL_ERROR_INVALID_CONTEXT);
  CHECK(pool_record_stream(block, stream) == POOL_ERROR_INVALID_CONTEXT);
  CHECK(pool_register_stream(stream) == POOL_ERROR_INVALID_CONTEXT);
}

int main(void) {
  static uint64_t resource[128];
  CUdevResourceDesc description;
  CUgreenCtx green;
  CUcontext context;
  CUstream stream;
  use_device(0);
  void *block = pool_malloc(MIB, NULL);
  CHECK(cuDeviceGetDevResource(0, resource, 1) == 0);
  CHECK(cuDevResourceGenerateDesc(&description, resource, 1) == 0);
  CHECK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM) == 0);
  CHECK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0) == 0);
  is_refused(stream, block);

  CHECK(cuCtxFromGreenCtx(&context, green) == 0 && cuCtxSetCurrent(context) == 0);
  is_refused(NULL, block);
  is_refused(new_stream(), block);

  use_device(0);
  return pool_free(block, NULL);
}
