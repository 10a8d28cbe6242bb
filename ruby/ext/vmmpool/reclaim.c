/* Gets back the memory of unreachable objects.
 *
 * The pool's out-of-memory callback is left to the application: there is one for the process, and
 * a collection may longjmp. Here the collection happens between two calls of the pool. */
#include "native.h"

#include <pthread.h>
#include <ruby/thread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_COLLECTIONS = 16 };

/* A block whose buffer was collected, but which cannot be freed in stream order; or a collected
 * import, whose close waits for the device. */
struct abandoned {
    void *address;
    bool is_import;
    uint64_t id;
    struct abandoned *next;
};

/* A lock-free stack, so that the collector never waits for a thread that waits for the device. */
static struct abandoned *_Atomic abandoned;
/* Held while blocks taken off the stack are freed, so that others can wait for that memory. */
static pthread_mutex_t freeing = PTHREAD_MUTEX_INITIALIZER;
static atomic_ulong frees;

/* What a forked child inherited is its parent's to free. */
static pool_status count_free(pool_status status)
{
    if (status == POOL_SUCCESS) frees++;
    return status == POOL_ERROR_FORKED ? POOL_SUCCESS : status;
}

pool_status rbpool_free(void *address, pool_stream_t stream)
{
    return count_free(rbpool.free(address, stream));
}

static void push(struct abandoned *block)
{
    block->next = abandoned;
    while (!atomic_compare_exchange_weak(&abandoned, &block->next, block)) {}
}

/* A device reset takes its blocks with it, and their addresses may be given out again.
 * An id of 0 matches any block. */
bool rbpool_is_live(void *address, uint64_t id, pool_block_info_t *info)
{
    return address && rbpool.query(address, info, sizeof *info) == POOL_SUCCESS &&
           (id == 0 || id == info->id);
}

/* Safe inside the collector. */
static void abandon(struct abandoned what)
{
    struct abandoned *block = malloc(sizeof *block);
    if (!block) return;
    *block = what;
    push(block);
}

void rbpool_abandon(void *address, uint64_t id)
{
    abandon((struct abandoned){.address = address, .id = id});
}

void rbpool_abandon_import(void *address)
{
    abandon((struct abandoned){.address = address, .is_import = true});
}

/* All blocks of a batch were abandoned before its first wait, so one wait serves a whole device. */
static bool free_finished(const struct abandoned *block, int *finished_device)
{
    pool_block_info_t info;
    pool_status status;

    if (block->is_import) {
        /* An import is closed even by a call that fails. */
        count_free(rbpool.close_import(block->address));
        return true;
    }
    if (!rbpool_is_live(block->address, block->id, &info)) return true;
    status = info.device == *finished_device ? rbpool_free(block->address, NULL)
                                             : count_free(rbpool.free_sync(block->address));
    if (status == POOL_SUCCESS) *finished_device = info.device;
    return status == POOL_SUCCESS;
}

static void *free_abandoned(void *unused)
{
    int finished_device = -1;
    pthread_mutex_lock(&freeing);
    for (struct abandoned *block = atomic_exchange(&abandoned, NULL), *next; block; block = next) {
        next = block->next;
        if (free_finished(block, &finished_device)) free(block);
        else push(block);
    }
    pthread_mutex_unlock(&freeing);
    return NULL;
}

/* Waits for the device if there is anything to free. Other threads run meanwhile. */
void rbpool_free_abandoned(void)
{
    rb_thread_call_without_gvl(free_abandoned, NULL, NULL, NULL);
}

/* Waiting for the device would invalidate a capture. */
void rbpool_free_abandoned_unless_capturing(pool_stream_t stream)
{
    if (abandoned && !rbpool_is_capturing(stream)) rbpool_free_abandoned();
}

static void *attempt(void *argument)
{
    struct request *request = argument;
    rbpool_note(&request->outcome, rbpool.malloc_ex(request->out, request->size, request->stream,
                                                    &request->options, sizeof request->options));
    return NULL;
}

static bool runs_out(struct request *request)
{
    if (request->keep_gvl) attempt(request);
    else rb_thread_call_without_gvl(attempt, request, NULL, NULL);
    return request->outcome.status == POOL_ERROR_OUT_OF_MEMORY;
}

/* Allocates into *request->out, and leaves a failure in request->outcome. Without keep_gvl an
 * interrupt may raise after *out is set, so it must belong to an object that frees it. */
void rbpool_allocate(struct request *request)
{
    unsigned long frees_seen = frees;

    if (!request->keep_gvl) rbpool_free_abandoned_unless_capturing(request->stream);
    /* Other threads may take what a collection freed, so go on while blocks keep being freed. */
    for (int round = 0; runs_out(request) && round < MAX_COLLECTIONS; round++) {
        if (round > 0 && frees == frees_seen && !abandoned) return;
        frees_seen = frees;
        rb_funcall(rb_mGC, rb_intern("start"), 0);
        if (!rbpool_is_capturing(request->stream)) rbpool_free_abandoned();
    }
}

static void reset_in_child(void)
{
    abandoned = NULL;
    pthread_mutex_init(&freeing, NULL);
}

void rbpool_init_reclaim(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}
