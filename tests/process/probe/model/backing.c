// An allocator that can be told to fail. Its blocks come from the sanitizer's own.
#include "backing.h"

#include <dlfcn.h>
#include <errno.h>
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HOLLOW_REAL_BYTES = 32, MAPPED_FROM_BYTES = 128 << 10, MALLOCX_ALIGNMENT_MASK = 0x3f };

struct prefix {
  void *base;
  size_t usable_bytes, unused, glibc_field;
};

static bool is_glibc, is_jemalloc, is_mimalloc;
static __thread bool fails;
static long blocks;

void imitate(const char *allocator) {
  is_glibc = !strcmp(allocator, "glibc");
  is_jemalloc = !strcmp(allocator, "jemalloc");
  is_mimalloc = !strcmp(allocator, "mimalloc");
}

void set_failing(bool is_failing) { fails = is_failing; }

long backing_blocks(void) { return __atomic_load_n(&blocks, __ATOMIC_RELAXED); }

__attribute__((no_sanitize("address"))) size_t usable_bytes(void *block) {
  return ((struct prefix *)block)[-1].usable_bytes;
}

static size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

static size_t real_bytes(size_t usable) {
  return usable < HOLLOW_BYTES ? usable : HOLLOW_REAL_BYTES;
}

static void *allocate_aligned(size_t alignment, size_t bytes) {
  if (fails || bytes > PTRDIFF_MAX) return errno = ENOMEM, NULL;
  struct prefix prefix = {.usable_bytes = round_up(bytes ?: 1, 8)};
  if (is_glibc) {
    bool is_mapped = bytes >= MAPPED_FROM_BYTES;
    size_t chunk_bytes = is_mapped ? round_up(bytes + 16, 4096) : round_up(bytes + 8, 16);
    prefix.usable_bytes = chunk_bytes - (is_mapped ? 16 : 8);
    prefix.glibc_field = chunk_bytes | (is_mapped ? 2 : bytes & 5);  // the flags vary
  }
  int saved_errno = errno;
  size_t offset = alignment > sizeof prefix ? alignment : sizeof prefix;
  if (posix_memalign(&prefix.base, offset, offset + real_bytes(prefix.usable_bytes))) abort();
  struct prefix *block = (struct prefix *)((char *)prefix.base + offset);
  block[-1] = prefix;
  ASAN_POISON_MEMORY_REGION(prefix.base, offset - is_glibc * sizeof prefix.glibc_field);
  __atomic_fetch_add(&blocks, 1, __ATOMIC_RELAXED);
  errno = saved_errno;
  return block;
}

static void *allocate(size_t bytes) { return allocate_aligned(1, bytes); }

__attribute__((no_sanitize("address"))) static void release(void *block) {
  int saved_errno = errno;
  free(((struct prefix *)block)[-1].base);
  __atomic_fetch_sub(&blocks, 1, __ATOMIC_RELAXED);
  errno = saved_errno;
}

static void *allocate_zeroed(size_t count, size_t bytes) {
  void *block = allocate(__builtin_mul_overflow(count, bytes, &bytes) ? SIZE_MAX : bytes);
  return block ? memset(block, 0, real_bytes(usable_bytes(block))) : NULL;
}

static void *resize(void *block, size_t bytes) {
  if (!bytes) return release(block), NULL;
  size_t old_bytes = usable_bytes(block);
  if (!fails && bytes <= old_bytes && bytes > old_bytes / 2) return block;
  void *moved = allocate(bytes);
  if (!moved) return NULL;
  size_t from = real_bytes(old_bytes), to = real_bytes(usable_bytes(moved));
  memcpy(moved, block, from < to ? from : to);
  release(block);
  return moved;
}

static int allocate_posix(void **result, size_t alignment, size_t bytes) {
  int saved_errno = errno;
  void *block = allocate_aligned(alignment, bytes);
  errno = saved_errno;
  return block ? (*result = block, 0) : ENOMEM;
}

static void *allocate_by_flags(size_t bytes, int flags) {
  return allocate_aligned((size_t)1 << (flags & MALLOCX_ALIGNMENT_MASK), bytes);
}

// The thread sanitizer's own munmap dies of a range that the kernel would refuse.
static void *map(void *hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  return (void *)syscall(SYS_mmap, hint, bytes, protection, flags, file, offset);
}

static int unmap(void *start, size_t bytes) { return (int)syscall(SYS_munmap, start, bytes); }

// The probe is linked with --wrap=dlsym. All else that it asks for is the sanitizer's, or libc's.
void *__wrap_dlsym(void *handle, const char *name) {
  const struct {
    const char *name;
    void *function;
  } own[] = {
      {"malloc", allocate},
      {"free", release},
      {"calloc", allocate_zeroed},
      {"realloc", resize},
      {"malloc_usable_size", usable_bytes},
      {"memalign", allocate_aligned},
      {"aligned_alloc", allocate_aligned},
      {"posix_memalign", allocate_posix},
      {"mallocx", is_jemalloc ? allocate_by_flags : NULL},
      {"rallocx", resize},
      {"xallocx", usable_bytes},
      {"dallocx", release},
      {"gnu_get_libc_version", is_glibc ? allocate : NULL},
      {"mi_malloc", is_mimalloc ? allocate : NULL},
      {"mallinfo2", NULL},
      {"mmap", map},
      {"mmap64", map},
      {"munmap", unmap},
  };
  if (handle != RTLD_NEXT) return dlsym(handle, name);
  for (size_t i = 0; i < sizeof own / sizeof *own; i++)
    if (!strcmp(own[i].name, name)) return own[i].function;
  return dlsym(RTLD_DEFAULT, name);
}
