/* Contexts, and the life of the process. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "contract.h"

static void *without_context(void *on) {
    CUcontext context;
    give(take(BLOCK, on), on);
    give(take(4096, NULL), NULL);
    POOL(pool_trim(0, 0));
    MUST(cuCtxGetCurrent(&context));
    CHECK(context == NULL);
    return NULL;
}

static void no_context(void) { on_another_thread(without_context, stream()); }

static void check_refused(CUstream on) {
    CHECK(pool_malloc(4096, on) == NULL && pool_last_status() == POOL_ERROR_INVALID_CONTEXT);
}

static void created_context(void) {
    CUcontext context;
    give(take(4096, NULL), NULL);
    MUST(cuCtxCreate(&context, 0, 0));
    check_refused(NULL);
    CUstream foreign = new_stream(CU_STREAM_NON_BLOCKING);
    use_device(0);
    check_refused(foreign);
}

static void green(void) {
    CUstream foreign;
    CUcontext context = green_context(&foreign);
    check_refused(foreign);
    MUST(cuCtxSetCurrent(context));
    check_refused(NULL);
    use_device(0);
}

static void reset(void) {
    size_t before, after, total;
    take(8 * BLOCK, NULL);
    give(take(BLOCK, NULL), NULL);
    MUST(cuMemGetInfo(&before, &total));
    MUST(cuDevicePrimaryCtxReset(0));
    use_device(0);
    use_late(NULL, take(BLOCK, NULL), BLOCK);
    MUST(cuMemGetInfo(&after, &total));
    CHECK(stats().live_allocations == 1 && after > before + 4 * BLOCK);
}

static void forked(void) {
    int status;
    CUdeviceptr block = take(4096, NULL);
    pid_t child = fork();
    if (child == 0) {
        alarm(10);
        _exit(pool_malloc(4096, NULL) != NULL || pool_last_status() != POOL_ERROR_FORKED);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    use_late(NULL, block, 4096);
}

static CUdeviceptr freed_at_exit;

static void free_at_exit(void) { give(freed_at_exit, NULL); }

void prepare_for_exit(void) { atexit(free_at_exit); }

static void at_exit(void) { freed_at_exit = take(BLOCK, NULL); }

const struct check process_checks[] = {
    {"a-thread-with-no-context", no_context, BOTH},
    {"a-created-context-is-refused", created_context, ORDINARY},
    {"a-green-context-is-refused", green, ORDINARY},
    {"a-device-reset", reset, ORDINARY},
    {"a-forked-child", forked, ORDINARY},
    {"a-free-after-the-driver-has-shut-down", at_exit, ORDINARY},
    {0},
};
