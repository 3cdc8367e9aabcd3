// The malloc family, and the calls that allocators serve without going through it.
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "counting.h"

// A buffer that grows by realloc is one block, which a sample of blocks would often miss.
enum { ALWAYS_SAMPLED_REALLOC_BYTES = 4096, THINLY_SAMPLED_REALLOC_BYTES = 256 << 10 };
enum { LARGEST_LINKED_BYTES = 256 << 10 };

// Runs a call that may itself call malloc or mmap, without counting those a second time.
#define UNCOUNTED(call)                \
  ({                                   \
    enter_probe();                     \
    __typeof__(call) outcome = (call); \
    leave_probe();                     \
    outcome;                           \
  })

// dlsym may allocate while it looks up the real allocator. These blocks are never reused.
static _Alignas(16) char bootstrap[16384];

static void *bootstrap_block(size_t bytes) {
  static size_t used;
  if (bytes > sizeof bootstrap - used) return NULL;
  void *block = bootstrap + used;
  used += (bytes + 15) & ~(size_t)15;
  // The mark sends the block's free down the slow path, which recognises it.
  *filter_slot((uintptr_t)block) = UINT8_MAX;
  return block;
}

static bool is_bootstrap(const void *block) {
  return (uintptr_t)block - (uintptr_t)bootstrap < sizeof bootstrap;
}

static unsigned adjust_anywhere(size_t bytes, int64_t sign) {
  unsigned size_class = class_of(bytes) + self.first_class;
  struct count *count = &shared->slots[self.slot][size_class];
  if (self.slot) {
    add_as_owner(&count->blocks, sign, 1);
    add_as_owner(&count->bytes, sign, (int64_t)bytes);
  } else {
    ADD(count->blocks, sign);
    ADD(count->bytes, sign * (int64_t)bytes);
  }
  return size_class;
}

__attribute__((noinline)) void *sample_block(void *block, size_t asked_bytes, unsigned size_class,
                                             void *call_point) {
  consider_sample(block, asked_bytes, size_class, (uintptr_t)call_point);
  return block;
}

COLD void *count_block_slowly(void *block, size_t asked_bytes) {
  if (!observing()) return block;
  unsigned size_class = adjust_anywhere(block_bytes(block), 1);
  if (next_random(&self.random) < LOAD(thresholds[size_class]))
    return sample_block(block, asked_bytes, size_class, NULL);
  return block;
}

// Kept apart from glibc's case, which then needs no call and saves no register.
__attribute__((noinline)) void *count_any_block(void *block, size_t asked_bytes, void *call_point) {
  return count_sized_block(block, block_bytes(block), asked_bytes, call_point);
}

__attribute__((noinline)) void *count_raw_block(void *block, size_t asked_bytes, void *call_point) {
  size_t bytes = block_bytes(block);
  if (bytes <= LARGEST_LINKED_BYTES) wipe_link(block);
  return count_sized_block(block, bytes, asked_bytes, call_point);
}

__attribute__((noinline)) void free_any_block(void *block) {
  adjust(block_bytes(block), -1);
  real.free(block);
}

// jemalloc looks the size up in any case, and adds it to a count that each thread has.
__attribute__((noinline)) void free_jemalloc_block(void *block) {
  const volatile uint64_t *freed_bytes = (const void *)((char *)&self + real.freed_bytes_offset);
  uint64_t before = *freed_bytes;
  real.free(block);
  adjust(*freed_bytes - before, -1);
}

void *first_malloc(size_t bytes) {
  return start_probe() ? real.malloc(bytes) : bootstrap_block(bytes);
}

static void uncount_block(void *block) {
  if (!observing()) return;
  if (maybe_sampled(block)) forget_sample((uintptr_t)block, NULL);
  adjust_anywhere(block_bytes(block), -1);
}

__attribute__((noinline)) void free_slowly(void *block) {
  if (is_bootstrap(block) || !start_probe()) return;
  uncount_block(block);
  real.free(block);
}

