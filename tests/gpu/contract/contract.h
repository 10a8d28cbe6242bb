/* The pool's contract, checked with kernels that run late and then check their bytes. */
#ifndef GPU_CONTRACT_H
#define GPU_CONTRACT_H

#include "device.h"
#include "vmmpool.h"

enum modes {
    ORDINARY = 1,
    /* Streams from `stream` are registered. */
    REGISTERED = 2,
    BOTH = ORDINARY | REGISTERED,
    /* The case has a race of its own, which must be noticed. */
    CONTROL = 4
};

/* Runs with device 0 current. It passes if it returns and no word was found wrong. */
struct check {
    const char *name;
    void (*run)(void);
    int modes;
};

/* Each list ends with an empty check. */
extern const struct check order_checks[], bound_checks[], page_checks[], graph_checks[], process_checks[];
extern const struct check sharing_checks[];

#define CHECK(condition)                                                                                  \
    do {                                                                                                  \
        if (!(condition)) {                                                                               \
            finish(1, "%s:%d: not so: %s. Last pool error: %s", __FILE__, __LINE__, #condition, pool_last_error()); \
        }                                                                                                 \
    } while (0)

#define POOL(call) CHECK((call) == POOL_SUCCESS)

/* A whole number of the pool's large pages. */
#define BLOCK (48 * MIB)

/* A new non-blocking stream, registered in that mode. */
CUstream stream(void);
void drop_stream(CUstream stream);

CUdeviceptr take(size_t size, CUstream stream);
CUdeviceptr take_with(pool_options_t options, size_t size, CUstream stream);
void give(CUdeviceptr block, CUstream stream);
pool_stats_t stats(void);

/* Skips the case unless the device has the virtual memory calls. */
void need_moves(void);

/* Fills a range now and checks it much later, so that anyone who gets it too soon spoils it. */
void use_late(CUstream stream, CUdeviceptr block, size_t size);

/* Fills a range and checks it at once. */
void use_now(CUstream stream, CUdeviceptr block, size_t size);

/* Puts in the report whether late work is still running: if not, the order was never at stake. */
void note_overlap(CUstream late);

/* Called before cuInit in every case, so that a block can be freed after the driver's own exit. */
void prepare_for_exit(void);

#endif
