// Hooks the private pools of ONNX Runtime, Arrow and polars, whose blocks malloc never sees.
//
// A hook passes its arguments on unchanged, and so changes nothing of how the pool uses memory. It
// goes in only where the library is laid out as in the releases that were tested.
#include <errno.h>
#include <string.h>

#include "core/pools.h"

enum role { ALLOCATE, RESIZE, RELEASE_BLOCK, ROLES };
enum { MOST_VTABLES = 16, MOST_IMAGES = 32, MOST_CHANGED_SLOTS = 128 };

// A process may load several copies of a library. An object's vtable tells which one it is from.
static struct hooked_class {
  void **vtable;
  void *originals[ROLES];
  unsigned pool;
} classes[MOST_VTABLES];
static unsigned class_count;

static const struct hooked_class *class_of_object(void *object) {
  const struct hooked_class *class = &classes[LOAD_ACQUIRE(class_count) - 1];
  while (class > classes && class->vtable != *(void ***)object) class--;
  return class;
}

// What the pool takes from malloc or mmap during this call is its own memory. If the call throws,
// the mark stays, so it counts only in a stack that still has this frame.
#define INSIDE(pool_number, call)                            \
  do {                                                       \
    self.pool = (uint8_t)(pool_number);                      \
    self.pool_frame = (uintptr_t)__builtin_frame_address(0); \
    call;                                                    \
    self.pool = 0;                                           \
  } while (0)

// ---- ONNX Runtime

// The same class serves a GPU, whose blocks are not the host's memory and cannot be read from it.
static bool is_on_host(void *arena, void *block) {
  enum { REMEMBERED_ARENAS = 64, ON_HOST = 1 };
  static uintptr_t known[REMEMBERED_ARENAS];
  uintptr_t *place = &known[mix(0, (uintptr_t)arena) % REMEMBERED_ARENAS], answer = LOAD(*place);
  if ((answer & ~(uintptr_t)ON_HOST) != (uintptr_t)arena) {
    int saved_errno = errno;
    STORE(*place, answer = (uintptr_t)arena | page_is_readable((uintptr_t)block));
    errno = saved_errno;
  }
  return answer & ON_HOST;
}

static void *arena_allocate(void *arena, size_t bytes) {
  const struct hooked_class *class = class_of_object(arena);
  void *block;
  INSIDE(class->pool,
         block = ((__typeof__(&arena_allocate))class->originals[ALLOCATE])(arena, bytes));
  if (block && is_on_host(arena, block))
    add_pool_block(class->pool, block, bytes, __builtin_return_address(0));
  return block;
}

static void arena_release(void *arena, void *block) {
  const struct hooked_class *class = class_of_object(arena);
  remove_pool_block(class->pool, block);
  INSIDE(class->pool, ((__typeof__(&arena_release))class->originals[RELEASE_BLOCK])(arena, block));
}

// ---- Arrow. Its methods return a Status, which is one pointer, and null for success.

