// A pool of 1 KiB blocks that reports them through the public header. It takes 4 MiB at a time.
#include <stdlib.h>
#include <string.h>

#include "leakhunt_pool.h"

enum { BLOCK_BYTES = 1024, PIECE_BYTES = 4 << 20 };

static char *next, *end;
static void *first_free;
static int pool;

void *take_block(void) {
  if (!pool && leakhunt_pool_named) pool = leakhunt_pool_named("tiles");
  void *block = first_free;
  if (block) first_free = *(void **)block;
  if (!block && next == end) {
    if (pool) leakhunt_pool_begin_growth(pool);
    end = (next = malloc(PIECE_BYTES)) + PIECE_BYTES;
    if (pool) leakhunt_pool_end_growth();
  }
  if (!block) block = (next += BLOCK_BYTES) - BLOCK_BYTES;
  if (pool) leakhunt_pool_add_block(pool, block, BLOCK_BYTES);
  return memset(block, 0, BLOCK_BYTES);
}

static void give_back(void *block, int is_reported) {
  if (pool && is_reported) leakhunt_pool_remove_block(pool, block);
  *(void **)block = first_free;
  first_free = block;
}

void use_blocks(int count, int is_reported) {
  void *blocks[count];
  for (int i = 0; i < count; i++) blocks[i] = take_block();
  for (int i = 0; i < count; i++) give_back(blocks[i], is_reported);
}
