/* Loads the library, and turns its failures into exceptions. */
#include "native.h"

#include <dlfcn.h>
#include <stdio.h>

#define SONAME "libvmmpool.so.1"

struct library rbpool;
static VALUE error_class, out_of_memory_class;

/* Returns whether the call succeeded. Needs no GVL. */
bool rbpool_note(struct outcome *outcome, pool_status status)
{
    outcome->status = status;
    if (status == POOL_SUCCESS) return true;
    snprintf(outcome->message, sizeof outcome->message, "%s", rbpool.last_error());
    return false;
}

void rbpool_check(const struct outcome *outcome)
{
    VALUE class = error_class, error;
    if (outcome->status == POOL_SUCCESS) return;
    if (outcome->status == POOL_ERROR_OUT_OF_MEMORY) class = out_of_memory_class;
    if (outcome->status == POOL_ERROR_INVALID_ARGUMENT) class = rb_eArgError;
    error = rb_exc_new_str(class, rb_utf8_str_new_cstr(outcome->message));
    rb_iv_set(error, "@status", INT2NUM(outcome->status));
    rb_exc_raise(error);
}

void rbpool_check_status(pool_status status)
{
    struct outcome outcome;
    rbpool_note(&outcome, status);
    rbpool_check(&outcome);
}

static void *loaded(void *result)
{
    char reason[1024];
    if (result) return result;
    snprintf(reason, sizeof reason, "%s", dlerror());
    rb_raise(rb_eLoadError,
             "vmmpool cannot load its C library (%s). If it has moved, add its directory to "
             "LD_LIBRARY_PATH, or install the gem again with `-- --with-vmmpool-dir=PREFIX`. If it "
             "is gone or too old, run `make install` in vmmpool's source tree.",
             reason);
}

void rbpool_init_library(VALUE module)
{
    /* Linking it would make its names global, and libsolv exports a pool_free too. By soname, a
     * copy that is already loaded wins, then LD_LIBRARY_PATH, then this extension's run path. */
    void *library = loaded(dlopen(SONAME, RTLD_NOW | RTLD_LOCAL));
#define X(name) rbpool.name = loaded(dlsym(library, "pool_" #name));
    POOL_FUNCTIONS(X)
#undef X

    error_class = rb_define_class_under(module, "Error", rb_eStandardError);
    rb_define_attr(error_class, "status", 1, 0);
    out_of_memory_class = rb_define_class_under(module, "OutOfMemoryError", error_class);
}
