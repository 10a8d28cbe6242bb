/* Writes a block of the pool, and as many bytes past its end as the argument says. */
#include <stdlib.h>

#include "device.h"
#include "vmmpool.h"

int main(int count, char **arguments) {
    enum { SIZE = 1000 };
    if (count != 2) finish(2, "usage: overrun BYTES");
    use_device(0);
    void *block = pool_malloc(SIZE, NULL);
    if (!block) finish(1, "%s", pool_last_error());
    fill(NULL, (uintptr_t)block, SIZE + strtoul(arguments[1], NULL, 10), 1);
    MUST(cuCtxSynchronize());
    MUST(pool_free(block, NULL));
    return 0;
}
