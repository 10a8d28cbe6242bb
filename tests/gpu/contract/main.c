/* Runs each check in a process of its own. Arguments, if any, are one check's name and mode. */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "child.h"
#include "contract.h"

enum { LATE_MS = 150, WRONG_WORDS = 3 };

static const struct check *const lists[] = {order_checks, bound_checks, page_checks, graph_checks, process_checks,
                                            sharing_checks};
static bool registers;
static atomic_uint seeds;

CUstream stream(void) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    if (registers) POOL(pool_register_stream(stream));
    return stream;
}

void drop_stream(CUstream stream) {
    if (registers) POOL(pool_unregister_stream(stream));
    MUST(cuStreamDestroy(stream));
}

CUdeviceptr take(size_t size, CUstream stream) {
    CUdeviceptr block = (uintptr_t)pool_malloc(size, stream);
    CHECK(block != 0 && block % 512 == 0);
    return block;
}

CUdeviceptr take_with(pool_options_t options, size_t size, CUstream stream) {
    void *block;
    POOL(pool_malloc_ex(&block, size, stream, &options, sizeof options));
    return (uintptr_t)block;
}

void give(CUdeviceptr block, CUstream stream) { POOL(pool_free((void *)block, stream)); }

pool_stats_t stats(void) {
    pool_stats_t stats;
    POOL(pool_stats(0, &stats, sizeof stats));
    return stats;
}

void need_moves(void) {
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) finish(SKIPPED, "pages cannot move here");
}

static void use(CUstream stream, CUdeviceptr block, size_t size, double milliseconds) {
    /* Above the seeds that checks choose themselves. */
    uint32_t seed = 1000000 + ++seeds;
    fill(stream, block, size, seed);
    if (milliseconds > 0) spin(stream, milliseconds);
    verify(stream, block, size, seed);
}

void use_late(CUstream stream, CUdeviceptr block, size_t size) { use(stream, block, size, LATE_MS); }

void use_now(CUstream stream, CUdeviceptr block, size_t size) { use(stream, block, size, 0); }

void note_overlap(CUstream late) {
    puts(is_pending(cuStreamQuery(late)) ? "under pending work" : "the late work had already ended");
}

static int run_here(const struct check *check, const char *mode) {
    registers = strcmp(mode, "registered") == 0;
    use_device(0);
    check->run();
    uint32_t wrong = wrong_words();
    if (wrong) finish(WRONG_WORDS, "%u words were wrong", wrong);
    return 0;
}

/* Says whether it failed. */
static bool run_apart(const struct check *check, const char *mode) {
    char *const settings[] = {"CUDASIM_BYTES=1", "CUDASIM_DEVICES=2", "CUDASIM_LATENCY=forever", NULL};
    struct outcome outcome = run_child(check->name, mode, settings);
    bool is_noticed = outcome.status == WRONG_WORDS || strstr(outcome.line, "cudasim: race");
    bool passed = check->modes & CONTROL ? is_noticed : outcome.status == 0;
    const char *verdict = passed ? "pass" : outcome.status == SKIPPED ? "skip" : "FAIL";
    const char *end = passed || !outcome.signal ? "" : outcome.signal == SIGALRM ? "(hung) " : "(killed) ";
    printf("%s  %-46s %-11s %s%s\n", verdict, check->name, mode, end, outcome.line);
    return !passed && outcome.status != SKIPPED;
}

int main(int count, char **arguments) {
    int failures = 0;
    prepare_for_exit();
    /* In the parent too: an open driver keeps the card awake, so that each case starts quickly. */
    MUST(cuInit(0));
    for (size_t list = 0; list < COUNT(lists); list++) {
        for (const struct check *check = lists[list]; check->name; check++) {
            if (count == 3 && strcmp(arguments[1], check->name) == 0) return run_here(check, arguments[2]);
            if (count == 1 && check->modes & ORDINARY) failures += run_apart(check, "ordinary");
            if (count == 1 && check->modes & REGISTERED) failures += run_apart(check, "registered");
        }
    }
    if (count != 1) finish(2, "usage: contract [CHECK ordinary|registered]");
    return failures != 0;
}
