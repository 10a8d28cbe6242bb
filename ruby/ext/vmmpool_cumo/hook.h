/* What the files of the cumo hook share. */
#ifndef VMMPOOL_RUBY_HOOK_H
#define VMMPOOL_RUBY_HOOK_H

#include "../vmmpool/native.h"

/* context.c */
void init_context(VALUE hook);

#endif
