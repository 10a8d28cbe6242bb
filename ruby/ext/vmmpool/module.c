/* VmmPool::Native: the calls behind lib/vmmpool.rb and lib/vmmpool/heap.rb. */
#include "native.h"

#include <ruby/thread.h>

/* NUM2SIZET alone would read -1 as the largest size. */
size_t rbpool_unsigned(VALUE number, const char *name)
{
    VALUE integer = rb_to_int(number);
    if (RTEST(rb_funcall(integer, '<', 1, INT2FIX(0)))) {
        rb_raise(rb_eArgError, "negative %s: %" PRIsVALUE, name, integer);
    }
    return NUM2SIZET(integer);
}

static VALUE native_current_device(VALUE self)
{
    return INT2NUM(rbpool_current_device());
}

static VALUE stats_hash(const pool_stats_t *stats)
{
    VALUE hash = rb_hash_new();
#define X(name) rb_hash_aset(hash, ID2SYM(rb_intern(#name)), ULL2NUM(stats->name));
#include "stats_fields.h"
#undef X
    return hash;
}

static VALUE native_stats(VALUE self, VALUE device)
{
    pool_stats_t stats;
    rbpool_check_status(rbpool.stats(NUM2INT(device), &stats, sizeof stats));
    return stats_hash(&stats);
}

static VALUE native_reset_peaks(VALUE self, VALUE device)
{
    rbpool_check_status(rbpool.reset_peaks(NUM2INT(device)));
    return Qnil;
}

static VALUE native_version(VALUE self)
{
    return rb_obj_freeze(rb_usascii_str_new_cstr(rbpool.version()));
}

static VALUE native_query(VALUE self, VALUE address)
{
    void *pointer = (void *)rbpool_unsigned(address, "address");
    pool_block_info_t block;
    pool_status status = rbpool.query(pointer, &block, sizeof block);
    VALUE hash;

    if (!pointer || status == POOL_ERROR_INVALID_POINTER) return Qnil;
    rbpool_check_status(status);
    hash = rb_hash_new();
#define X(name) rb_hash_aset(hash, ID2SYM(rb_intern(#name)), ULL2NUM(block.name));
    X(id) X(address) X(requested_bytes) X(used_bytes) X(stream) X(age_ns) X(tag) X(device) X(kind)
    X(heap)
#undef X
    return hash;
}

static VALUE native_register_stream(VALUE self, VALUE stream)
{
    rbpool_check_status(rbpool.register_stream((pool_stream_t)rbpool_unsigned(stream, "stream")));
    return Qnil;
}

static VALUE native_unregister_stream(VALUE self, VALUE stream)
{
    rbpool_check_status(rbpool.unregister_stream((pool_stream_t)rbpool_unsigned(stream, "stream")));
    return Qnil;
}

/* A driver may stall while it opens pages to a peer, so this runs without the GVL. */
struct peering {
    int device, peer;
    struct outcome outcome;
};

static void *run_enable_peer(void *argument)
{
    struct peering *call = argument;
    rbpool_note(&call->outcome, rbpool.enable_peer(call->device, call->peer));
    return NULL;
}

static VALUE native_enable_peer(VALUE self, VALUE device, VALUE peer)
{
    struct peering call = {.device = NUM2INT(device), .peer = NUM2INT(peer)};
    rb_thread_call_without_gvl(run_enable_peer, &call, NULL, NULL);
    rbpool_check(&call.outcome);
    return Qnil;
}

/* A call that gives memory back. It may wait for the device, so it runs without the GVL. */
struct shrink {
    enum { TRIM, SET_LIMIT, SET_HEAP_LIMIT } operation;
    int device;
    pool_heap_t heap;
    size_t bytes;
    struct outcome outcome;
};

static void *run_shrink(void *argument)
{
    struct shrink *call = argument;
    pool_status status;
    if (call->operation == TRIM) status = rbpool.trim(call->device, call->bytes);
    else if (call->operation == SET_LIMIT) status = rbpool.set_limit(call->device, call->bytes);
    else status = rbpool.heap_set_limit(call->heap, call->bytes);
    rbpool_note(&call->outcome, status);
    return NULL;
}

static VALUE shrink(struct shrink *call)
{
    rbpool_free_abandoned();
    rb_thread_call_without_gvl(run_shrink, call, NULL, NULL);
    rbpool_check(&call->outcome);
    return Qnil;
}

static VALUE native_trim(VALUE self, VALUE device, VALUE keep)
{
    return shrink(&(struct shrink){
        .operation = TRIM, .device = NUM2INT(device), .bytes = rbpool_unsigned(keep, "size")});
}

static VALUE native_set_limit(VALUE self, VALUE device, VALUE bytes)
{
    return shrink(&(struct shrink){.operation = SET_LIMIT,
                                   .device = NUM2INT(device),
                                   .bytes = rbpool_unsigned(bytes, "limit")});
}

static VALUE native_heap_get(VALUE self, VALUE device, VALUE name)
{
    int number = NUM2INT(device);
    pool_heap_t heap;
    rbpool_check_status(rbpool.heap_get(number, StringValueCStr(name), &heap));
    return ULL2NUM(heap);
}

