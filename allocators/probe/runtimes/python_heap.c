// Python's heap, with pymalloc left on.
//
// Small objects: pymalloc already counts them, in the header of each pool, so a checkpoint
// reads those and the hooks only sample. Arenas are kept out of the count of mappings.
// Large objects: pymalloc passes them to the raw domain, whose hook makes malloc count them as
// Python's. Each byte is therefore counted once.
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "probe.h"

enum { DOMAIN_RAW, DOMAIN_MEM, DOMAIN_OBJ };
enum {
  SMALL_OBJECT_BYTES = 512,
  ARENA_BYTES = 1 << 20,
  POOL_BYTES = 16 << 10,
  ARENA_CAPACITY = 1 << 16,
};

// These three mirror CPython's own, which are the same from 3.10 to 3.15.
struct python_allocator {
  void *context;
  void *(*malloc)(void *, size_t);
  void *(*calloc)(void *, size_t, size_t);
  void *(*realloc)(void *, void *, size_t);
  void (*free)(void *, void *);
};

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

uintptr_t interpreter_address;
bool has_unread_python_heap;

static struct python_allocator raw, small;
static struct arena_allocator arena_source;
// In descending order, as the kernel hands them out. A forked child inherits them.
static uintptr_t arenas[ARENA_CAPACITY];
static size_t arena_count;
// The GIL guards these, which spares the hooks any TLS.
static uint64_t small_random = 1;
static int32_t countdowns[PYMALLOC_CLASSES];  // allocations to let pass before the next look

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

static void track_arena(uintptr_t arena, bool allocated) {
  lock_tables();
  size_t at = first_arena_at_or_below(arena);
  if (allocated && arena_count < ARENA_CAPACITY) {
    memmove(arenas + at + 1, arenas + at, (arena_count++ - at) * sizeof *arenas);
    arenas[at] = arena;
  } else if (!allocated && at < arena_count && arenas[at] == arena) {
    memmove(arenas + at, arenas + at + 1, (--arena_count - at) * sizeof *arenas);
  }
  unlock_tables();
}

// Other sizes are the chunks of Python's frame stacks.
static void *allocate_arena(void *context, size_t bytes) {
  enter_probe();
  void *arena = arena_source.allocate(context, bytes);
  if (arena && bytes == ARENA_BYTES && recording) track_arena((uintptr_t)arena, true);
  leave_probe();
  return arena;
}

static void free_arena(void *context, void *arena, size_t bytes) {
  enter_probe();
  if (bytes == ARENA_BYTES && recording) track_arena((uintptr_t)arena, false);
  arena_source.free(context, arena, bytes);
  leave_probe();
}

int64_t count_pymalloc(struct count *classes) {
  int64_t carved_bytes = 0;
  for (size_t i = 0; i < arena_count; i++) {
    uintptr_t pool = (arenas[i] + POOL_BYTES - 1) & ~(uintptr_t)(POOL_BYTES - 1);
    for (; pool + POOL_BYTES <= arenas[i] + ARENA_BYTES; pool += POOL_BYTES) {
      const struct pool_header *header = (const struct pool_header *)pool;
      uint32_t bytes = 16 * (header->size_index + 1);
      // Pools are carved in order, so the first blank header ends the arena.
      if (header->size_index >= PYMALLOC_CLASSES || header->last_offset != POOL_BYTES - bytes)
        break;
      classes[header->size_index].blocks += header->blocks;
      classes[header->size_index].bytes += header->blocks * bytes;
      carved_bytes += POOL_BYTES;
    }
  }
  return carved_bytes;
}

// Draws a geometric countdown, which equals tossing a coin for each allocation and is far cheaper.
static void draw_countdown(unsigned index) {
  uint32_t threshold = LOAD(thresholds[CLASS_PYTHON_SMALL + index]);
  uint64_t random = LOAD(small_random);
  double chance = threshold / 4294967296.0, draw = (next_random(&random) + 1.0) / 4294967296.0;
  STORE(small_random, random);
  STORE(countdowns[index], threshold ? (int32_t)(log(draw) / log(1 - chance)) : INT32_MAX);
}

void restart_small_countdowns(void) {
  for (unsigned index = 0; index < PYMALLOC_CLASSES; index++) draw_countdown(index);
}

HOT bool is_chosen(size_t bytes) {
  return bytes - 1 < SMALL_OBJECT_BYTES && --countdowns[(bytes - 1) / 16] < 0;
}

static void *sample_small(void *block, size_t bytes, void *return_address) {
  unsigned size_class = CLASS_PYTHON_SMALL + (unsigned)(bytes - 1) / 16;
  uintptr_t call_point = (uintptr_t)return_address ^ python_call_point() << 12;
  if (block && is_sampling()) consider_sample(block, bytes, size_class, call_point);
  if (UNLIKELY(LOAD(is_collection_wanted))) offer_to_collect();
  if (LOAD(thresholds[size_class]) == UINT32_MAX)
    countdowns[size_class - CLASS_PYTHON_SMALL] = 0;
  else
    draw_countdown(size_class - CLASS_PYTHON_SMALL);
  return block;
}

// Kept out of line, so that the common case is a tail call with no frame of its own.
__attribute__((noinline)) static void *sampled_malloc(void *context, size_t bytes) {
  return sample_small(small.malloc(context, bytes), bytes, __builtin_return_address(0));
}

__attribute__((noinline)) static void sampled_free(void *context, void *block) {
  forget_sample((uintptr_t)block, NULL);
  small.free(context, block);
}

