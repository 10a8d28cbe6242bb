/* What the driver's calls cost, and which of them stall behind a running kernel. */
#include <stdio.h>
#include <stdlib.h>

#include "conformance.h"
#include "cudasim.h"

#pragma weak cuCtxRecordEvent
#pragma weak cudasim_counts

enum step { CREATE, MAP, GRANT, UNMAP, RELEASE, ALLOCATE, FREE, STEPS };

static const char *const step_names[STEPS] = {"create", "map", "set access", "unmap", "release", "cuMemAlloc", "cuMemFree"};

/* The cost model of docs/stand-in.md, in microseconds. Its figure for a map includes the access. */
static double modelled(enum step step, size_t size) {
    static const struct {
        double fixed, per_mib;
    } model[STEPS] = {[CREATE] = {10, 0},     [MAP] = {77, 0.036},    [UNMAP] = {36, 0},
                      [RELEASE] = {38, 0.37}, [ALLOCATE] = {88, 0.1}, [FREE] = {75, 0.37}};
    return model[step].fixed + model[step].per_mib * (double)size / MIB;
}

/* What the stand-in has charged so far. A GPU's driver charges nothing. */
static double charged(void) {
    cudasim_counts_t counts = {0};
    if (is_stand_in()) cudasim_counts(-1, &counts);
    return counts.modelled_memory_us;
}

struct page {
    size_t size;
    CUdeviceptr address, plain;
    CUmemGenericAllocationHandle handle;
};

/* Gives the microseconds that it took. */
static double take_step(enum step step, struct page *page) {
    double before = charged(), start = seconds_now();
    switch (step) {
    case CREATE: page->handle = create(page->size); break;
    case MAP: MUST(cuMemMap(page->address, page->size, 0, page->handle, 0)); break;
    case GRANT: MUST(grant(page->address, page->size, 0)); break;
    case UNMAP: MUST(cuMemUnmap(page->address, page->size)); break;
    case RELEASE: MUST(cuMemRelease(page->handle)); break;
    case ALLOCATE: MUST(cuMemAlloc(&page->plain, page->size)); break;
    default: MUST(cuMemFree(page->plain));
    }
    double microseconds = 1e6 * (seconds_now() - start), error = charged() - before - modelled(step, page->size);
    if (is_stand_in() && (error < -0.001 || error > 0.001)) finish(1, "The stand-in has another cost for %s", step_names[step]);
    return microseconds;
}

static int ascending(const void *left, const void *right) {
    double one = *(const double *)left, other = *(const double *)right;
    return (one > other) - (one < other);
}

/* A row stops short of its samples after this long, so that a slow driver leaves time for the other rows. */
enum { MOST_SAMPLES = 100, SECONDS_FOR_A_ROW = 1 };

static const struct {
    const char *name;
    int percent;
} ranks[] = {{"median", 50}, {"p90", 90}, {"max", 100}};

double percentile(double *times, size_t count, int percent) {
    qsort(times, count, sizeof *times, ascending);
    return times[(count * percent + 99) / 100 - 1];
}

/* Takes each step on a batch of handles in turn. A batch holds at most half of the free memory. */
static void time_handles(size_t size) {
    enum { MOST_AT_ONCE = 25 };
    struct page pages[MOST_AT_ONCE];
    double times[STEPS][MOST_SAMPLES], until = seconds_now() + SECONDS_FOR_A_ROW;
    size_t free_bytes, total, count = 0;
    MUST(cuMemGetInfo(&free_bytes, &total));
    size_t fitting = free_bytes / 2 / size, batch = fitting < MOST_AT_ONCE ? fitting : MOST_AT_ONCE;
    if (batch == 0) {
        printf("%6zu  not timed: it is over half of the free memory\n", size / MIB);
        return;
    }
    CUdeviceptr base = reserve(batch * size);
    for (size_t index = 0; index < batch; index++) pages[index] = (struct page){.size = size, .address = base + index * size};
    do {
        for (int step = 0; step < STEPS; step++) {
            for (size_t index = 0; index < batch; index++) times[step][count + index] = take_step(step, &pages[index]);
        }
        count += batch;
    } while (count + batch <= MOST_SAMPLES && seconds_now() < until);
    MUST(cuMemAddressFree(base, batch * size));

    for (size_t rank = 0; rank < COUNT(ranks); rank++) {
        if (rank == 0) printf("%6zu %8zu %8s", size / MIB, count, ranks[rank].name);
        else printf("%24s", ranks[rank].name);
        for (int step = 0; step < STEPS; step++) printf(" %11.1f", percentile(times[step], count, ranks[rank].percent));
        putchar('\n');
    }
    printf("%24s", "modelled");
    for (int step = 0; step < STEPS; step++) {
        if (step == GRANT) printf(" %11s", "in map");
        else printf(" %11.1f", modelled(step, size));
    }
    putchar('\n');
}

