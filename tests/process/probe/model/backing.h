// The allocator behind the probe in the model check.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// From this size only a block's first bytes exist, so that a table can be filled with them.
enum { HOLLOW_BYTES = 1 << 20 };

void imitate(const char *allocator);  // glibc, jemalloc or mimalloc: the probe has a path for each
void set_failing(bool is_failing);    // for this thread
size_t usable_bytes(void *block);
long backing_blocks(void);

#ifdef __cplusplus
}
#endif
