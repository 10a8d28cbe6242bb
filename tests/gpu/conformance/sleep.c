/* Saving a page in pinned host memory, and putting a new page at its address. */
#include "conformance.h"

enum cycle { RESTORE, DISCARD, READ_ZEROS };

static void cycle(int question) {
    size_t size = granule();
    CUmemGenericAllocationHandle handle = create(size);
    CUdeviceptr address = usable_mapping(handle, size);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    unsigned char *saved, bits = 0;
    MUST(cuMemHostAlloc((void **)&saved, size, CU_MEMHOSTALLOC_PORTABLE));
    fill(stream, address, size, 1);
    MUST(cuMemcpyDtoHAsync(saved, address, size, stream));
    MUST(cuStreamSynchronize(stream));
    MUST(cuMemUnmap(address, size));
    MUST(cuMemRelease(handle));

    MUST(cuMemMap(address, size, 0, create(size), 0));
    MUST(grant(address, size, 0));
    if (question == READ_ZEROS) {
        MUST(cuMemcpyDtoH(saved, address, size));
        for (size_t index = 0; index < size; index++) bits |= saved[index];
        answer_whether(bits == 0);
    }
    if (question == RESTORE) MUST(cuMemcpyHtoDAsync(address, saved, size, stream));
    verify(stream, address, size, 1);
    answer_whether(wrong_words() == 0);
}

static void free_under_copy(UNUSED int variant) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr address;
    void *saved;
    MUST(cuMemAlloc(&address, MIB));
    MUST(cuMemHostAlloc(&saved, MIB, 0));
    spin(stream, LONG_MS);
    MUST(cuMemcpyDtoHAsync(saved, address, MIB, stream));
    MUST(cuMemFreeHost(saved));
    answer("%s", is_pending(cuStreamQuery(stream)) ? "returns at once" : "waits");
}

const struct question sleep_questions[] = {
    {RULE, "Do bytes saved in pinned memory come back on a new page at the old address?", "yes", cycle, RESTORE},
    {OPEN, "Has a new page at the old address the old bytes?", "no", cycle, DISCARD},
    {OPEN, "Is a new page all zeros?", "no", cycle, READ_ZEROS},
    {OPEN, "Free pinned memory under a copy", "stopped", free_under_copy, 0},
    {0},
};
