/* The little that is asked of CUDA itself, with no need of its headers. */
#include "native.h"

#include <dlfcn.h>
#include <stdatomic.h>

enum { CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906 };

/* NULL until somebody else has loaded the driver. */
void *rbpool_driver_function(const char *name)
{
    static void *_Atomic driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

/* The pool's own rule: the current context's device, or 0 where the thread has none. */
int rbpool_current_device(void)
{
    int (*get_device)(int *) = rbpool_driver_function("cuCtxGetDevice");
    int device;
    return get_device && get_device(&device) == 0 ? device : 0;
}

bool rbpool_is_capturing(pool_stream_t stream)
{
    int (*is_capturing)(pool_stream_t, int *) = rbpool_driver_function("cuStreamIsCapturing");
    int state = 0;
    int result = is_capturing ? is_capturing(stream, &state) : 0;
    return result == 0 ? state != 0 : result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}
