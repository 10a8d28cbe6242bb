/* Whether a kernel is slower on small handles, or through a second mapping of them. The cost model
 * charges for neither. */
#include <stdio.h>

#include "conformance.h"

/* Far more than any cache holds. */
#define MOST_BYTES (8192 * MIB)

enum { PASSES = 5 };

static const struct {
    const char *name;
    void (*launch)(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed);
} kernels[] = {{"write", fill}, {"read", verify}, {"scattered read", verify_scattered}};

/* Where a handle lies in the second mapping. The count is a power of two, so an odd step reaches
 * every place; counting down moves the handles even when there are only two. */
static size_t second_place(size_t index, size_t count) { return count - 1 - index * 0x9e3779b1u % count; }

/* The median of the passes, in GB/s. One more pass goes first, and is not counted. */
static double bandwidth(size_t kernel, CUdeviceptr address, size_t bytes) {
    double seconds[1 + PASSES];
    for (int pass = 0; pass <= PASSES; pass++) {
        double start = seconds_now();
        kernels[kernel].launch(NULL, address, bytes, 0);
        MUST(cuCtxSynchronize());
        seconds[pass] = seconds_now() - start;
    }
    return 1e-9 * (double)bytes / percentile(seconds + 1, PASSES, 50);
}

/* Gives the microseconds that it took for each handle. */
static double map_all(CUdeviceptr base, const CUmemGenericAllocationHandle *handles, size_t count, size_t size, bool is_second) {
    double start = seconds_now();
    for (size_t index = 0; index < count; index++) {
        size_t place = is_second ? second_place(index, count) : index;
        MUST(cuMemMap(base + place * size, size, 0, handles[index], 0));
    }
    MUST(grant(base, count * size, 0));
    return 1e6 * (seconds_now() - start) / (double)count;
}

static void time_mappings(size_t size, size_t bytes) {
    static CUmemGenericAllocationHandle handles[MOST_BYTES / (2 * MIB)];
    size_t count = bytes / size;
    if (count < 2 || size % granule()) {
        printf("%6zu  not timed: %s\n", size / MIB, count < 2 ? "two handles do not fit" : "the granularity does not divide it");
        return;
    }
    for (size_t index = 0; index < count; index++) handles[index] = create(size);
    CUdeviceptr mappings[] = {reserve(bytes), reserve(bytes)};
    double mapping_us[COUNT(mappings)];
    for (size_t which = 0; which < COUNT(mappings); which++) mapping_us[which] = map_all(mappings[which], handles, count, size, which);

    /* The figures compare only if both mappings lead to the same bytes. */
    for (size_t index = 0; index < count; index++) fill(NULL, mappings[0] + index * size, size, (uint32_t)index);
    for (size_t index = 0; index < count; index++) verify(NULL, mappings[1] + second_place(index, count) * size, size, (uint32_t)index);

    for (size_t which = 0; which < COUNT(mappings); which++) {
        double found[COUNT(kernels)];
        for (size_t kernel = 0; kernel < COUNT(kernels); kernel++) found[kernel] = bandwidth(kernel, mappings[which], bytes);
        if (wrong_words()) finish(1, "A kernel read wrong words from handles of %zu MiB", size / MIB);
        printf("%6zu %8zu %8s %15.1f", size / MIB, count, which ? "second" : "first", mapping_us[which]);
        for (size_t kernel = 0; kernel < COUNT(kernels); kernel++) printf(" %15.1f", found[kernel]);
        putchar('\n');
    }

    for (size_t which = 0; which < COUNT(mappings); which++) {
        MUST(cuMemUnmap(mappings[which], bytes));
        MUST(cuMemAddressFree(mappings[which], bytes));
    }
    for (size_t index = 0; index < count; index++) MUST(cuMemRelease(handles[index]));
}

int measure_bandwidth(void) {
    static const size_t mebibytes[] = {2, 32, 128, 1024};
    size_t free_bytes, total, bytes = MOST_BYTES;
    begin_measuring();
    use_large_grids();
    MUST(cuMemGetInfo(&free_bytes, &total));
    while (bytes > free_bytes / 2) bytes /= 2;
    if (bytes < 2 * mebibytes[0] * MIB) finish(SKIPPED, "too little memory is free");
    printf("A kernel's GB/s over %zu MiB. The second mapping has the same handles in another order.\n", bytes / MIB);
    printf("%6s %8s %8s %15s", "MiB", "handles", "mapping", "us to map each");
    for (size_t kernel = 0; kernel < COUNT(kernels); kernel++) printf(" %15s", kernels[kernel].name);
    putchar('\n');
    for (size_t row = 0; row < COUNT(mebibytes); row++) time_mappings(mebibytes[row] * MIB, bytes);
    return 0;
}
