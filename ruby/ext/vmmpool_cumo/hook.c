/* cumo's three allocation functions, on managed blocks.
 *
 * Ruby loads extensions globally, so when this one is loaded first the dynamic linker binds cumo's
 * calls to it. What is not the pool's goes on to cumo's own functions, which is what makes it safe
 * to switch while pointers are live. */
#include "hook.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

/* Ractors call in parallel. */
static atomic_bool enabled;
static _Thread_local bool probing;
/* Only in versions of cumo that have streams. */
static pool_stream_t (*cumo_stream)(void);

/* cumo's own definition of a name, or NULL. */
static void *original(const char *name)
{
    static void *_Atomic cumo;
    Dl_info file;
    if (!cumo && dladdr(dlsym(RTLD_DEFAULT, "Init_cumo"), &file)) {
        cumo = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    }
    return cumo ? dlsym(cumo, name) : NULL;
}

static pool_stream_t current_stream(void)
{
    return cumo_stream ? cumo_stream() : NULL;
}

static void raise_as_cumo(const struct outcome *outcome)
{
    if (outcome->status == POOL_SUCCESS) return;
    rb_raise(rb_path2class(outcome->status == POOL_ERROR_OUT_OF_MEMORY
                               ? "Cumo::CUDA::OutOfMemoryError"
                               : "Cumo::CUDA::RuntimeError"),
             "%s", outcome->message);
}

/* cumo tells the collector of these bytes itself. It also counts on the GVL to keep other threads
 * off a half-made array, so the GVL is kept. */
SHARED char *cumo_cuda_runtime_malloc(size_t size)
{
    void *address = NULL;
    struct request request;

    if (probing) rb_throw("vmmpool_reached", Qtrue);
    if (!enabled) return ((char *(*)(size_t))original(__func__))(size);

    request.out = &address;
    request.size = size;
    request.stream = current_stream();
    request.options = (pool_options_t){.kind = POOL_KIND_MANAGED,
                                       .flags = POOL_FLAG_STREAM_BOUND};
    request.keep_gvl = true;
    rbpool_allocate(&request);
    raise_as_cumo(&request.outcome);
    return address;
}

/* cumo does not say where an array was used. The freeing thread's stream is a likely place, and
 * the array's own stream must not have the block again before that one has finished. */
static pool_status free_after_current(void *address, pool_stream_t own)
{
    pool_stream_t current = current_stream();
    pool_status status = current == own ? POOL_SUCCESS : rbpool.record_stream(address, current);
    return status == POOL_SUCCESS ? rbpool_free(address, NULL) : status;
}

/* `function` is the one of cumo's that gets a pointer which is not the pool's. */
static bool release(char *address, const char *function, struct outcome *outcome)
{
    pool_block_info_t block;
    pool_status status = rbpool.query(address, &block, sizeof block);

    if (!address || status == POOL_ERROR_FORKED) return true;
    if (status == POOL_ERROR_INVALID_POINTER) {
        ((void (*)(char *))original(function))(address);
        return true;
    }
    if (status == POOL_SUCCESS) status = free_after_current(address, (pool_stream_t)block.stream);
    return rbpool_note(outcome, status);
}

SHARED void cumo_cuda_runtime_free(char *address)
{
    struct outcome outcome;
    if (!release(address, __func__, &outcome)) raise_as_cumo(&outcome);
}

/* Called by the collector. */
SHARED void cumo_cuda_runtime_free_no_raise(char *address)
{
    struct outcome outcome;
    if (!release(address, __func__, &outcome)) {
        fprintf(stderr, "vmmpool: failed to free device memory: %s\n", outcome.message);
    }
}

static VALUE stop_probing(VALUE unused)
{
    probing = false;
    return Qnil;
}

/* While the block runs, an allocation that arrives here throws :vmmpool_reached. */
static VALUE hook_probe(VALUE self)
{
    probing = true;
    return rb_ensure(rb_yield, Qnil, stop_probing, Qnil);
}

static VALUE hook_find_streams(VALUE self)
{
    cumo_stream = original("cumo_cuda_stream");
    return Qnil;
}

/* Returns the state before. */
static VALUE hook_switch(VALUE self, VALUE on)
{
    return atomic_exchange(&enabled, RTEST(on)) ? Qtrue : Qfalse;
}

static VALUE hook_enabled_p(VALUE self)
{
    return enabled ? Qtrue : Qfalse;
}

SHARED void Init_cumo_hook(void)
{
    VALUE hook = rb_define_module_under(rb_define_module("VmmPool"), "CumoHook");

    rb_ext_ractor_safe(true);
    rb_define_singleton_method(hook, "probe", hook_probe, 0);
    rb_define_singleton_method(hook, "find_streams", hook_find_streams, 0);
    rb_define_singleton_method(hook, "switch", hook_switch, 1);
    rb_define_singleton_method(hook, "enabled?", hook_enabled_p, 0);
    init_context(hook);
}
