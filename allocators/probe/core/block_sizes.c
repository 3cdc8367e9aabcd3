// Finds ways to the size of a block that are faster than malloc_usable_size, and as exact.
#include <dlfcn.h>
#include <stdlib.h>

#include "probe.h"

// A thread's static variables lie together, at the same distances in every thread.
enum { FARTHEST_THREAD_VARIABLE_BYTES = 64 << 10, TRIAL_BYTES = 100 };

uint16_t given_bytes[SMALL_BYTES];

static bool is_allocators(const char *function) {
  return is_within(real.code, next_function(function));
}

// The three allocators round a request up by a fixed table, unless they are set to sample or guard
// some blocks, which then get pages of their own.
static bool rounds_by_table(void) {
  if (is_allocators("tc_malloc")) return !getenv("TCMALLOC_SAMPLE_PARAMETER");
  if (is_allocators("mi_malloc")) return !getenv("MIMALLOC_GUARDED_SAMPLE_RATE");
  return is_allocators("mallctl");
}

static size_t size_given_for(size_t bytes) {
  void *block = real.malloc(bytes);
  size_t given = block ? real.usable_size(block) : 0;
  real.free(block);
  return given;
}

static void find_jemallocs_count(void) {
  int (*ask)(const char *, void *, size_t *, void *, size_t) = next_function("mallctl");
  volatile uint64_t *freed_bytes;
  size_t size = sizeof freed_bytes;
  if (!is_allocators("mallctl") || ask("thread.deallocatedp", &freed_bytes, &size, NULL, 0)) return;
  ptrdiff_t offset = (const char *)freed_bytes - (const char *)&self;
  uint64_t before = *freed_bytes;
  size_t given = size_given_for(TRIAL_BYTES);
  if (labs(offset) < FARTHEST_THREAD_VARIABLE_BYTES && *freed_bytes - before == given)
    real.freed_bytes_offset = offset;
}

// Runs before any thread counts a block.
void learn_block_sizes(void) {
  if (!rounds_by_table()) return;
  for (size_t bytes = 1; bytes < SMALL_BYTES; bytes++) {
    size_t given = size_given_for(bytes);
    given_bytes[bytes] = given < SMALL_BYTES ? (uint16_t)given : 0;
  }
  find_jemallocs_count();
}
