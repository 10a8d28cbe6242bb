/* VmmPool::Native: the calls behind the module functions of lib/vmmpool.rb. */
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

static VALUE native_stats(VALUE self, VALUE device)
{
    pool_stats_t stats;
    VALUE hash = rb_hash_new();
    rbpool_check_status(rbpool.stats(NUM2INT(device), &stats, sizeof stats));
#define X(name) rb_hash_aset(hash, ID2SYM(rb_intern(#name)), ULL2NUM(stats.name));
#include "stats_fields.h"
#undef X
    return hash;
}

static VALUE native_reset_peaks(VALUE self, VALUE device)
{
    rbpool_check_status(rbpool.reset_peaks(NUM2INT(device)));
    return Qnil;
}

/* pool_trim or pool_set_limit. Either may wait for the device. */
struct shrink {
    pool_status (*function)(int, size_t);
    int device;
    size_t bytes;
    struct outcome outcome;
};

static void *run_shrink(void *argument)
{
    struct shrink *call = argument;
    rbpool_note(&call->outcome, call->function(call->device, call->bytes));
    return NULL;
}

static VALUE shrink(pool_status (*function)(int, size_t), VALUE device, size_t bytes)
{
    struct shrink call = {.function = function, .device = NUM2INT(device), .bytes = bytes};
    rbpool_free_abandoned();
    rb_thread_call_without_gvl(run_shrink, &call, NULL, NULL);
    rbpool_check(&call.outcome);
    return Qnil;
}

static VALUE native_trim(VALUE self, VALUE device, VALUE keep)
{
    return shrink(rbpool.trim, device, rbpool_unsigned(keep, "size"));
}

static VALUE native_set_limit(VALUE self, VALUE device, VALUE bytes)
{
    return shrink(rbpool.set_limit, device, rbpool_unsigned(bytes, "limit"));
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
    rb_define_singleton_method(native, "current_device", native_current_device, 0);
    rb_define_singleton_method(native, "stats", native_stats, 1);
    rb_define_singleton_method(native, "reset_peaks", native_reset_peaks, 1);
    rb_define_singleton_method(native, "trim", native_trim, 2);
    rb_define_singleton_method(native, "set_limit", native_set_limit, 2);
    rb_define_singleton_method(native, "snapshot", native_snapshot, 1);
}