#ifdef __aarch64__
// The place for a C++ object that is returned travels in x8. These move it to and from the first
// argument, where x86-64 has it. `hint 34` marks the target of an indirect call.
#define WITH_STATUS_FIRST(hook)                                                     \
  __asm__(".pushsection .text; .balign 4; .type " #hook "_entry, %function; " #hook \
          "_entry: hint 34; mov x5, x4; mov x4, x3; mov x3, x2; mov x2, x1; "       \
          "mov x1, x0; mov x0, x8; b " #hook "; .popsection");                      \
  __attribute__((visibility("hidden"))) void hook##_entry(void)
#define ENTRY_OF(hook) hook##_entry
__asm__(
    ".pushsection .text; .balign 4; .type call_for_status, %function; call_for_status: "
    "mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3; mov x3, x4; mov x4, x5; "
    "mov x16, x6; br x16; .popsection");
__attribute__((visibility("hidden"))) void call_for_status(void **, void *, uint64_t, uint64_t,
                                                           uint64_t, uint64_t, void *);
WITH_STATUS_FIRST(arrow_allocate);
WITH_STATUS_FIRST(arrow_resize);
#else
#define ENTRY_OF(hook) hook
static void call_for_status(void **status, void *pool, uint64_t first, uint64_t second,
                            uint64_t third, uint64_t fourth, void *method) {
  ((void (*)(void **, void *, uint64_t, uint64_t, uint64_t, uint64_t))method)(
      status, pool, first, second, third, fourth);
}
#endif

__attribute__((used)) void **arrow_allocate(void **status, void *pool, size_t bytes,
                                            size_t alignment, void **block) {
  const struct hooked_class *class = class_of_object(pool);
  INSIDE(class->pool, call_for_status(status, pool, bytes, alignment, (uintptr_t)block, 0,
                                      class->originals[ALLOCATE]));
  if (!*status) add_pool_block(class->pool, *block, bytes, __builtin_return_address(0));
  return status;
}

__attribute__((used)) void **arrow_resize(void **status, void *pool, size_t old_bytes, size_t bytes,
                                          size_t alignment, void **block) {
  const struct hooked_class *class = class_of_object(pool);
  size_t counted_bytes = remove_pool_block(class->pool, *block);
  INSIDE(class->pool, call_for_status(status, pool, old_bytes, bytes, alignment, (uintptr_t)block,
                                      class->originals[RESIZE]));
  add_pool_block(class->pool, *block, *status ? counted_bytes : bytes, __builtin_return_address(0));
  return status;
}

static void arrow_release(void *pool, void *block, size_t bytes, size_t alignment) {
  const struct hooked_class *class = class_of_object(pool);
  remove_pool_block(class->pool, block);
  INSIDE(class->pool, ((__typeof__(&arrow_release))class->originals[RELEASE_BLOCK])(
                          pool, block, bytes, alignment));
}

// ---- polars, which calls its own copy of jemalloc through its table of addresses

enum { SDALLOCX, DALLOCX, FREE, MALLOC, CALLOC, MALLOCX, REALLOC, RALLOCX, JEMALLOC_FUNCTIONS };

static unsigned polars_pool;
static void *jemalloc[JEMALLOC_FUNCTIONS];

// None takes more than three arguments, and one that takes fewer ignores the rest.
HOT void *call_jemalloc(unsigned function, uintptr_t first, uintptr_t second, uintptr_t third) {
  void *block;
  INSIDE(polars_pool, block = ((void *(*)(uintptr_t, uintptr_t, uintptr_t))jemalloc[function])(
                          first, second, third));
  return block;
}

HOT void *polars_allocate(unsigned function, size_t first, size_t second, size_t bytes) {
  void *block = call_jemalloc(function, first, second, 0);
  add_pool_block(polars_pool, block, bytes, __builtin_return_address(0));
  return block;
}

HOT void *polars_resize(unsigned function, void *old, size_t bytes, int flags) {
  size_t old_bytes = remove_pool_block(polars_pool, old);
  void *block = call_jemalloc(function, (uintptr_t)old, bytes, (unsigned)flags);
  bool has_failed = !block && bytes;
  add_pool_block(polars_pool, has_failed ? old : block, has_failed ? old_bytes : bytes,
                 __builtin_return_address(0));
  return block;
}

HOT void polars_release(unsigned function, void *block, uintptr_t second, uintptr_t third) {
  remove_pool_block(polars_pool, block);
  call_jemalloc(function, (uintptr_t)block, second, third);
}

static void *polars_malloc(size_t bytes) { return polars_allocate(MALLOC, bytes, 0, bytes); }

static void *polars_calloc(size_t count, size_t bytes) {
  return polars_allocate(CALLOC, count, bytes, count * bytes);
}

static void *polars_mallocx(size_t bytes, int flags) {
  return polars_allocate(MALLOCX, bytes, (unsigned)flags, bytes);
}

static void *polars_realloc(void *old, size_t bytes) {
  return polars_resize(REALLOC, old, bytes, 0);
}

static void *polars_rallocx(void *old, size_t bytes, int flags) {
  return polars_resize(RALLOCX, old, bytes, flags);
}

static void polars_sdallocx(void *block, size_t bytes, int flags) {
  polars_release(SDALLOCX, block, bytes, (unsigned)flags);
}

static void polars_dallocx(void *block, int flags) {
  polars_release(DALLOCX, block, (unsigned)flags, 0);
}

static void polars_free(void *block) { polars_release(FREE, block, 0, 0); }

// ---- Putting the hooks in. Those on releases go first, so that no counted block is missed by
// them.

// Every slot that was ever changed, so that a live service can be given its own functions back.
static struct changed_slot {
  void **slot, *original, *hook;
} changed[MOST_CHANGED_SLOTS];
static unsigned changed_count;
static bool are_hooks_out;
PER_PROCESS static bool is_busy;

static void lock_hooks(void) {
  for (unsigned turn = 0; __atomic_exchange_n(&is_busy, true, __ATOMIC_ACQUIRE);)
    let_others_run(turn++);
}

static bool hook_slot(const struct image *image, void **slot, void *hook) {
  if (changed_count == MOST_CHANGED_SLOTS) return false;
  changed[changed_count++] = (struct changed_slot){slot, *slot, hook};
  return write_slot(image, slot, hook);
}

void set_pool_hooks(bool is_wanted) {
  lock_hooks();
  are_hooks_out = !is_wanted;
  for (const struct changed_slot *each = changed; each < changed + changed_count; each++) {
    void *old = is_wanted ? each->original : each->hook;
    struct image image;  // the library may have been unloaded
    if (find_image((uintptr_t)each->slot, &image) && *each->slot == old)
      write_slot(&image, each->slot, is_wanted ? each->hook : each->original);
  }
  STORE_RELEASE(is_busy, false);
}

static void hook_class(const struct image *image, const char *pool_name, void **vtable,
                       const unsigned slots[ROLES], void *const hooks[ROLES]) {
  if (class_count == MOST_VTABLES) return;
  struct hooked_class *class = &classes[class_count];
  *class = (struct hooked_class){.vtable = vtable, .pool = number_pool(pool_name, false)};
  for (unsigned role = 0; role < ROLES; role++) class->originals[role] = vtable[slots[role]];
  STORE_RELEASE(class_count, class_count + 1);
  for (unsigned role = ROLES; role--;)
    if (hooks[role] && !hook_slot(image, vtable + slots[role], hooks[role])) return;
  number_pool(pool_name, true);
}

// Streams put two methods before Free in 1.23, and each later method came after it.
static void hook_onnxruntime(const struct image *image, const char *pool_name) {
  enum { SLOTS_UP_TO_1_22 = 7, SLOTS_IN_1_32 = 13 };
  unsigned count;
  void **vtable = find_vtable(image, "N11onnxruntime8BFCArenaE", &count);
  if (!vtable || count < SLOTS_UP_TO_1_22 || count > SLOTS_IN_1_32) return;
  hook_class(image, pool_name, vtable, (unsigned[]){2, 0, count == SLOTS_UP_TO_1_22 ? 3 : 5},
             (void *[]){arena_allocate, NULL, arena_release});
}

// With fewer methods, it is from before they took an alignment. The system's pool uses malloc.
static void hook_arrow(const struct image *image, const char *pool_name) {
  enum { SLOTS_IN_14 = 11, SLOTS_IN_27 = 12 };
  static const char *const types[] = {"N5arrow18MimallocMemoryPoolE",
                                      "N5arrow18JemallocMemoryPoolE"};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    unsigned count;
    void **vtable = find_vtable(image, types[i], &count);
    if (vtable && count >= SLOTS_IN_14 && count <= SLOTS_IN_27)
      hook_class(image, pool_name, vtable, (unsigned[]){2, 3, 4},
                 (void *[]){ENTRY_OF(arrow_allocate), ENTRY_OF(arrow_resize), arrow_release});
  }
}

