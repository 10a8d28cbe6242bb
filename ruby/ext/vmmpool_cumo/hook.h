/* What the files of the cumo hook share. */
#ifndef VMMPOOL_RUBY_HOOK_H
#define VMMPOOL_RUBY_HOOK_H

#include "../vmmpool/native.h"

/* streams.c */
uint64_t stream_number(pool_stream_t stream);
pool_status free_in_order(void *address, uint64_t number, pool_stream_t current);
void init_streams(VALUE hook);

/* context.c */
void init_context(VALUE hook);

#endif