EXPORT void *malloc(size_t bytes) { return counted_malloc(bytes); }

EXPORT void free(void *block) { counted_free(block); }

EXPORT void *calloc(size_t count, size_t bytes) {
  size_t total_bytes;
  if (__builtin_mul_overflow(count, bytes, &total_bytes)) total_bytes = SIZE_MAX;
  if (UNLIKELY(!self.counts) && !start_probe()) return bootstrap_block(total_bytes);
  return count_block(UNCOUNTED(real.calloc(count, bytes)), total_bytes);
}

// A resize is a release and an allocation, both undone if it fails.
struct resize {
  struct sample sample;
  size_t old_bytes;
  bool sampled;
};

static void begin_resize(struct resize *resize, void *block) {
  resize->old_bytes = block_bytes(block);
  resize->sampled = maybe_sampled(block) && forget_sample((uintptr_t)block, &resize->sample);
}

static void *end_resize(const struct resize *resize, void *block, size_t bytes) {
  if (!block && bytes) {
    if (resize->sampled) restore_sample(&resize->sample);
    return NULL;
  }
  adjust_anywhere(resize->old_bytes, -1);
  size_t always_bytes = policy.is_monitored && !resize->sampled ? THINLY_SAMPLED_REALLOC_BYTES
                                                                : ALWAYS_SAMPLED_REALLOC_BYTES;
  if (!block || bytes < always_bytes) return count_block(block, bytes);
  take_sample((uintptr_t)block, bytes, adjust_anywhere(block_bytes(block), 1), 1, NO_CALLER);
  return block;
}

EXPORT void *realloc(void *block, size_t bytes) {
  if (!block) return counted_malloc(bytes);
  if (UNLIKELY(is_bootstrap(block))) {
    size_t available = (size_t)(bootstrap + sizeof bootstrap - (char *)block);
    void *moved = counted_malloc(bytes);
    return moved ? memmove(moved, block, bytes < available ? bytes : available) : NULL;
  }
  if (!observing()) return real.realloc(block, bytes);
  struct resize resize;
  begin_resize(&resize, block);
  return end_resize(&resize, UNCOUNTED(real.realloc(block, bytes)), bytes);
}

EXPORT void *reallocarray(void *block, size_t count, size_t bytes) {
  size_t total_bytes;
  if (!__builtin_mul_overflow(count, bytes, &total_bytes)) return realloc(block, total_bytes);
  errno = ENOMEM;
  return NULL;
}

EXPORT int posix_memalign(void **result, size_t alignment, size_t bytes) {
  __typeof__(&posix_memalign) next = NEXT(posix_memalign);
  int error = UNCOUNTED(next(result, alignment, bytes));
  if (!error) count_block(*result, bytes);
  return error;
}

EXPORT void *aligned_alloc(size_t alignment, size_t bytes) {
  __typeof__(&aligned_alloc) next = NEXT(aligned_alloc);
  return count_block(UNCOUNTED(next(alignment, bytes)), bytes);
}

EXPORT void *memalign(size_t alignment, size_t bytes) {
  __typeof__(&memalign) next = NEXT(memalign);
  return count_block(UNCOUNTED(next(alignment, bytes)), bytes);
}

// Not every allocator exports these two, and glibc's would hand out a block of its own heap.
EXPORT void *valloc(size_t bytes) { return memalign((size_t)getpagesize(), bytes); }

EXPORT void *pvalloc(size_t bytes) {
  __typeof__(&pvalloc) next = NEXT(pvalloc);
  if (is_within(real.code, next)) return count_block(UNCOUNTED(next(bytes)), bytes);
  size_t page_mask = (size_t)getpagesize() - 1;
  void *block = valloc(bytes > SIZE_MAX - page_mask ? SIZE_MAX : (bytes + page_mask) & ~page_mask);
  if (!block) errno = ENOMEM;  // as glibc's pvalloc does
  return block;
}

