// The hot path of every heap hook: count the block, and now and then take its stack.
#pragma once

#include "probe.h"

#pragma GCC visibility push(hidden)
void *sample_block(void *block, size_t asked_bytes, unsigned size_class, void *call_point);
void *count_block_slowly(void *block, size_t asked_bytes);
void *malloc_slowly(size_t bytes);
void free_slowly(void *block);
#pragma GCC visibility pop

// A free carries no size, so blocks are counted at the size that the allocator gave them.
HOT size_t block_bytes(void *block) {
  if (!real.is_glibc) return real.usable_size(block);
  // glibc keeps the chunk's size just before it. A mapped chunk has a second header word.
  __asm__("" : "+r"(block));  // hides from the compiler that this reads outside the block
  size_t field = ((const size_t *)block)[-1];
  return (field & ~(size_t)7) - sizeof(size_t) * (field & 2 ? 2 : 1);
}

// Only the owning thread writes a slot, and the supervisor tolerates a stale value.
HOT unsigned adjust(struct count *counts, void *block, int64_t sign) {
  size_t bytes = block_bytes(block);
  unsigned size_class = class_of(bytes);
  counts[size_class].blocks += sign;
  counts[size_class].bytes += sign * (int64_t)bytes;
  return size_class;
}

HOT void *count_block(void *block, size_t asked_bytes) {
  struct count *counts = self.counts;
  if (UNLIKELY(!block)) return NULL;
  if (UNLIKELY(!counts)) return count_block_slowly(block, asked_bytes);
  unsigned size_class = adjust(counts, block, 1) + self.first_class;
  if (UNLIKELY(next_random(&self.random) < LOAD(thresholds[size_class])))
    return sample_block(block, asked_bytes, size_class, __builtin_return_address(0));
  return block;
}

HOT void *counted_malloc(size_t bytes) {
  if (UNLIKELY(!self.counts)) return malloc_slowly(bytes);
  return count_block(real.malloc(bytes), bytes);
}

// The block is forgotten before it is freed: afterwards another thread may own its address.
HOT void counted_free(void *block) {
  struct count *counts = self.counts;
  if (UNLIKELY(!block)) return;
  if (UNLIKELY(!counts || maybe_sampled(block))) return free_slowly(block);
  adjust(counts, block, -1);
  real.free(block);
}
