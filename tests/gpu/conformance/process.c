/* Fork, exit, reset, sticky errors, and contexts that are not the primary one. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "conformance.h"

static void forked(UNUSED int variant) {
    int status;
    CUdeviceptr block;
    pid_t child = fork();
    if (child == 0) {
        alarm(10);
        _exit(cuInit(0) == CUDA_SUCCESS || cuMemAlloc(&block, 512) == CUDA_SUCCESS);
    }
    waitpid(child, &status, 0);
    answer("%s", !WIFEXITED(status) ? "crashes or hangs" : WEXITSTATUS(status) ? "accepted" : "refused");
}

static bool is_asked_at_exit;

static void ask_at_exit(void) {
    CUcontext context;
    if (is_asked_at_exit) answer("error %d", cuCtxGetCurrent(&context));
}

void prepare_for_exit(void) { atexit(ask_at_exit); }

static void at_exit(UNUSED int variant) {
    is_asked_at_exit = true;
    exit(1);
}

enum after_reset { BEFORE_RETAIN, SAME_HANDLE, NEW_ID, PLAIN_MEMORY, ASYNC_MEMORY, MAP_AGAIN, USE_MAPPING, UNDO_MAPPING };

static void reset(int question) {
    CUcontext before = use_device(0);
    CUmemGenericAllocationHandle handle = create(granule());
    CUdeviceptr mapping = usable_mapping(handle, granule()), plain, pooled = 0;
    unsigned long long old_id, new_id;
    size_t size;
    MUST(cuMemAlloc(&plain, 64 * MIB));
    if (question == ASYNC_MEMORY) MUST(cuMemAllocAsync(&pooled, granule(), NULL));
    MUST(cuCtxGetId(before, &old_id));
    MUST(cuDevicePrimaryCtxReset(0));
    if (question == BEFORE_RETAIN) answer_call(cuCtxGetId(before, &new_id));
    CUcontext after = use_device(0);
    MUST(cuCtxGetId(after, &new_id));
    switch (question) {
    case SAME_HANDLE: answer_whether(after == before);
    case NEW_ID: answer_whether(new_id != old_id);
    case PLAIN_MEMORY: answer_whether(cuMemGetAddressRange(NULL, &size, plain) || size != 64 * MIB);
    case ASYNC_MEMORY: answer_use(pooled, granule());
    case MAP_AGAIN: answer_use(usable_mapping(handle, granule()), granule());
    case USE_MAPPING: answer_use(mapping, granule());
    default: {
        CUresult result = cuMemUnmap(mapping, granule());
        answer_call(result ? result : cuMemRelease(handle));
    }
    }
}

enum after_fault { QUERY, ALLOCATE, CREATE, GET_CURRENT };

static void sticky(int call) {
    CUmemAllocationProp properties = device_memory();
    CUmemGenericAllocationHandle handle;
    CUdeviceptr block;
    CUcontext context;
    CUevent event = mark(NULL);
    size_t size = granule();
    if (is_stand_in()) {
        /* A real fault would stop the stand-in's program. */
        ((void (*)(int))dlsym(RTLD_DEFAULT, "cudasim_sticky_error"))(CUDA_ERROR_ILLEGAL_ADDRESS);
    } else {
        fill(NULL, reserve(size), 4, 1);
        cuCtxSynchronize();
    }
    switch ((enum after_fault)call) {
    case QUERY: answer("error %d", cuEventQuery(event));
    case ALLOCATE: answer("error %d", cuMemAlloc(&block, 32 * MIB));
    case CREATE: answer("error %d", cuMemCreate(&handle, size, &properties, 0));
    case GET_CURRENT: answer("error %d", cuCtxGetCurrent(&context));
    }
}

static void green(int asks_stream) {
    CUstream stream;
    CUcontext primary = use_device(0), context = green_context(&stream);
    if (asks_stream) MUST(cuStreamGetCtx(stream, &context));
    else {
        MUST(cuCtxSetCurrent(context));
        MUST(cuCtxGetCurrent(&context));
    }
    answer_whether(context != primary);
}

const struct question process_questions[] = {
    {RULE, "Start CUDA and allocate in a forked child", "refused", forked, 0},
    {OPEN, "Make a call from an exit handler registered before cuInit", "error 4", at_exit, 0},
    {RULE, "After a reset: ask the context's id before retaining it again", "refused", reset, BEFORE_RETAIN},
    {RULE, "After a reset: has the primary context the same handle?", "yes", reset, SAME_HANDLE},
    {RULE, "After a reset: has it a new id?", "yes", reset, NEW_ID},
    {RULE, "After a reset: is cuMemAlloc memory gone?", "yes", reset, PLAIN_MEMORY},
    {RULE, "After a reset: use cuMemAllocAsync memory", "works", reset, ASYNC_MEMORY},
    {RULE, "After a reset: map an older handle and use it", "works", reset, MAP_AGAIN},
    {OPEN, "After a reset: use an older mapping", "faults", reset, USE_MAPPING},
    {RULE, "After a reset: unmap an older mapping and release its handle", "accepted", reset, UNDO_MAPPING},
    {RULE, "After a fault: query an event", "error 700", sticky, QUERY},
    {RULE, "After a fault: cuMemAlloc", "error 700", sticky, ALLOCATE},
    {OPEN, "After a fault: cuMemCreate", "error 700", sticky, CREATE},
    {OPEN, "After a fault: cuCtxGetCurrent", "error 700", sticky, GET_CURRENT},
    {RULE, "Does a current green context differ from the primary one?", "yes", green, 0},
    {RULE, "Does a green stream's context differ from the primary one?", "yes", green, 1},
    {0},
};
