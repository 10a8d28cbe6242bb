/* VmmPool::Buffer: one block, owned by a Ruby object. Its Ruby half is lib/vmmpool/buffer.rb. */
#include "native.h"

struct buffer {
    void *address;
    /* 0 if an interrupt cut the allocation short. */
    uint64_t id;
    size_t size;
    /* What the collector has been told of. */
    size_t counted;
    pool_stream_t stream;
    int device;
    bool live;
    /* Whether it was used on a stream that the pool has not been told of. */
    bool used_elsewhere;
};

static bool is_legacy(pool_stream_t stream)
{
    return (uintptr_t)stream <= 1;
}

static void collect(void *data)
{
    struct buffer *buffer = data;
    pool_block_info_t info;
    /* Any other stream may have been destroyed by now, or mean something else on this thread. */
    bool is_ordered = is_legacy(buffer->stream) && !buffer->used_elsewhere;

    if (rbpool_is_live(buffer->address, buffer->id, &info) &&
        (!is_ordered || rbpool_free(buffer->address, NULL) != POOL_SUCCESS)) {
        rbpool_abandon(buffer->address, info.id);
    }
    rb_gc_adjust_memory_usage(-(ssize_t)buffer->counted);
    xfree(buffer);
}

static size_t memsize(const void *data)
{
    const struct buffer *buffer = data;
    return sizeof *buffer + buffer->counted;
}

static const rb_data_type_t buffer_type = {
    .wrap_struct_name = "VmmPool::Buffer",
    .function = {.dfree = collect, .dsize = memsize},
    .flags = RUBY_TYPED_FREE_IMMEDIATELY | RUBY_TYPED_WB_PROTECTED,
};

static struct buffer *unwrap(VALUE self)
{
    return rb_check_typeddata(self, &buffer_type);
}

static pool_stream_t to_stream(VALUE handle)
{
    return (pool_stream_t)rbpool_unsigned(handle, "stream");
}

/* The xmalloc in here is also where Ruby acts on the device bytes that it was told of. */
static VALUE buffer_alloc(VALUE class)
{
    return rb_data_typed_object_zalloc(class, sizeof(struct buffer), &buffer_type);
}

static VALUE buffer_acquire(VALUE self, VALUE size, VALUE stream, VALUE kind, VALUE device,
                            VALUE heap)
{
    struct buffer *buffer = unwrap(self);
    pool_block_info_t info;
    struct request request = {
        .out = &buffer->address,
        .size = rbpool_unsigned(size, "size"),
        .stream = to_stream(stream),
        .options = {.kind = NUM2UINT(kind),
                    .flags = NIL_P(device) ? 0 : POOL_FLAG_DEVICE,
                    .device = NIL_P(device) ? 0 : NUM2INT(device),
                    .heap = NUM2ULL(heap)},
    };

    if (buffer->live || buffer->address) rb_raise(rb_eTypeError, "already initialized buffer");
    buffer->stream = request.stream;
    buffer->device = -1;
    rbpool_allocate(&request);
    rbpool_check(&request.outcome);

    buffer->live = true;
    buffer->size = buffer->counted = request.size;
    rb_gc_adjust_memory_usage((ssize_t)buffer->counted);
    if (rbpool_is_live(buffer->address, 0, &info)) {
        buffer->id = info.id;
        buffer->device = info.device;
    }
    return self;
}

/* pool_free does not wait, so this keeps the GVL, which makes it atomic between threads. */
static VALUE buffer_release(VALUE self, VALUE handle)
{
    struct buffer *buffer = unwrap(self);
    pool_stream_t stream = to_stream(handle);
    pool_block_info_t info;

    if (rbpool_is_live(buffer->address, buffer->id, &info)) {
        pool_status status = rbpool_free(buffer->address, stream);
        /* This call may be the one that notices a reset. After other failures the block is live. */
        if (status != POOL_ERROR_INVALID_POINTER) rbpool_check_status(status);
    }
    rb_gc_adjust_memory_usage(-(ssize_t)buffer->counted);
    buffer->counted = 0;
    buffer->address = NULL;
    buffer->live = false;
    return Qnil;
}

static VALUE buffer_record(VALUE self, VALUE handle)
{
    struct buffer *buffer = unwrap(self);
    pool_stream_t stream = to_stream(handle);
    pool_block_info_t info;

    if (rbpool_is_live(buffer->address, buffer->id, &info)) {
        rbpool_check_status(rbpool.record_stream(buffer->address, stream));
    }
    return Qnil;
}

/* Returns the handle as an Integer. */
static VALUE buffer_note_use(VALUE self, VALUE handle)
{
    pool_stream_t stream = to_stream(handle);
    if (!unwrap(self)->live) rb_raise(rb_path2class("VmmPool::Error"), "the buffer has been freed");
    unwrap(self)->used_elsewhere = true;
    return SIZET2NUM((size_t)stream);
}

static VALUE buffer_address(VALUE self)
{
    struct buffer *buffer = unwrap(self);
    if (!buffer->live) rb_raise(rb_path2class("VmmPool::Error"), "the buffer has been freed");
    return SIZET2NUM((size_t)buffer->address);
}

static VALUE buffer_size(VALUE self)
{
    return SIZET2NUM(unwrap(self)->size);
}

static VALUE buffer_stream(VALUE self)
{
    return SIZET2NUM((size_t)unwrap(self)->stream);
}

static VALUE buffer_device(VALUE self)
{
    int device = unwrap(self)->device;
    return device < 0 ? Qnil : INT2NUM(device);
}

static VALUE buffer_freed_p(VALUE self)
{
    return unwrap(self)->live ? Qfalse : Qtrue;
}

void rbpool_init_buffer(VALUE module)
{
    VALUE class = rb_define_class_under(module, "Buffer", rb_cObject);
    rb_define_alloc_func(class, buffer_alloc);
    rb_define_private_method(class, "acquire", buffer_acquire, 5);
    rb_define_private_method(class, "release", buffer_release, 1);
    rb_define_private_method(class, "record", buffer_record, 1);
    rb_define_private_method(class, "note_use", buffer_note_use, 1);
    rb_define_method(class, "address", buffer_address, 0);
    rb_define_method(class, "size", buffer_size, 0);
    rb_define_method(class, "stream", buffer_stream, 0);
    rb_define_method(class, "device", buffer_device, 0);
    rb_define_method(class, "freed?", buffer_freed_p, 0);
}