static VALUE native_graph_heap_create(VALUE self, VALUE device)
{
    pool_heap_t heap;
    rbpool_check_status(rbpool.graph_heap_create(NUM2INT(device), &heap));
    return ULL2NUM(heap);
}

static VALUE native_heap_stats(VALUE self, VALUE heap)
{
    pool_stats_t stats;
    rbpool_check_status(rbpool.heap_stats(NUM2ULL(heap), &stats, sizeof stats));
    return stats_hash(&stats);
}

static VALUE native_heap_set_limit(VALUE self, VALUE heap, VALUE bytes)
{
    return shrink(&(struct shrink){.operation = SET_HEAP_LIMIT,
                                   .heap = NUM2ULL(heap),
                                   .bytes = rbpool_unsigned(bytes, "limit")});
}

static VALUE native_heap_release(VALUE self, VALUE heap)
{
    rbpool_check_status(rbpool.heap_release(NUM2ULL(heap)));
    return Qnil;
}

/* A sleep or a wake, of a heap or else of a device. Both wait, so they run without the GVL. */
struct turn {
    bool wakes;
    pool_heap_t heap;
    int device;
    uint32_t flags;
    struct outcome outcome;
};

static void *run_turn(void *argument)
{
    struct turn *call = argument;
    pool_status status;
    if (call->wakes) status = call->heap ? rbpool.heap_wake(call->heap) : rbpool.wake(call->device);
    else if (call->heap) status = rbpool.heap_sleep(call->heap, call->flags);
    else status = rbpool.sleep(call->device, call->flags);
    rbpool_note(&call->outcome, status);
    return NULL;
}

/* Dropped buffers are freed only after the pool has said that memory is short: that waits for the
 * device, which would invalidate a capture that the call itself refuses to harm. */
static VALUE turn(struct turn *call)
{
    rb_thread_call_without_gvl(run_turn, call, NULL, NULL);
    if (call->outcome.status == POOL_ERROR_OUT_OF_MEMORY) {
        rb_funcall(rb_mGC, rb_intern("start"), 0);
        rbpool_free_abandoned();
        rb_thread_call_without_gvl(run_turn, call, NULL, NULL);
    }
    rbpool_check(&call->outcome);
    return Qnil;
}

static VALUE native_sleep(VALUE self, VALUE device, VALUE heap, VALUE discard, VALUE keep_buffer)
{
    uint32_t flags = (RTEST(discard) ? POOL_SLEEP_DISCARD : 0) |
                     (RTEST(keep_buffer) ? POOL_SLEEP_KEEP_BUFFER : 0);
    return turn(&(struct turn){.device = NUM2INT(device), .heap = NUM2ULL(heap), .flags = flags});
}

static VALUE native_wake(VALUE self, VALUE device, VALUE heap)
{
    return turn(&(struct turn){.wakes = true, .device = NUM2INT(device), .heap = NUM2ULL(heap)});
}

static VALUE native_snapshot(VALUE self, VALUE device)
{
    int number = NUM2INT(device);
    /* Other threads can make the text longer between two calls, hence the loop and the slack. */
    for (size_t capacity = 16384, needed = 0;; capacity = needed + needed / 4) {
        VALUE json = rb_utf8_str_new(NULL, (long)capacity);
        rbpool_check_status(rbpool.snapshot(number, RSTRING_PTR(json), capacity, &needed));
        if (needed <= capacity) return rb_str_resize(json, (long)needed - 1);
    }
}

SHARED void Init_native(void)
{
    VALUE module = rb_define_module("VmmPool");
    VALUE native = rb_define_module_under(module, "Native");

    rb_ext_ractor_safe(true);
    rbpool_init_library(module);
    rbpool_init_reclaim();
    rbpool_init_buffer(module);
    rbpool_init_sharing(module, native);
    rb_define_singleton_method(native, "version", native_version, 0);
    rb_define_singleton_method(native, "query", native_query, 1);
    rb_define_singleton_method(native, "register_stream", native_register_stream, 1);
    rb_define_singleton_method(native, "unregister_stream", native_unregister_stream, 1);
    rb_define_singleton_method(native, "enable_peer", native_enable_peer, 2);
    rb_define_singleton_method(native, "current_device", native_current_device, 0);
    rb_define_singleton_method(native, "stats", native_stats, 1);
    rb_define_singleton_method(native, "reset_peaks", native_reset_peaks, 1);
    rb_define_singleton_method(native, "trim", native_trim, 2);
    rb_define_singleton_method(native, "set_limit", native_set_limit, 2);
    rb_define_singleton_method(native, "sleep", native_sleep, 4);
    rb_define_singleton_method(native, "wake", native_wake, 2);
    rb_define_singleton_method(native, "snapshot", native_snapshot, 1);
    rb_define_singleton_method(native, "heap_get", native_heap_get, 2);
    rb_define_singleton_method(native, "graph_heap_create", native_graph_heap_create, 1);
    rb_define_singleton_method(native, "heap_stats", native_heap_stats, 1);
    rb_define_singleton_method(native, "heap_set_limit", native_heap_set_limit, 2);
    rb_define_singleton_method(native, "heap_release", native_heap_release, 1);
}