static void *small_malloc(void *context, size_t bytes) {
  return UNLIKELY(is_chosen(bytes)) ? sampled_malloc(context, bytes) : small.malloc(context, bytes);
}

static void small_free(void *context, void *block) {
  if (UNLIKELY(maybe_sampled(block))) return sampled_free(context, block);
  small.free(context, block);
}

static void *small_calloc(void *context, size_t count, size_t bytes) {
  void *block = small.calloc(context, count, bytes);
  return is_chosen(count * bytes) ? sample_small(block, count * bytes, NULL) : block;
}

static bool in_arena(const void *block) {
  size_t at = first_arena_at_or_below((uintptr_t)block);
  return at < arena_count && (uintptr_t)block - arenas[at] < ARENA_BYTES;
}

__attribute__((noinline)) static void *sampled_realloc(void *context, void *block, size_t bytes,
                                                       bool chosen) {
  struct sample old;
  bool sampled = maybe_sampled(block) && forget_sample((uintptr_t)block, &old);
  void *moved = small.realloc(context, block, bytes);
  if (!moved && sampled) restore_sample(&old);
  // A large block that shrinks stays with malloc, whose hook has had its chance to sample it.
  if (chosen) sample_small(in_arena(moved) ? moved : NULL, bytes, NULL);
  return moved;
}

static void *small_realloc(void *context, void *block, size_t bytes) {
  bool chosen = is_chosen(bytes);
  if (UNLIKELY(chosen || maybe_sampled(block)))
    return sampled_realloc(context, block, bytes, chosen);
  return small.realloc(context, block, bytes);
}

HOT uint32_t count_as(uint32_t first_class) {
  uint32_t previous = self.first_class;
  self.first_class = first_class;
  refresh_counts();
  return previous;
}

static void *raw_malloc(void *context, size_t bytes) {
  uint32_t previous = count_as(CLASS_PYTHON_LARGE);
  void *block = raw.malloc(context, bytes);
  count_as(previous);
  return block;
}

static void *raw_calloc(void *context, size_t count, size_t bytes) {
  uint32_t previous = count_as(CLASS_PYTHON_LARGE);
  void *block = raw.calloc(context, count, bytes);
  count_as(previous);
  return block;
}

static void *raw_realloc(void *context, void *block, size_t bytes) {
  uint32_t previous = count_as(CLASS_PYTHON_LARGE);
  void *moved = raw.realloc(context, block, bytes);
  count_as(previous);
  return moved;
}

static void raw_free(void *context, void *block) {
  uint32_t previous = count_as(CLASS_PYTHON_LARGE);
  raw.free(context, block);
  count_as(previous);
}

bool are_python_hooks_in_place(void) {
  void (*get)(int, struct python_allocator *) = dlsym(RTLD_DEFAULT, "PyMem_GetAllocator");
  struct python_allocator installed;
  get(DOMAIN_RAW, &installed);
  return installed.malloc == raw_malloc;
}

static int64_t own_live_blocks(void) {
  int64_t blocks = 0;
  for (unsigned size_class = 0; size_class < 2 * HEAP_CLASSES; size_class++)
    blocks += LOAD(shared->slots[self.slot][size_class].blocks);
  return blocks;
}

// Objects are counted only if they lie in pymalloc's usual arenas or come from malloc. Those of
// PYTHONMALLOC=mimalloc do neither, nor need those of an allocator that a program has installed.
void check_python_heap(void) {
  void *(*allocate)(size_t) = dlsym(RTLD_DEFAULT, "PyObject_Malloc");
  void (*release)(void *) = dlsym(RTLD_DEFAULT, "PyObject_Free");
  if (!observing()) return;
  int64_t blocks_before = own_live_blocks();
  void *object = allocate(1);
  bool is_counted = !object || in_arena(object) || own_live_blocks() != blocks_before;
  release(object);
  shared->header.has_unread_python_heap = has_unread_python_heap = !is_counted;
}

// Does nothing if the hooks are in place.
static void install_hooks(void) {
  if (are_python_hooks_in_place()) return;
  void (*get)(int, struct python_allocator *) = dlsym(RTLD_DEFAULT, "PyMem_GetAllocator");
  void (*set)(int, struct python_allocator *) = dlsym(RTLD_DEFAULT, "PyMem_SetAllocator");
  struct python_allocator installed;
  get(DOMAIN_RAW, &raw);
  for (int domain = DOMAIN_RAW; domain <= DOMAIN_OBJ; domain++) {
    get(domain, &installed);
    if (installed.malloc == raw.malloc) {
      set(domain, &(struct python_allocator){installed.context, raw_malloc, raw_calloc, raw_realloc,
                                             raw_free});
    } else {
      small = installed;
      set(domain, &(struct python_allocator){installed.context, small_malloc, small_calloc,
                                             small_realloc, small_free});
    }
  }
}

// With PYTHONMALLOC set, CPython replaces the hooks as it starts, so this is called afterwards.
void hook_python(void) {
  check_python_heap();
  if (!has_unread_python_heap) install_hooks();
}

// Runs before the interpreter starts, so that no arena and no large object is missed.
void start_python_heap(void) {
  void (*get)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_GetArenaAllocator");
  void (*set)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_SetArenaAllocator");
  if (!get || !set) return;
  interpreter_address = (uintptr_t)get;
  small_random = (uint64_t)clock_ns(CLOCK_MONOTONIC);
  get(&arena_source);
  set(&(struct arena_allocator){arena_source.context, allocate_arena, free_arena});
  install_hooks();
}
