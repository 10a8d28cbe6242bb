/* Times sleeps and wakes beside plain copies over the same link, and checks every word. */
#include <stdio.h>

#include "device.h"
#include "vmmpool.h"

#define POOL(call)                                                             \
    do {                                                                       \
        if ((call) != POOL_SUCCESS) finish(1, "%s: %s", #call, pool_last_error()); \
    } while (0)

enum { BLOCKS = 16 };
static const size_t MOST = 4096 * MIB;

static CUdeviceptr blocks[BLOCKS];
static size_t block_size;
static pool_heap_t heap;
static CUstream stream;

static size_t free_bytes(void) {
    size_t bytes, total;
    MUST(cuMemGetInfo(&bytes, &total));
    return bytes;
}

static void row(const char *name, double out, double back, double link) {
    double gigabytes = (double)(BLOCKS * block_size) / 1e9;
    printf("%-24s %9.1f %9.1f %9.1f %9.1f %9.2f\n", name, out * 1e3, back * 1e3, gigabytes / out, gigabytes / back,
           (out + back) / link);
}

/* Gives the seconds for the same bytes both ways, with memory that is pinned already. */
static double time_link(void) {
    void *host;
    double best[2] = {1e9, 1e9};
    MUST(cuMemHostAlloc(&host, block_size, 0));
    for (int round = 0; round < 4; round++) {
        double start = seconds_now();
        for (int index = 0; index < BLOCKS; index++) {
            MUST(round % 2 ? cuMemcpyHtoDAsync(blocks[index], host, block_size, stream)
                           : cuMemcpyDtoHAsync(host, blocks[index], block_size, stream));
        }
        MUST(cuStreamSynchronize(stream));
        double seconds = seconds_now() - start;
        if (seconds < best[round % 2]) best[round % 2] = seconds;
    }
    MUST(cuMemFreeHost(host));
    row("plain copies", best[0], best[1], best[0] + best[1]);
    return best[0] + best[1];
}

/* Each block and each cycle has a pattern of its own. */
static void each_block(void (*kernel)(CUstream, CUdeviceptr, size_t, uint32_t), uint32_t cycle) {
    for (uint32_t index = 0; index < BLOCKS; index++) kernel(stream, blocks[index], block_size, cycle * BLOCKS + index);
}

static void time_cycle(const char *name, uint32_t flags, double link) {
    static uint32_t cycle;
    each_block(fill, ++cycle);
    MUST(cuStreamSynchronize(stream));
    size_t free_awake = free_bytes();
    double start = seconds_now();
    POOL(pool_heap_sleep(heap, flags));
    double out = seconds_now() - start;

    /* Half will do, as pinned memory takes page tables on the device, and others may use the card. */
    if (free_bytes() < free_awake + BLOCKS * block_size / 2) finish(1, "%s: the memory was not given back", name);
    /* The wake may get its old pages again, so their bytes are spoiled. */
    CUdeviceptr other;
    MUST(cuMemAlloc(&other, BLOCKS * block_size));
    fill(stream, other, BLOCKS * block_size, 0);
    MUST(cuStreamSynchronize(stream));
    MUST(cuMemFree(other));

    start = seconds_now();
    POOL(pool_heap_wake(heap));
    row(name, out, seconds_now() - start, link);
    if (flags & POOL_SLEEP_DISCARD) each_block(fill, cycle);
    each_block(verify, cycle);
    uint32_t wrong = wrong_words();
    if (wrong) finish(1, "%s: %u words were wrong", name, wrong);
}

int main(void) {
    use_device(0);
    use_large_grids();
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) finish(SKIPPED, "nothing can sleep here");
    size_t room = free_bytes() / 2;
    /* Blocks end inside pages, as tensors do. */
    block_size = (room < MOST ? room : MOST) / BLOCKS / MIB * MIB + 512;
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    POOL(pool_heap_get(0, "sleeper", &heap));
    pool_options_t options = {.heap = heap};
    for (int index = 0; index < BLOCKS; index++) {
        void *block;
        POOL(pool_malloc_ex(&block, block_size, stream, &options, sizeof options));
        blocks[index] = (uintptr_t)block;
    }

    printf("%zu MiB in %d blocks%s\n", BLOCKS * block_size / MIB, BLOCKS, is_stand_in() ? ", timed on the stand-in" : "");
    printf("%-24s %9s %9s %9s %9s %9s\n", "", "ms out", "ms back", "GB/s out", "GB/s back", "x copies");
    double link = time_link();
    time_cycle("pinning and freeing", 0, link);
    time_cycle("pinning, to keep", POOL_SLEEP_KEEP_BUFFER, link);
    time_cycle("with the kept buffer", POOL_SLEEP_KEEP_BUFFER, link);
    time_cycle("discarding", POOL_SLEEP_DISCARD | POOL_SLEEP_KEEP_BUFFER, link);
    puts("every word was right");
    return 0;
}
