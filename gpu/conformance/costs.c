/* What the driver's calls cost, and which of them stall behind a running kernel. */
#include <stdio.h>
#include <stdlib.h>

#include "conformance.h"

enum step { CREATE, MAP, GRANT, UNMAP, RELEASE, ALLOCATE, FREE, STEPS };

static const char *const step_names[STEPS] = {"create", "map", "set access", "unmap", "release", "cuMemAlloc", "cuMemFree"};

struct page {
    size_t size;
    CUdeviceptr address, plain;
    CUmemGenericAllocationHandle handle;
};

/* Gives the microseconds that it took. */
static double take_step(enum step step, struct page *page) {
    double start = seconds_now();
    switch (step) {
    case CREATE: page->handle = create(page->size); break;
    case MAP: MUST(cuMemMap(page->address, page->size, 0, page->handle, 0)); break;
    case GRANT: MUST(grant(page->address, page->size, 0)); break;
    case UNMAP: MUST(cuMemUnmap(page->address, page->size)); break;
    case RELEASE: MUST(cuMemRelease(page->handle)); break;
    case ALLOCATE: MUST(cuMemAlloc(&page->plain, page->size)); break;
    default: MUST(cuMemFree(page->plain));
    }
    return 1e6 * (seconds_now() - start);
}

static int ascending(const void *left, const void *right) {
    double one = *(const double *)left, other = *(const double *)right;
    return (one > other) - (one < other);
}

static void by_handle_size(void) {
    enum { PAGES = 31 };
    static const size_t granules[] = {1, 4, 12, 32, 128};
    printf("Microseconds for each handle, the median of %d\n%9s", PAGES, "MiB");
    for (int step = 0; step < STEPS; step++) printf(" %11s", step_names[step]);
    putchar('\n');
    for (size_t row = 0; row < COUNT(granules); row++) {
        size_t size = granules[row] * granule(), free_bytes, total;
        MUST(cuMemGetInfo(&free_bytes, &total));
        if (PAGES * size > free_bytes / 2) break;
        CUdeviceptr base = reserve(PAGES * size);
        struct page pages[PAGES];
        for (size_t index = 0; index < PAGES; index++) pages[index] = (struct page){.size = size, .address = base + index * size};
        printf("%9zu", size / MIB);
        for (int step = 0; step < STEPS; step++) {
            double times[PAGES];
            for (int index = 0; index < PAGES; index++) times[index] = take_step(step, &pages[index]);
            qsort(times, PAGES, sizeof *times, ascending);
            printf(" %11.1f", times[PAGES / 2]);
        }
        putchar('\n');
        MUST(cuMemAddressFree(base, PAGES * size));
    }
    printf("%9s %11s %23s %11s %11s %11s %11s\n", "modelled", "10", "77.4 for the two", "36", "38", "88", "75");
}

#define TIME(name, call)                                                             \
    do {                                                                             \
        enum { CALLS = 20000 };                                                      \
        double start = seconds_now();                                                \
        for (int index = 0; index < CALLS; index++) MUST(call);                      \
        printf("%9.0f  %s\n", 1e9 * (seconds_now() - start) / CALLS, name);          \
        MUST(cuCtxSynchronize());                                                    \
    } while (0)

static void small_calls(void) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = mark(stream), timed, spare;
    CUcontext context;
    unsigned long long id;
    int status, mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    MUST(cuEventCreate(&timed, CU_EVENT_DEFAULT));
    puts("\nNanoseconds for each call, the mean of 20000");
    TIME("cuCtxGetCurrent", cuCtxGetCurrent(&context));
    TIME("cuCtxGetId", cuCtxGetId(context, &id));
    TIME("cuCtxPushCurrent and cuCtxPopCurrent", cuCtxPushCurrent(context) || cuCtxPopCurrent(&context));
    TIME("cuStreamGetId", cuStreamGetId(stream, &id));
    TIME("cuStreamGetCtx", cuStreamGetCtx(stream, &context));
    TIME("cuStreamIsCapturing", cuStreamIsCapturing(stream, &status));
    TIME("cuStreamGetCaptureInfo", cuStreamGetCaptureInfo(stream, &status, NULL, NULL, NULL, NULL));
    TIME("cuThreadExchangeStreamCaptureMode", cuThreadExchangeStreamCaptureMode((void *)&mode));
    TIME("cuEventCreate and cuEventDestroy", cuEventCreate(&spare, CU_EVENT_DISABLE_TIMING) || cuEventDestroy(spare));
    TIME("cuEventRecord (modelled: 240)", cuEventRecord(event, stream));
    TIME("cuEventRecord on the legacy stream", cuEventRecord(event, NULL));
    TIME("cuEventRecord with timing (modelled: 2500)", cuEventRecord(timed, stream));
    TIME("cuEventQuery, complete (modelled: 1000)", cuEventQuery(event));
    TIME("cuStreamWaitEvent, complete (modelled: 250)", cuStreamWaitEvent(other, event, 0));
    spin(stream, 2 * LONG_MS);
    MUST(cuEventRecord(event, stream));
    TIME("cuEventQuery, pending", !is_pending(cuEventQuery(event)));
}

static void stalls(const char *name, CUstream stream) {
    enum { KERNEL_MS = 200 };
    struct page page = {.size = 12 * granule(), .address = reserve(12 * granule())};
    printf("\nBehind a kernel of %d ms on %s\n", KERNEL_MS, name);
    for (int step = 0; step < STEPS; step++) {
        spin(stream, KERNEL_MS);
        CUevent end = mark(stream);
        /* Time for the kernel to start. */
        for (double until = seconds_now() + 0.005; seconds_now() < until;) cuEventQuery(end);
        double microseconds = take_step(step, &page);
        const char *verdict = is_pending(cuEventQuery(end)) ? "does not stall" : "STALLS";
        printf("%9.0f us  %-11s %s\n", microseconds, step_names[step], verdict);
        MUST(cuCtxSynchronize());
    }
}

int measure_costs(void) {
    use_device(0);
    if (is_stand_in()) puts("These are the stand-in's own times on the host. They say nothing about a GPU.\n");
    by_handle_size();
    small_calls();
    stalls("a non-blocking stream", new_stream(CU_STREAM_NON_BLOCKING));
    stalls("the legacy stream", NULL);
    return 0;
}
