/* Exports, and VmmPool::Import, whose Ruby half is lib/vmmpool/import.rb. */
#include "native.h"

#include <ruby/thread.h>
#include <stdatomic.h>

struct import {
    /* Whoever takes the address out closes it, so only one of two threads does. */
    void *_Atomic address;
    size_t size;
    /* An empty import has no address. */
    atomic_bool open;
};

static void collect(void *data)
{
    struct import *import = data;
    if (import->address) rbpool_abandon_import(import->address);
    xfree(import);
}

static const rb_data_type_t import_type = {
    .wrap_struct_name = "VmmPool::Import",
    .function = {.dfree = collect},
    .flags = RUBY_TYPED_FREE_IMMEDIATELY | RUBY_TYPED_WB_PROTECTED,
};

static struct import *unwrap(VALUE self)
{
    return rb_check_typeddata(self, &import_type);
}

static VALUE import_alloc(VALUE class)
{
    return rb_data_typed_object_zalloc(class, sizeof(struct import), &import_type);
}

/* An open waits for the exporter and a close for the device, so both run without the GVL. They
 * update the object themselves, since an interrupt may raise just before or after them. */
struct call {
    struct import *import;
    pool_ipc_handle_t handle;
    int device;
    struct outcome outcome;
};

static void *run_open(void *argument)
{
    struct call *call = argument;
    void *address = NULL;
    pool_status status = rbpool.import(&address, &call->import->size, &call->handle, call->device);
    call->import->address = address;
    call->import->open = rbpool_note(&call->outcome, status);
    return NULL;
}

static void *run_close(void *argument)
{
    struct call *call = argument;
    pool_status status;
    call->import->open = false;
    status = rbpool.close_import(atomic_exchange(&call->import->address, NULL));
    /* What a forked child inherited is its parent's to close. */
    rbpool_note(&call->outcome, status == POOL_ERROR_FORKED ? POOL_SUCCESS : status);
    return NULL;
}

static VALUE import_acquire(VALUE self, VALUE handle, VALUE device)
{
    struct call call = {.import = unwrap(self), .device = NUM2INT(device)};

    StringValue(handle);
    if ((size_t)RSTRING_LEN(handle) != sizeof call.handle) {
        rb_raise(rb_eArgError, "the handle is cut short or garbled: it has %ld bytes, not %d",
                 RSTRING_LEN(handle), (int)sizeof call.handle);
    }
    if (call.import->open) rb_raise(rb_eTypeError, "already initialized import");
    memcpy(&call.handle, RSTRING_PTR(handle), sizeof call.handle);
    rbpool_free_abandoned_unless_capturing(NULL);
    rb_thread_call_without_gvl(run_open, &call, NULL, NULL);
    rbpool_check(&call.outcome);
    return self;
}

static VALUE import_close(VALUE self)
{
    struct call call = {.import = unwrap(self)};
    rb_thread_call_without_gvl(run_close, &call, NULL, NULL);
    RB_GC_GUARD(self);
    rbpool_check(&call.outcome);
    return Qnil;
}

static VALUE import_address(VALUE self)
{
    void *address = unwrap(self)->address;
    if (!unwrap(self)->open) rb_raise(rb_path2class("VmmPool::Error"), "the import is closed");
    return SIZET2NUM((size_t)address);
}

static VALUE import_size(VALUE self)
{
    return SIZET2NUM(unwrap(self)->size);
}

static VALUE import_closed_p(VALUE self)
{
    return unwrap(self)->open ? Qfalse : Qtrue;
}

static VALUE native_export(VALUE self, VALUE address)
{
    pool_ipc_handle_t handle;
    rbpool_check_status(rbpool.export((void *)rbpool_unsigned(address, "address"), &handle));
    return rb_obj_freeze(rb_str_new((const char *)handle.bytes, sizeof handle.bytes));
}

void rbpool_init_sharing(VALUE module, VALUE native)
{
    VALUE class = rb_define_class_under(module, "Import", rb_cObject);
    rb_define_alloc_func(class, import_alloc);
    rb_define_private_method(class, "acquire", import_acquire, 2);
    rb_define_method(class, "close", import_close, 0);
    rb_define_method(class, "address", import_address, 0);
    rb_define_method(class, "size", import_size, 0);
    rb_define_method(class, "closed?", import_closed_p, 0);
    rb_define_singleton_method(native, "export", native_export, 1);
}
