// Python's heap, with pymalloc left on.
//
// Small objects: pymalloc already counts them, in the header of each pool, so a checkpoint
// reads those (see python_arenas.c) and the hooks only sample.
// Large objects: pymalloc passes them to the raw domain, whose hook makes malloc count them as
// Python's. Each byte is therefore counted once.
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "probe.h"

enum { DOMAIN_RAW, DOMAIN_MEM, DOMAIN_OBJ };
enum { SMALL_OBJECT_BYTES = 512 };

// This mirrors CPython's own, which is the same from 3.10 to 3.15.
struct python_allocator {
  void *context;
  void *(*malloc)(void *, size_t);
  void *(*calloc)(void *, size_t, size_t);
  void *(*realloc)(void *, void *, size_t);
  void (*free)(void *, void *);
};

uintptr_t interpreter_address;
bool has_unread_python_heap;

static void (*get_allocator)(int, struct python_allocator *);
static void (*set_allocator)(int, struct python_allocator *);
static struct python_allocator raw, small;
// The GIL guards these, which spares the hooks any TLS.
static uint64_t small_random = 1;
static int32_t countdowns[PYMALLOC_CLASSES];  // allocations to let pass before the next look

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

static struct python_allocator allocator_of(int domain) {
  struct python_allocator installed;
  get_allocator(domain, &installed);
  return installed;
}

bool are_python_hooks_in_place(void) { return allocator_of(DOMAIN_RAW).malloc == raw_malloc; }

// The context stays as it is, so a thread may call any mixture of the old functions and the new.
// That is why this needs no GIL. Where another tool has put its own hook on top, nothing changes.
static bool replace(int domain, const struct python_allocator *old, struct python_allocator new) {
  struct python_allocator installed = allocator_of(domain);
  new.context = installed.context;
  if (installed.malloc == old->malloc) set_allocator(domain, &new);
  return installed.malloc == old->malloc;
}

void hook_small_objects(bool is_wanted) {
  static const struct python_allocator hooks = {NULL, small_malloc, small_calloc, small_realloc,
                                                small_free};
  for (int domain = DOMAIN_MEM; domain <= DOMAIN_OBJ && small.malloc; domain++)
    replace(domain, is_wanted ? &small : &hooks, is_wanted ? hooks : small);
}

// Returns whether the raw domain was changed. Under PYTHONMALLOC=malloc, all three are raw.
static bool hook_raw_domains(bool is_wanted) {
  static const struct python_allocator hooks = {NULL, raw_malloc, raw_calloc, raw_realloc,
                                                raw_free};
  bool is_changed = false;
  for (int domain = DOMAIN_OBJ; domain >= DOMAIN_RAW; domain--)
    is_changed = replace(domain, is_wanted ? &raw : &hooks, is_wanted ? hooks : raw);
  return is_changed;
}

// Does nothing if the hooks are in place.
static void install_hooks(void) {
  if (are_python_hooks_in_place()) return;
  struct python_allocator objects = allocator_of(DOMAIN_OBJ), memory = allocator_of(DOMAIN_MEM);
  raw = allocator_of(DOMAIN_RAW);
  if (memory.malloc != raw.malloc && !(is_injected && small.malloc)) small = memory;
  hook_raw_domains(true);
  hook_small_objects(true);
  // Some profilers hook the objects' domain alone.
  if (objects.malloc != raw.malloc && objects.malloc != small.malloc)
    shared->header.lost_python_hooks = has_lost_python_hooks = true;
}

// With PYTHONMALLOC set, CPython replaces the hooks as it starts, so this is called afterwards.
void hook_python(void) {
  check_python_heap();
  if (!has_unread_python_heap) install_hooks();
}

void hook_python_heap(bool is_wanted) {
  static bool is_covered;  // by another tool's hook, which goes on calling ours
  hook_arenas(is_wanted);
  if (!is_wanted) {
    hook_small_objects(false);
    is_covered = !hook_raw_domains(false);
  } else if (!is_covered) {
    install_hooks();
  }
}

// Where the probe is preloaded, this runs before the interpreter starts, so that no arena and no
// large object is missed.
void start_python_heap(void) {
  get_allocator = dlsym(RTLD_DEFAULT, "PyMem_GetAllocator");
  set_allocator = dlsym(RTLD_DEFAULT, "PyMem_SetAllocator");
  interpreter_address = (uintptr_t)dlsym(RTLD_DEFAULT, "PyObject_GetArenaAllocator");
  small_random = (uint64_t)clock_ns(CLOCK_MONOTONIC);
  if (interpreter_address && !is_injected) hook_python_heap(true);
}