// On Arm these calls are direct, so there are no slots.
static void hook_polars(const struct image *image, const char *pool_name) {
  static const char *const names[] = {"sdallocx", "dallocx", "free",    "malloc",
                                      "calloc",   "mallocx", "realloc", "rallocx"};
  static void *const hooks[] = {polars_sdallocx, polars_dallocx, polars_free,    polars_malloc,
                                polars_calloc,   polars_mallocx, polars_realloc, polars_rallocx};
  if (polars_pool) return;
  find_local_functions(image, "_rjem_", names, jemalloc, JEMALLOC_FUNCTIONS);
  if (!jemalloc[MALLOC] || !next_slot_with(image, jemalloc[MALLOC], NULL) || !jemalloc[SDALLOCX] ||
      !next_slot_with(image, jemalloc[SDALLOCX], NULL))
    return;
  polars_pool = number_pool(pool_name, false);
  for (unsigned i = 0; i < JEMALLOC_FUNCTIONS; i++)
    for (void **slot = NULL; jemalloc[i] && (slot = next_slot_with(image, jemalloc[i], slot));)
      if (!hook_slot(image, slot, hooks[i])) return;
  number_pool(pool_name, true);
}

static const struct library {
  const char *file_prefix, *pool_name;
  void (*hook)(const struct image *, const char *);
} libraries[] = {
    {"libonnxruntime.", "onnxruntime", hook_onnxruntime},
    {"libonnxruntime-", "onnxruntime", hook_onnxruntime},  // as auditwheel renames it
    {"onnxruntime_pybind11_state.", "onnxruntime", hook_onnxruntime},
    {"libarrow.so", "Arrow", hook_arrow},
    {"libarrow-", "Arrow", hook_arrow},
    {"polars.abi3.", "polars", hook_polars},
    {"_polars_runtime", "polars", hook_polars},
};

// A forked child meets its parent's libraries anew, with the hooks already in them.
static bool is_new(uintptr_t bias) {
  static uintptr_t seen[MOST_IMAGES];
  static unsigned seen_count;
  for (unsigned i = 0; i < seen_count; i++)
    if (seen[i] == bias) return false;
  if (seen_count == MOST_IMAGES) return false;
  seen[seen_count++] = bias;
  return true;
}

// Looks at a library when a stack first passes through it. Its code is then running, so it is
// relocated and cannot be unloaded. That is as it starts, or at the latest as its pool first grows.
void hook_pools_in(const char *path, uintptr_t address) {
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  const struct library *library = libraries, *end = libraries + sizeof libraries / sizeof *library;
  while (library < end && strncmp(name, library->file_prefix, strlen(library->file_prefix)))
    library++;
  bool is_program = !*path;  // which may have ONNX Runtime linked into it, as Rust's often do
  if (library == end && !is_program) return;
  if (!is_program) number_pool(library->pool_name, false);
  struct image image;
  if (!find_image(address, &image)) return;
  lock_hooks();
  if (is_program) library = libraries;
  if (!are_hooks_out && is_new(image.bias)) library->hook(&image, library->pool_name);
  STORE_RELEASE(is_busy, false);
}
