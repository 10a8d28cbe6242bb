/* What the files of the extension share. The SHARED names also serve the cumo hook, which finds
 * them because Ruby loads extensions globally. They are private to this gem. */
#ifndef VMMPOOL_RUBY_NATIVE_H
#define VMMPOOL_RUBY_NATIVE_H

#include <ruby.h>
#include <stdbool.h>
#include <vmmpool.h>

#define SHARED __attribute__((visibility("default")))

/* library.c: the library's functions, and their failures as exceptions. */

#define POOL_FUNCTIONS(X) \
    X(sleep) X(wake) X(heap_sleep) X(heap_wake) \
    X(malloc_ex) X(free) X(free_sync) X(record_stream) X(query) X(stats) X(trim) X(set_limit) \
    X(reset_peaks) X(snapshot) X(last_error) X(heap_get) X(heap_stats) X(heap_set_limit) \
    X(heap_release) X(graph_heap_create) X(enable_peer) X(register_stream) X(unregister_stream) \
    X(version) X(export) X(import) X(close_import)

struct library {
#define X(name) __typeof__(pool_##name) *name;
    POOL_FUNCTIONS(X)
#undef X
};
SHARED extern struct library rbpool;

/* The message is copied at once: a collection, whose frees may fail, can come before the raise. */
struct outcome {
    pool_status status;
    char message[2048];
};

SHARED bool rbpool_note(struct outcome *outcome, pool_status status);
SHARED void rbpool_check(const struct outcome *outcome);
void rbpool_check_status(pool_status status);
void rbpool_init_library(VALUE module);

/* driver.c: the little that is asked of CUDA itself. None of it loads or starts the driver. */

SHARED void *rbpool_driver_function(const char *name);
int rbpool_current_device(void);
bool rbpool_is_capturing(pool_stream_t stream);

/* reclaim.c: getting back the memory of unreachable objects. */

struct request {
    void **out;
    size_t size;
    pool_stream_t stream;
    pool_options_t options;
    bool keep_gvl;
    struct outcome outcome;
};

SHARED void rbpool_allocate(struct request *request);
SHARED pool_status rbpool_free(void *address, pool_stream_t stream);
bool rbpool_is_live(void *address, uint64_t id, pool_block_info_t *info);
void rbpool_abandon(void *address, uint64_t id);
void rbpool_abandon_import(void *address);
void rbpool_free_abandoned(void);
void rbpool_free_abandoned_unless_capturing(pool_stream_t stream);
void rbpool_init_reclaim(void);

/* buffer.c, sharing.c and module.c: the Ruby classes. */

size_t rbpool_unsigned(VALUE number, const char *name);
void rbpool_init_buffer(VALUE module);
void rbpool_init_sharing(VALUE module, VALUE native);

#endif