static void by_handle_size(void) {
    static const size_t mebibytes[] = {2, 8, 32, 64, 128, 256, 1024};
    printf("Microseconds for each handle\n%6s %8s %8s", "MiB", "handles", "");
    for (int step = 0; step < STEPS; step++) printf(" %11s", step_names[step]);
    putchar('\n');
    for (size_t row = 0; row < COUNT(mebibytes); row++) time_handles((mebibytes[row] * MIB + granule() - 1) / granule() * granule());
}

enum device_call { MEMORY_INFO, RECORD_CONTEXT, RECORD_AND_WAIT, SYNC_CONTEXT };
enum load { IDLE, BUSY };

static const char *const device_call_names[] = {
    "cuMemGetInfo", "cuCtxRecordEvent", "cuCtxRecordEvent and cuEventSynchronize", "cuCtxSynchronize"};

/* Gives each stream new work behind one kernel, which lasts well beyond their launches. */
static void occupy(const CUstream *streams, size_t count) {
    spin(streams[0], 2 + 0.05 * (double)count);
    CUevent gate = mark(streams[0]);
    for (size_t index = 1; index < count; index++) {
        MUST(cuStreamWaitEvent(streams[index], gate, 0));
        spin(streams[index], 0);
    }
    MUST(cuEventDestroy(gate));
}

static void time_device_call(enum device_call call, enum load load, const CUstream *streams, size_t stream_count) {
    bool records = call == RECORD_CONTEXT || call == RECORD_AND_WAIT;
    if (records && !cuCtxRecordEvent) return;
    double times[MOST_SAMPLES], until = seconds_now() + SECONDS_FOR_A_ROW;
    size_t count = 0, free_bytes, total;
    CUevent fence = mark(streams[0]);
    CUcontext context;
    MUST(cuCtxGetCurrent(&context));
    do {
        MUST(cuCtxSynchronize());
        if (load == BUSY) occupy(streams, stream_count);
        double start = seconds_now();
        if (records) MUST(cuCtxRecordEvent(context, fence));
        if (call == RECORD_AND_WAIT) MUST(cuEventSynchronize(fence));
        if (call == SYNC_CONTEXT) MUST(cuCtxSynchronize());
        if (call == MEMORY_INFO) MUST(cuMemGetInfo(&free_bytes, &total));
        times[count++] = 1e6 * (seconds_now() - start);
    } while (count < MOST_SAMPLES && seconds_now() < until);
    MUST(cuEventDestroy(fence));

    printf("%8zu %s %6zu", stream_count, load == BUSY ? "busy" : "idle", count);
    for (size_t rank = 0; rank < COUNT(ranks); rank++) printf(" %9.1f", percentile(times, count, ranks[rank].percent));
    printf("  %s\n", device_call_names[call]);
}

/* No other stream may have been created yet, since the cost of a fence may grow with their number. */
static void by_stream_count(void) {
    enum { MOST_STREAMS = 128 };
    static const size_t counts[] = {1, MOST_STREAMS};
    CUstream streams[MOST_STREAMS];
    size_t count = 0;
    printf("\nMicroseconds for each call on the whole device\n%8s %11s", "streams", "calls");
    for (size_t rank = 0; rank < COUNT(ranks); rank++) printf(" %9s", ranks[rank].name);
    putchar('\n');
    for (size_t row = 0; row < COUNT(counts); row++) {
        while (count < counts[row]) streams[count++] = new_stream(CU_STREAM_NON_BLOCKING);
        /* An idle stream is one whose work has ended, not one that never had any. */
        occupy(streams, count);
        for (int call = MEMORY_INFO; call <= SYNC_CONTEXT; call++) time_device_call(call, IDLE, streams, count);
        time_device_call(MEMORY_INFO, BUSY, streams, count);
        time_device_call(RECORD_CONTEXT, BUSY, streams, count);
    }
    if (!cuCtxRecordEvent) puts("cuCtxRecordEvent is not timed: it needs CUDA 12.5");
    MUST(cuCtxSynchronize());
    while (count) MUST(cuStreamDestroy(streams[--count]));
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

void begin_measuring(void) {
    /* What has been measured stays in the report if the check is killed. */
    setlinebuf(stdout);
    use_device(0);
    if (is_stand_in()) puts("These are the stand-in's own times on the host. They say nothing about a GPU.\n");
}

int measure_costs(void) {
    begin_measuring();
    by_handle_size();
    by_stream_count();
    small_calls();
    stalls("a non-blocking stream", new_stream(CU_STREAM_NON_BLOCKING));
    stalls("the legacy stream", NULL);
    return 0;
}
