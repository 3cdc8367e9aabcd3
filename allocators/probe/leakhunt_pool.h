// Lets a pool that carves blocks out of larger pieces of memory report them to leakhunt.
//
// The functions are weak: there is nothing to link, and without leakhunt they are null. So call
// them only if `leakhunt_pool_named` is not null. Any thread may call them, but no signal handler.
#pragma once

#include <stddef.h>

#ifndef LEAKHUNT_POOL_FUNCTION
#define LEAKHUNT_POOL_FUNCTION __attribute__((weak, visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Returns the number of the pool with this name. It is 0 if leakhunt has no room for another
// pool, and the other functions then do nothing.
LEAKHUNT_POOL_FUNCTION int leakhunt_pool_named(const char *name);

// Call this once the pool has chosen a block for its caller.
LEAKHUNT_POOL_FUNCTION void leakhunt_pool_add_block(int pool, const void *block, size_t bytes);

// Call this before the block can be given to another caller. An unknown block is ignored.
LEAKHUNT_POOL_FUNCTION void leakhunt_pool_remove_block(int pool, const void *block);

// What this thread takes from malloc or mmap between these two is the pool's own memory, which
// is then not counted again beside the blocks in it.
LEAKHUNT_POOL_FUNCTION void leakhunt_pool_begin_growth(int pool);
LEAKHUNT_POOL_FUNCTION void leakhunt_pool_end_growth(void);

#ifdef __cplusplus
}
#endif
