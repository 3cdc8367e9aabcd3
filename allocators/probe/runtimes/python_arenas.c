// Keeps the list of pymalloc's arenas, and counts the small objects in them.
//
// Arenas are kept out of the count of mappings.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "probe.h"

enum { ARENA_CAPACITY = 1 << 16, ARENAS_AT_ONCE = 32 };

// These two mirror CPython's own, which are the same from 3.10 to 3.15.
struct arena_allocator {
  void *context;
  void *(*allocate)(void *, size_t);
  void (*free)(void *, void *, size_t);
};

struct pool_header {
  uint32_t blocks, padding;
  void *free_block, *next, *previous;
  uint32_t arena_index, size_index, next_offset, last_offset;
};

static struct arena_allocator arena_source;
// Each arena's first pool, in descending order, as the kernel hands them out. A forked child
// inherits them.
static uintptr_t arenas[ARENA_CAPACITY];
static size_t arena_count;

static uintptr_t first_pool_of(uintptr_t arena) {
  return (arena + POOL_BYTES - 1) & ~(uintptr_t)(POOL_BYTES - 1);
}

static size_t first_arena_at_or_below(uintptr_t address) {
  size_t low = 0, high = arena_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (arenas[middle] > address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

bool in_arena(const void *block) {
  size_t at = first_arena_at_or_below((uintptr_t)block);
  return at < arena_count && (uintptr_t)block - arenas[at] < ARENA_BYTES;
}

// With the lock held.
static void track_arena(uintptr_t arena, bool is_allocated) {
  size_t at = first_arena_at_or_below(arena = first_pool_of(arena));
  bool is_known = at < arena_count && arenas[at] == arena;
  if (is_allocated && !is_known && arena_count < ARENA_CAPACITY) {
    memmove(arenas + at + 1, arenas + at, (arena_count++ - at) * sizeof *arenas);
    arenas[at] = arena;
  } else if (!is_allocated && is_known) {
    memmove(arenas + at, arenas + at + 1, (--arena_count - at) * sizeof *arenas);
  }
}

// Other sizes are the chunks of Python's frame stacks.
static void *allocate_arena(void *context, size_t bytes) {
  enter_probe();
  void *arena = arena_source.allocate(context, bytes);
  if (arena && bytes == ARENA_BYTES && recording) {
    lock_tables();
    track_arena((uintptr_t)arena, true);
    unlock_tables();
  }
  leave_probe();
  return arena;
}

// The lock is held until the arena is gone, or a search for earlier ones could list it again.
static void free_arena(void *context, void *arena, size_t bytes) {
  bool is_tracked = bytes == ARENA_BYTES && recording;
  enter_probe();
  if (is_tracked) lock_tables(), track_arena((uintptr_t)arena, false);
  arena_source.free(context, arena, bytes);
  if (is_tracked) unlock_tables();
  leave_probe();
}

void hook_arenas(bool is_wanted) {
  void (*get)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_GetArenaAllocator");
  void (*set)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_SetArenaAllocator");
  struct arena_allocator installed;
  get(&installed);
  if (!arena_source.allocate) arena_source = installed;
  if (is_wanted && installed.allocate == arena_source.allocate)
    set(&(struct arena_allocator){installed.context, allocate_arena, free_arena});
  else if (!is_wanted && installed.allocate == allocate_arena)
    set(&arena_source);
}

static bool is_pool(const struct pool_header *header) {
  return header->size_index < PYMALLOC_CLASSES &&
         header->last_offset == POOL_BYTES - 16 * (header->size_index + 1);
}

int64_t count_pymalloc(struct count *classes) {
  int64_t carved_bytes = 0;
  for (size_t at = 0, done = 0; at < arena_count;) {
    uintptr_t arena = arenas[at];
    // Pools are carved in order, so the first blank header ends the arena.
    for (uintptr_t pool = arena; pool < arena + ARENA_BYTES; pool += POOL_BYTES) {
      const struct pool_header *header = (const struct pool_header *)pool;
      uint32_t size_index = LOAD(header->size_index);
      if (size_index >= PYMALLOC_CLASSES || !is_pool(header)) break;
      classes[size_index].blocks += header->blocks;
      classes[size_index].bytes += header->blocks * 16 * (size_index + 1);
      carved_bytes += POOL_BYTES;
    }
    if (++done % ARENAS_AT_ONCE == 0) unlock_in_service(), relock_in_service();
    at = first_arena_at_or_below(arena - 1);
  }
  return carved_bytes;
}

// ---- The arenas of a process that was already running. CPython exports no list of them.

// The memory may be unmapped at any moment, so the kernel reads it.
static bool read_pool(uintptr_t pool, struct pool_header *header) {
  struct iovec into = {header, sizeof *header}, from = {(void *)pool, sizeof *header};
  return syscall(SYS_process_vm_readv, tables_pid, &into, 1, &from, 1, 0) == sizeof *header &&
         is_pool(header) && header->next_offset <= POOL_BYTES + 512 && header->next_offset >= 48 &&
         header->blocks <= POOL_BYTES / 16;
}

// With the lock held, so that the arena cannot be freed. The page before may only be swapped out,
// and to count from the middle of an arena would run past its end.
static bool is_first_pool(uintptr_t pool) {
  struct pool_header header, before, last;
  struct iovec into = {&last, sizeof last},
               from = {(void *)(pool + ARENA_BYTES - POOL_BYTES), sizeof last};
  return read_pool(pool, &header) &&
         !(read_pool(pool - POOL_BYTES, &before) && before.arena_index == header.arena_index) &&
         syscall(SYS_process_vm_readv, tables_pid, &into, 1, &from, 1, 0) == sizeof last;
}

static void search_range(uintptr_t start, uintptr_t end) {
  unsigned char is_resident[ARENA_BYTES / 4096];
  size_t page_bytes = (size_t)getpagesize();
  int64_t previous_index = -1;
  for (uintptr_t part = first_pool_of(start); part < end; part += ARENA_BYTES) {
    size_t bytes = end - part < ARENA_BYTES ? end - part : ARENA_BYTES;
    bool is_known = !mincore((void *)part, bytes, is_resident);
    for (uintptr_t pool = part; pool < part + bytes; pool += POOL_BYTES) {
      struct pool_header header;
      bool is_found =
          (!is_known || is_resident[(pool - part) / page_bytes] & 1) && read_pool(pool, &header);
      if (is_found && header.arena_index != previous_index) {
        lock_tables();
        if (is_first_pool(pool)) track_arena(pool, true);
        unlock_tables();
      }
      previous_index = is_found ? (int64_t)header.arena_index : -1;
    }
  }
}

static void search_maps(void *unused) {
  (void)unused;
  static char text[8192];
  long file = open_privately("/proc/self/maps", O_RDONLY), count;
  size_t kept = 0;
  while (file >= 0 && (count = syscall(SYS_read, file, text + kept, sizeof text - kept)) > 0) {
    char *line = text, *end = text + kept + count, *rest;
    for (char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = newline + 1) {
      *newline = 0;
      uintptr_t start = strtoull(line, &rest, 16), stop = strtoull(rest + 1, &rest, 16);
      if (!strncmp(rest, " rw-p 00000000 00:00 0", 22) && !strstr(rest, "[heap]"))
        search_range(start, stop);
    }
    memmove(text, line, kept = (size_t)(end - line));
  }
  if (file >= 0) syscall(SYS_close, file);
}

static void do_nothing(bool unused) { (void)unused; }

void find_earlier_arenas(void) {
  // Once the GIL has been had, no thread is still freeing an arena that the hook has not seen.
  with_python(do_nothing, false);
  enter_probe();
  with_own_descriptors(search_maps, NULL);
  leave_probe();
}

void forget_arenas(void) { arena_count = 0; }
