/* An extension that allocates as cumo does, and reads and writes the memory from the CPU.
 * Like cumo 0.5.9 it creates a context as it loads. With STREAMS it is like later versions: it
 * uses the primary context, and each thread has a current stream. */
#include "cumo.h"

#include <stdbool.h>

struct array {
    char *address;
    size_t size;
};

static _Thread_local CUstream current_stream;
static bool pool_enabled;

void check(int result)
{
    if (result) rb_raise(rb_path2class("Cumo::CUDA::RuntimeError"), "CUDA error %d", result);
}

static void collect(void *data)
{
    struct array *array = data;
    if (array->address) {
        cumo_cuda_runtime_free_no_raise(array->address);
        rb_gc_adjust_memory_usage(-(ssize_t)array->size);
    }
    xfree(array);
}

static const rb_data_type_t array_type = {
    .wrap_struct_name = "Cumo::UInt8",
    .function = {.dfree = collect},
    .flags = RUBY_TYPED_FREE_IMMEDIATELY,
};

static struct array *unwrap(VALUE self)
{
    return rb_check_typeddata(self, &array_type);
}

static VALUE array_new(VALUE class, VALUE size)
{
    VALUE self = rb_data_typed_object_zalloc(class, sizeof(struct array), &array_type);
    unwrap(self)->size = NUM2SIZET(size);
    return self;
}

static VALUE array_allocate(VALUE self)
{
    struct array *array = unwrap(self);
    array->address = cumo_cuda_runtime_malloc(array->size);
    rb_gc_adjust_memory_usage((ssize_t)array->size);
    return self;
}

static VALUE array_from_binary(VALUE class, VALUE bytes)
{
    VALUE self = array_allocate(array_new(class, LONG2NUM(RSTRING_LEN(bytes))));
    memcpy(unwrap(self)->address, RSTRING_PTR(bytes), unwrap(self)->size);
    return self;
}

static VALUE array_to_binary(VALUE self)
{
    return rb_str_new(unwrap(self)->address, (long)unwrap(self)->size);
}

static VALUE array_free(VALUE self)
{
    struct array *array = unwrap(self);
    cumo_cuda_runtime_free(array->address);
    array->address = NULL;
    rb_gc_adjust_memory_usage(-(ssize_t)array->size);
    return Qnil;
}

/* A kernel that writes the array, on the current stream. */
static VALUE array_launch(VALUE self)
{
    check(cudasim_write(current_stream, (uintptr_t)unwrap(self)->address, unwrap(self)->size));
    return self;
}

static VALUE array_address(VALUE self)
{
    return SIZET2NUM((size_t)unwrap(self)->address);
}

static VALUE cumo_own_blocks(VALUE self)
{
    return SIZET2NUM(own_blocks);
}

static VALUE pool_disable(VALUE self)
{
    bool before = pool_enabled;
    pool_enabled = false;
    return before ? Qtrue : Qfalse;
}

#ifdef STREAMS
CUstream cumo_cuda_stream(void)
{
    return current_stream;
}

static VALUE set_stream(VALUE self, VALUE handle)
{
    current_stream = (CUstream)NUM2SIZET(handle);
    return handle;
}

static VALUE synchronize_stream(VALUE self, VALUE handle)
{
    check(cuStreamSynchronize((CUstream)NUM2SIZET(handle)));
    return Qnil;
}

static VALUE destroy_stream(VALUE self, VALUE handle)
{
    check(cuStreamDestroy_v2((CUstream)NUM2SIZET(handle)));
    return Qnil;
}

static void start(VALUE cuda)
{
    VALUE runtime = rb_define_module_under(cuda, "Runtime");
    CUcontext context;
    rb_define_singleton_method(runtime, "current_stream=", set_stream, 1);
    rb_define_singleton_method(runtime, "cudaStreamSynchronize", synchronize_stream, 1);
    rb_define_singleton_method(runtime, "cudaStreamDestroy", destroy_stream, 1);
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
}
#else
static void start(VALUE cuda)
{
    CUcontext context;
    check(cuCtxCreate_v2(&context, 0, 0));
}
#endif

void Init_cumo(void)
{
    VALUE cumo = rb_define_module("Cumo");
    VALUE cuda = rb_define_module_under(cumo, "CUDA");
    VALUE base = rb_define_class_under(cumo, "NArray", rb_cObject);
    VALUE array = rb_define_class_under(cumo, "UInt8", base);
    const char *setting = getenv("CUMO_MEMORY_POOL");

    rb_ext_ractor_safe(true);
    rb_define_class_under(cuda, "RuntimeError", rb_eStandardError);
    rb_define_class_under(cuda, "OutOfMemoryError", rb_eStandardError);
    rb_define_singleton_method(cumo, "own_blocks", cumo_own_blocks, 0);
    rb_define_singleton_method(rb_define_module_under(cuda, "MemoryPool"), "disable", pool_disable, 0);
    rb_undef_alloc_func(array);
    rb_define_singleton_method(array, "new", array_new, 1);
    rb_define_singleton_method(array, "from_binary", array_from_binary, 1);
    rb_define_method(array, "allocate", array_allocate, 0);
    rb_define_method(array, "to_binary", array_to_binary, 0);
    rb_define_method(array, "free", array_free, 0);
    rb_define_method(array, "launch", array_launch, 0);
    rb_define_method(array, "address", array_address, 0);

    pool_enabled = !setting || strcmp(setting, "OFF") != 0;
    check(cuInit(0));
    start(cuda);
}
