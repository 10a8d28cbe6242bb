/* Questions for a driver. Each runs in a process of its own, with device 0 current. */
#ifndef GPU_CONFORMANCE_H
#define GPU_CONFORMANCE_H

#include "device.h"

enum standing {
    /* Documented or reported, and relied on. A driver that answers otherwise fails the check. */
    RULE,
    /* Not known, or not relied on: the stand-in takes the harsher side, and any answer passes. */
    OPEN
};

struct question {
    enum standing standing;
    const char *text;
    /* What the stand-in must say. A remark in brackets after an answer is not compared. */
    const char *expected;
    /* Answers through `answer`, and does not return. */
    void (*ask)(int variant);
    int variant;
};

/* Each list ends with an empty question. */
extern const struct question memory_questions[], stream_questions[], capture_questions[], process_questions[];
extern const struct question sharing_questions[], sleep_questions[];

#define answer(...) finish(0, __VA_ARGS__)

/* Answers "accepted" or "refused". */
_Noreturn void answer_call(CUresult result);
_Noreturn void answer_whether(bool yes);

/* Long enough that a few driver calls made meanwhile still find the kernel running. */
enum { LONG_MS = 300 };

/* Steps of the virtual memory calls on device 0 that must succeed. Sizes are in bytes. */
size_t granule(void);
CUmemAllocationProp device_memory(void);
CUdeviceptr reserve(size_t size);
CUmemGenericAllocationHandle create(size_t size);
CUdeviceptr usable_mapping(CUmemGenericAllocationHandle handle, size_t size);
CUresult grant(CUdeviceptr address, size_t size, int device);

/* Runs a kernel over the range, and answers "works", "wrong bytes" or "faults". */
_Noreturn void answer_use(CUdeviceptr address, size_t size);

/* A question: makes every call of one transfer, synchronous and not, across the boundaries of pages. */
enum transfer { MEMSET, DEVICE_TO_DEVICE, HOST_TO_DEVICE, DEVICE_TO_HOST };
void across_pages(int transfer);

/* The second process of a question about sharing. */
_Noreturn void play_peer(int part);

/* Called before cuInit in every case, so that a question can be asked at exit. */
void prepare_for_exit(void);

/* Makes device 0 current, and says so if the figures that follow are the stand-in's. */
void begin_measuring(void);

/* The smallest time that at least that share of them does not exceed. It sorts them. */
double percentile(double *times, size_t count, int percent);

int measure_costs(void);
int measure_bandwidth(void);

#endif
