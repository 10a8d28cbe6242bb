/* Each route of a block to a second process. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "child.h"
#include "contract.h"

/* In pages of 2 MiB, more than one message carries. */
#define SIZE (80 * MIB)

enum { EXPORTED = 1, OVERWRITTEN };

static int ends[2];
static struct outcome importer_outcome;

static void tell(int socket) { CHECK(send(socket, "", 1, MSG_NOSIGNAL) == 1); }

/* False if the other side has ended. */
static bool hear(int socket) { return read(socket, &(char){0}, 1) == 1; }

static void importer(void) {
    pool_ipc_handle_t handle;
    void *block, *again;
    size_t size;
    CHECK(getenv("EXPORTER_SOCKET"));
    int socket = atoi(getenv("EXPORTER_SOCKET"));
    CHECK(read(socket, &handle, sizeof handle) == sizeof handle);
    POOL(pool_import(&block, &size, &handle, 0));
    CHECK(size == SIZE);
    verify(NULL, (uintptr_t)block, SIZE, EXPORTED);
    fill(NULL, (uintptr_t)block, SIZE, OVERWRITTEN);
    MUST(cuCtxSynchronize());
    tell(socket);

    CHECK(hear(socket));
    CHECK(pool_import(&again, NULL, &handle, 0) == POOL_ERROR_SHARING);
    /* The close must wait for these, or the second one faults. */
    CUstream late = stream();
    spin(late, 100);
    verify(late, (uintptr_t)block, SIZE, OVERWRITTEN);
    POOL(pool_close_import(block));
}

static void *run_importer(UNUSED void *unused) {
    char setting[32];
    snprintf(setting, sizeof setting, "EXPORTER_SOCKET=%d", ends[1]);
    importer_outcome = run_child("the-importer", "ordinary", (char *const[]){setting, NULL});
    close(ends[1]);
    return NULL;
}

static void share(pool_options_t options, CUdeviceptr block) {
    pool_ipc_handle_t handle;
    pthread_t thread;
    fill(NULL, block, SIZE, EXPORTED);
    MUST(cuCtxSynchronize());
    pool_status status = pool_export((void *)block, &handle);
    if (status == POOL_ERROR_NOT_SUPPORTED) finish(SKIPPED, "%s", pool_last_error());
    POOL(status);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK(write(ends[0], &handle, sizeof handle) == sizeof handle);
    MUST(pthread_create(&thread, NULL, run_importer, NULL));
    if (hear(ends[0])) {
        verify(NULL, block, SIZE, OVERWRITTEN);
        give(block, NULL);
        POOL(pool_trim(0, 0));
        CUdeviceptr next = take_with(options, SIZE, NULL);
        use_now(NULL, next, SIZE);
        MUST(cuCtxSynchronize());
        give(next, NULL);
        tell(ends[0]);
    }
    MUST(pthread_join(thread, NULL));
    if (importer_outcome.status) finish(1, "the importer failed: %s", importer_outcome.line);
    POOL(pool_trim(0, 0));
    CHECK(stats().held_bytes == 0);
}

static void pages(void) {
    need_moves();
    setenv("VMMPOOL_PAGE_SIZE", "2M", 1);
    /* With a neighbour before it, the block starts inside a page. */
    CUdeviceptr neighbour = take(17 * MIB, NULL), block = take(SIZE, NULL);
    give(neighbour, NULL);
    share((pool_options_t){0}, block);
}

static void fixed(void) {
    pool_options_t options = {.kind = POOL_KIND_FIXED};
    share(options, take_with(options, SIZE, NULL));
}

static void network(void) {
    pool_options_t options = {.kind = POOL_KIND_NETWORK};
    CUdeviceptr block = take_with(options, SIZE, NULL);
    CUmemGenericAllocationHandle first, last;
    CUmemAllocationProp properties = {0};
    bool has_handle = cuMemRetainAllocationHandle(&first, (void *)block) == 0;
    if (has_handle) {
        MUST(cuMemRetainAllocationHandle(&last, (void *)(block + SIZE - 1)));
        CHECK(first == last);
        MUST(cuMemGetAllocationPropertiesFromHandle(&properties, first));
        MUST(cuMemRelease(first));
        MUST(cuMemRelease(last));
    }
    share(options, block);
    printf("%s; the device advertises %s\n",
           !has_handle                                  ? "a plain allocation"
           : properties.allocFlags.gpuDirectRDMACapable ? "one RDMA-capable handle"
                                                        : "one handle without RDMA",
           attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? "RDMA" : "none");
}

const struct check sharing_checks[] = {
    {"sharing-pages", pages, ORDINARY},
    {"sharing-a-fixed-block", fixed, ORDINARY},
    {"sharing-a-network-block", network, ORDINARY},
    /* With no mode, only the others start it. */
    {"the-importer", importer, 0},
    {0},
};