EXPORT void free_sized(void *block, size_t bytes) {
  (void)bytes;
  counted_free(block);
}

EXPORT void free_aligned_sized(void *block, size_t alignment, size_t bytes) {
  (void)alignment;
  free_sized(block, bytes);
}

// A program that has an allocator linked into it will free the block there.
HOT void *programs_malloc(size_t bytes) {
  return real.is_overridden ? malloc(bytes) : counted_malloc(bytes);
}

// mimalloc replaces the next three, and would allocate behind the probe's back.
EXPORT char *strndup(const char *text, size_t limit) {
  size_t length = strnlen(text, limit);
  char *copy = programs_malloc(length + 1);
  if (!copy) return NULL;
  copy[length] = 0;
  return memcpy(copy, text, length);
}

EXPORT char *strdup(const char *text) {
  size_t bytes = strlen(text) + 1;
  char *copy = programs_malloc(bytes);
  return copy ? memcpy(copy, text, bytes) : NULL;
}

EXPORT char *realpath(const char *path, char *resolved) {
  // The older version refuses to allocate. Processors that glibc took up later have only one.
  __typeof__(&realpath) next = NEXT_OF_VERSION(realpath, "GLIBC_2.3");
  if (resolved || real.is_overridden) return UNCOUNTED(next(path, resolved));
  char *block = UNCOUNTED(next(path, NULL));
  return count_block(block, block ? strlen(block) + 1 : 0);
}

// jemalloc's own interface. Libraries such as BoringSSL use it wherever it is defined, so it
// also has to work in front of an allocator that lacks it.
enum { MALLOCX_ALIGNMENT_MASK = 0x3f, MALLOCX_ZERO = 0x40 };

EXPORT void *mallocx(size_t bytes, int flags);
EXPORT void *rallocx(void *block, size_t bytes, int flags);
EXPORT size_t xallocx(void *block, size_t bytes, size_t extra_bytes, int flags);
EXPORT void dallocx(void *block, int flags);
EXPORT void sdallocx(void *block, size_t bytes, int flags);

static bool has_mallocx(void) { return NEXT(mallocx); }

void *mallocx(size_t bytes, int flags) {
  if (has_mallocx()) {
    __typeof__(&mallocx) next = NEXT(mallocx);
    return count_block(UNCOUNTED(next(bytes, flags)), bytes);
  }
  void *block = memalign((size_t)1 << (flags & MALLOCX_ALIGNMENT_MASK), bytes);
  return block && flags & MALLOCX_ZERO ? memset(block, 0, block_bytes(block)) : block;
}

void *rallocx(void *block, size_t bytes, int flags) {
  if (!has_mallocx()) {
    void *moved = mallocx(bytes, flags);
    if (!moved) return NULL;
    memcpy(moved, block, bytes < block_bytes(block) ? bytes : block_bytes(block));
    counted_free(block);
    return moved;
  }
  __typeof__(&rallocx) next = NEXT(rallocx);
  if (!observing()) return next(block, bytes, flags);
  struct resize resize;
  begin_resize(&resize, block);
  return end_resize(&resize, UNCOUNTED(next(block, bytes, flags)), bytes);
}

size_t xallocx(void *block, size_t bytes, size_t extra_bytes, int flags) {
  if (!has_mallocx()) return block_bytes(block);
  __typeof__(&xallocx) next = NEXT(xallocx);
  if (!observing()) return next(block, bytes, extra_bytes, flags);
  struct resize resize;
  begin_resize(&resize, block);
  size_t new_bytes = UNCOUNTED(next(block, bytes, extra_bytes, flags));
  end_resize(&resize, block, new_bytes);
  return new_bytes;
}

void dallocx(void *block, int flags) {
  if (!has_mallocx()) return counted_free(block);
  uncount_block(block);
  NEXT(dallocx)(block, flags);
}

void sdallocx(void *block, size_t bytes, int flags) {
  (void)bytes;
  dallocx(block, flags);
}
