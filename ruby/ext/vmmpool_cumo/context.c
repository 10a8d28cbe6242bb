/* cumo 0.5.9 creates a context of its own as it loads, and the pool serves only primary ones. */
#include "hook.h"

typedef struct CUctx_st *context_t;

static void *driver(const char *name)
{
    void *function = rbpool_driver_function(name);
    if (!function) rb_raise(rb_path2class("VmmPool::Error"), "the CUDA driver has no %s", name);
    return function;
}

#define CALL(name, parameters, ...) check(#name, ((int (*) parameters)driver(#name))(__VA_ARGS__))

static void check(const char *name, int result)
{
    if (result == 0) return;
    rb_raise(rb_path2class("VmmPool::Error"),
             "cannot move cumo to the primary context: %s failed with CUDA error %d", name, result);
}

static context_t current_context(void)
{
    int (*get_current)(context_t *) = rbpool_driver_function("cuCtxGetCurrent");
    context_t context;
    return get_current && get_current(&context) == 0 ? context : NULL;
}

static VALUE hook_current_context(VALUE self)
{
    return SIZET2NUM((size_t)current_context());
}

/* For a context that cumo has just made current. If it is cumo's own, it is still empty and cumo
 * kept no handle to it, so it is destroyed: a context takes device memory. */
static VALUE hook_use_primary_context(VALUE self)
{
    context_t own = current_context(), primary;
    int device;

    CALL(cuCtxGetDevice, (int *), &device);
    CALL(cuDevicePrimaryCtxRetain, (context_t *, int), &primary, device);
    if (own == primary) return Qnil;
    CALL(cuCtxDestroy_v2, (context_t), own);
    CALL(cuCtxSetCurrent, (context_t), primary);
    return Qnil;
}

void init_context(VALUE hook)
{
    rb_define_singleton_method(hook, "current_context", hook_current_context, 0);
    rb_define_singleton_method(hook, "use_primary_context", hook_use_primary_context, 0);
}
