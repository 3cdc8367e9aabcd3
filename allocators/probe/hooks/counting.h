// The hot path of every heap hook: count the block, and now and then take its stack.
#pragma once

#include "probe.h"

#pragma GCC visibility push(hidden)
void *sample_block(void *block, size_t asked_bytes, unsigned size_class, void *call_point);
void *count_block_slowly(void *block, size_t asked_bytes);
void free_slowly(void *block);
void *count_any_block(void *block, size_t asked_bytes, void *call_point);
void *count_raw_block(void *block, size_t asked_bytes, void *call_point);
void free_any_block(void *block);
void free_jemalloc_block(void *block);
#pragma GCC visibility pop

// glibc keeps a chunk's size, and three flags, in the word before it.
HOT size_t chunk_field(void *block) {
  __asm__("" : "+r"(block));  // hides from the compiler that this reads outside the block
  return ((const size_t *)block)[-1];
}

// A free carries no size, so blocks are counted at the size that the allocator gave them.
HOT size_t block_bytes(void *block) {
  if (!real.is_glibc) return real.usable_size(block);
  size_t field = chunk_field(block), header_words = field & 2 ? 2 : 1;  // two if it is mapped
  return (field & ~(size_t)7) - header_words * sizeof field;
}

// The commonest case by far. Other blocks give 1024 or more, as a mapped chunk is a whole page.
HOT size_t small_glibc_bytes(void *block) {
  return (chunk_field(block) & ~(size_t)7) - sizeof(size_t);
}

// Only the owning thread writes a slot, and its readers tolerate a stale value. gcc makes three
// instructions of the relaxed load and store, where x86-64 does the very same in one.
HOT void add_as_owner(int64_t *counter, int64_t sign, int64_t amount) {
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
  if (sign > 0)
    __asm__("addq %1, %0" : "+m"(*counter) : "er"(amount) : "cc");
  else
    __asm__("subq %1, %0" : "+m"(*counter) : "er"(amount) : "cc");
#else
  STORE(*counter, LOAD(*counter) + sign * amount);
#endif
}

HOT unsigned adjust(size_t bytes, int64_t sign) {
  unsigned size_class = class_of(bytes);
  struct count *count = self.counts + size_class;
  add_as_owner(&count->blocks, sign, 1);
  add_as_owner(&count->bytes, sign, (int64_t)bytes);
  return size_class;
}

HOT void *count_sized_block(void *block, size_t bytes, size_t asked_bytes, void *call_point) {
  unsigned size_class = adjust(bytes, 1) + self.first_class;
  if (UNLIKELY(next_random(&self.random) < LOAD(thresholds[size_class])))
    return sample_block(block, asked_bytes, size_class, call_point);
  return block;
}

// mimalloc and tcmalloc leave their free list's link in a block's first word. In blocks that are
// never written, those links would make lost memory look as if it were held.
HOT void wipe_link(void *block) {
  if (real.leaves_links) *(void **)block = NULL;
}

// A block that is not `from_malloc` may have content, and may be larger than usual for alignment.
HOT void *count_new_block(void *block, size_t asked_bytes, bool from_malloc) {
  size_t bytes;
  if (UNLIKELY(!block)) return NULL;
  if (UNLIKELY(!self.counts)) return count_block_slowly(block, asked_bytes);
  if (LIKELY(real.is_glibc && (bytes = small_glibc_bytes(block)) < SMALL_BYTES))
    return count_sized_block(block, bytes, asked_bytes, __builtin_return_address(0));
  if (LIKELY(asked_bytes < SMALL_BYTES && (bytes = given_bytes[asked_bytes]) && from_malloc)) {
    if (bytes >= SMALL_BYTES) __builtin_unreachable();
    wipe_link(block);
    return count_sized_block(block, bytes, asked_bytes, __builtin_return_address(0));
  }
  return (from_malloc ? count_raw_block : count_any_block)(block, asked_bytes,
                                                           __builtin_return_address(0));
}

HOT void *count_block(void *block, size_t asked_bytes) {
  return count_new_block(block, asked_bytes, false);
}

// Until the real allocator has been found, `real.malloc` is a stand-in that finds it.
HOT void *counted_malloc(size_t bytes) { return count_new_block(real.malloc(bytes), bytes, true); }

// The block is forgotten before it is freed: afterwards another thread may own its address.
HOT void counted_free(void *block) {
  size_t bytes;
  if (UNLIKELY(!block)) return;
  if (UNLIKELY(!self.counts || maybe_sampled(block))) return free_slowly(block);
  if (!real.is_glibc)
    return real.freed_bytes_offset ? free_jemalloc_block(block) : free_any_block(block);
  if (UNLIKELY((bytes = small_glibc_bytes(block)) >= SMALL_BYTES)) return free_any_block(block);
  adjust(bytes, -1);
  real.free(block);
}
