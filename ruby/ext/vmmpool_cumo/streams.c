/* The live streams that cumo has allocated on.
 *
 * An array can outlive its stream, and CUDA reuses handles at once. So a block is tagged with its
 * stream's number, which is never reused, and is freed on that stream only while it is listed. */
#include "hook.h"

#include <pthread.h>
#include <stdlib.h>

struct stream {
    pool_stream_t handle;
    uint64_t number;
    struct stream *next;
};

/* Nothing that can start a collection runs under it: the collector takes it too. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stream *streams;
static uint64_t last_number;

/* The link to a stream's entry, or the list's last link. */
static struct stream **find(pool_stream_t handle)
{
    struct stream **link = &streams;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

/* The default stream is number 0. */
uint64_t stream_number(pool_stream_t handle)
{
    struct stream **link;
    uint64_t number;

    if (!handle) return 0;
    pthread_mutex_lock(&lock);
    link = find(handle);
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (struct stream){.handle = handle, .number = ++last_number};
    }
    number = *link ? (*link)->number : 0;
    pthread_mutex_unlock(&lock);
    if (!number) rb_memerror();
    return number;
}

/* cumo does not say where an array was used. The freeing thread's stream is the likely place. */
static pool_status free_after(void *address, pool_stream_t own, pool_stream_t current)
{
    pool_status status = current == own ? POOL_SUCCESS : rbpool.record_stream(address, current);
    return status == POOL_SUCCESS ? rbpool_free(address, own) : status;
}

pool_status free_in_order(void *address, uint64_t number, pool_stream_t current)
{
    struct stream *own;
    pool_status status;

    if (!number) return free_after(address, NULL, current);
    pthread_mutex_lock(&lock);
    for (own = streams; own && own->number != number; own = own->next) {}
    status = free_after(address, own ? own->handle : NULL, current);
    pthread_mutex_unlock(&lock);
    return status;
}

/* The stream's work must have finished: its blocks are the default stream's from now on. */
static VALUE hook_forget_stream(VALUE self, VALUE handle)
{
    pool_stream_t stream = (pool_stream_t)NUM2SIZET(handle);
    struct stream **link, *entry;

    pthread_mutex_lock(&lock);
    link = find(stream);
    entry = *link;
    if (entry) *link = entry->next;
    pthread_mutex_unlock(&lock);
    free(entry);
    return Qnil;
}

static void reset_in_child(void)
{
    streams = NULL;
    pthread_mutex_init(&lock, NULL);
}

void init_streams(VALUE hook)
{
    pthread_atfork(NULL, NULL, reset_in_child);
    rb_define_singleton_method(hook, "forget_stream", hook_forget_stream, 1);
}
