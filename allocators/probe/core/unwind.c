// Walks the native stack.
//
// On x86-64 and aarch64, what each return address needs is worked out once and cached, so a frame
// costs a few loads, with no lock and no allocation. The walk stops at code that it does not know,
// such as a JIT's, and reads only stack that it has found to be mapped. Elsewhere libgcc walks.
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "frame_rules.h"
#include "probe.h"

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(UNWIND_WITH_LIBGCC)
#define CACHED_UNWINDER
#else
#include <unwind.h>
#endif

enum { CACHE_BITS = 15, PAGE_BYTES = 4096, WORD_BYTES = 8, LARGEST_FRAME_BYTES = 1 << 23 };
// An emulator maps other things right below the main stack, and makes that 8 MiB if it has no
// limit. A deeper call is treated as one on a stack that is not known, which is only slower.
enum { MAIN_STACK_BYTES = 8 << 20 };
enum { ROOMY_STACK_BYTES = 4 * sizeof(struct stack) };

// All that is known of one return address, in one word so that threads can share it.
union code_point {
  uint64_t word;
  struct {
    // These are in words. `return_offset` is from the top, and `bp_offset` from the return address.
    int64_t top_offset : 21, return_offset : 19, bp_offset : 8;
    uint64_t module : 11, base : 2, in_interpreter : 1, in_probe : 1, known : 1;
  };
};

// The check is the address, the word and the generation XORed: a torn entry matches nothing.
struct cache_entry {
  uint64_t check, word;
};

struct module {
  uintptr_t bias, start, end;
  const uint8_t *eh_frame_hdr;
  const char *path;
};

static struct cache_entry *cache;
static uint64_t generation;  // addresses mean something else after a dlclose
static struct {
  uintptr_t bias;
  uint64_t identity;
} modules[MODULE_CAPACITY];
PER_RECORDING static unsigned module_count;

// glibc 2.35's lock-free look-up. Its result is declared here so that older headers can build it.
struct found_object {
  uint64_t flags;
  void *start, *end;
  struct link_map *map;
  void *eh_frame_hdr;
  uint64_t reserved[7];
};
static int (*find_object)(void *address, struct found_object *);

// Empty on a thread that no hook saw start.
static __thread struct span own_stack __attribute__((tls_model("initial-exec")));

void note_own_stack(uintptr_t top, size_t bytes) {
  own_stack = (struct span){top - bytes + (size_t)getpagesize(), top};
}

// Checks for room, since a coroutine's or a signal handler's stack may be only a few KiB in all.
bool is_stack_roomy(void) {
  char *here = __builtin_frame_address(0);
  return is_within(own_stack, here) && is_within(own_stack, here - ROOMY_STACK_BYTES);
}

void find_unwinder_functions(void) { find_object = dlsym(RTLD_DEFAULT, "_dl_find_object"); }

// Call this on the main thread.
void note_main_stack(void) {
  extern void *__libc_stack_end;
  struct rlimit limit = {MAIN_STACK_BYTES, 0};
  getrlimit(RLIMIT_STACK, &limit);
  size_t bytes = limit.rlim_cur < MAIN_STACK_BYTES ? limit.rlim_cur : MAIN_STACK_BYTES;
  // The arguments and the environment lie above this point, and may take a quarter of the limit.
  note_own_stack((uintptr_t)__libc_stack_end, bytes / 4 * 3);
}

void start_unwinder(void) {
  STORE(cache, reserve_table(sizeof *cache << CACHE_BITS));
  ADD(generation, 1ull << MODULE_SHIFT);
}

EXPORT int dlclose(void *handle) {
  int result = NEXT(dlclose)(handle);
  ADD(generation, 1ull << MODULE_SHIFT);
  return result;
}

// `wanted->start` holds the address to look for, and the span that is found is its segment's.
// The kernel leaves gaps between the segments of the loader, and other libraries land in them.
static int match_module(struct dl_phdr_info *info, size_t size, void *wanted) {
  (void)size;
  struct module *module = wanted, found = {info->dlpi_addr, 0, 0, NULL, info->dlpi_name};
  for (int i = 0; i < info->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &info->dlpi_phdr[i];
    uintptr_t start = info->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_GNU_EH_FRAME) found.eh_frame_hdr = (const uint8_t *)start;
    if (segment->p_type == PT_LOAD && module->start - start < segment->p_memsz)
      found.start = start, found.end = start + segment->p_memsz;
  }
  if (!found.end) return 0;
  *module = found;
  return 1;
}

static bool find_module(uintptr_t address, struct module *module) {
  struct found_object found;
  module->start = address;
  if (!find_object) {
    if (!begin_probes_listing()) return false;
    bool is_found = dl_iterate_phdr(match_module, module);
    end_probes_listing();
    return is_found;
  }
  if (find_object((void *)address, &found)) return false;
  *module = (struct module){found.map->l_addr, (uintptr_t)found.start, (uintptr_t)found.end,
                            found.eh_frame_hdr, found.map->l_name};
  return true;
}

// The path is journalled now, because the library may be gone by the time of the report.
static unsigned number_module(const struct module *module, uintptr_t address) {
  uint64_t identity = module->bias, index = 0;
  for (const char *letter = module->path; *letter; letter++)
    identity = mix(identity, (uint8_t)*letter);
  lock_tables();
  while (index < module_count && modules[index].identity != identity) index++;
  bool is_new = index == module_count && index < MODULE_CAPACITY;
  if (is_new) {
    modules[module_count].bias = module->bias;
    modules[module_count++].identity = identity;
    note_module_owner((unsigned)index, module->path, (struct span){module->start, module->end});
    begin_record(RECORD_MODULE, sizeof index + strlen(module->path));
    journal_bytes(&index, sizeof index);
    journal_bytes(module->path, strlen(module->path));
  }
  unlock_tables();
  if (is_new) hook_pools_in(module->path, address);
  return (unsigned)index;
}

static bool contains(const struct module *module, uintptr_t address) {
  return address >= module->start && address < module->end;
}

COLD static union code_point study(uintptr_t address) {
  union code_point point = {0};
  struct module module;
  if (!find_module(address, &module)) return point;
  unsigned number = number_module(&module, address);
  if (number == MODULE_CAPACITY) return point;
  point.known = true;
  point.module = number % MODULE_CAPACITY;
  point.in_interpreter = contains(&module, interpreter_address);
  point.in_probe = contains(&module, (uintptr_t)study);
#ifdef CACHED_UNWINDER
  struct frame_rule rule = read_frame_rule(module.eh_frame_hdr, address);
  int64_t bp_from_return = rule.bp_offset ? rule.bp_offset - rule.return_offset : 0;
  point.top_offset = rule.top_offset / WORD_BYTES;
  point.return_offset = rule.return_offset / WORD_BYTES;
  point.bp_offset = bp_from_return / WORD_BYTES;
  if (point.top_offset * WORD_BYTES == rule.top_offset &&
      point.return_offset * WORD_BYTES == rule.return_offset &&
      point.bp_offset * WORD_BYTES == bp_from_return)
    point.base = rule.base;
#endif
  return point;
}

HOT union code_point look_up(uintptr_t address) {
  struct cache_entry *entry = &cache[address * 0x9e3779b97f4a7c15ull >> (64 - CACHE_BITS)];
  uint64_t key = address ^ LOAD(generation);
  // The word names a module, whose owner another thread may have only just noted.
  union code_point point = {LOAD_ACQUIRE(entry->word)};
  if (LIKELY((LOAD(entry->check) ^ point.word) == key)) return point;
  point = study(address);
  if (point.known) {
    STORE_RELEASE(entry->word, point.word);
    STORE(entry->check, key ^ point.word);
  }
  return point;
}

void note_module_at(uintptr_t address) { look_up(address); }

HOT void add_frame(struct stack *stack, uintptr_t address, union code_point point, uintptr_t top) {
  enum { LARGEST_HOOK_BYTES = 256 };
  if (point.in_probe) {
    bool is_there = top - self.pool_frame + LARGEST_HOOK_BYTES < 2 * LARGEST_HOOK_BYTES;
    stack->has_pool_frame |= is_there && stack->native_depth;
    return;
  }
  stack->native[stack->native_depth++] = (struct native_frame){
      address, (uint32_t)(top - stack->base), point.module, point.in_interpreter};
}

uint64_t encode_native_frame(const struct native_frame *frame) {
  return (uint64_t)frame->module << MODULE_SHIFT | (frame->address - modules[frame->module].bias);
}

#ifdef CACHED_UNWINDER

// Wrong frame information, or the end of a coroutine's own stack, must not become a crash.
COLD static bool move_readable(struct span *readable, uintptr_t address) {
  uintptr_t page = address & ~(uintptr_t)(PAGE_BYTES - 1);
  if (address - readable->start > LARGEST_FRAME_BYTES + (readable->end - readable->start) ||
      !page_is_readable(page))
    return false;
  *readable = (struct span){page, page + PAGE_BYTES};
  return true;
}

__attribute__((no_sanitize("address", "thread"))) HOT bool read_stack(struct span *readable,
                                                                      uintptr_t address,
                                                                      uintptr_t *value) {
  bool known = is_within(*readable, (void *)address);
  if (UNLIKELY(address % sizeof *value || (!known && !move_readable(readable, address))))
    return false;
  *value = *(const uintptr_t *)address;
  return true;
}

#ifdef __aarch64__
// Naming x30 makes the function save its return address before this point.
#define READ_REGISTERS(address, sp, bp)                   \
  __asm__ volatile("mov %2, x29; mov %1, sp; adr %0, ."   \
                   : "=&r"(address), "=&r"(sp), "=&r"(bp) \
                   :                                      \
                   : "x30")

// Pointer authentication signs saved return addresses. Processors without it ignore the hint.
HOT uintptr_t without_signature(uintptr_t address) {
  register uintptr_t link __asm__("x30") = address;
  __asm__("hint 7" : "+r"(link));  // xpaclri
  return link;
}
#else
#define READ_REGISTERS(address, sp, bp)                             \
  __asm__ volatile("mov %%rbp, %2; mov %%rsp, %1; lea 0(%%rip), %0" \
                   : "=a"(address), "=c"(sp), "=d"(bp))

HOT uintptr_t without_signature(uintptr_t address) { return address; }
#endif

__attribute__((noinline,
               no_sanitize("address", "thread"))) void unwind_native(struct stack *stack) {
  uintptr_t address, sp, bp;
  READ_REGISTERS(address, sp, bp);
  // Any other stack may have been unmapped in part since the last walk, so none is remembered.
  uintptr_t page = sp & ~(uintptr_t)(PAGE_BYTES - 1);
  struct span readable = {page,
                          is_within(own_stack, (void *)sp) ? own_stack.end : page + PAGE_BYTES};
  stack->base = sp;
  stack->native_depth = 0;
  while (stack->native_depth < NATIVE_DEPTH) {
    union code_point point = look_up(address);
    if (!point.known) return;
    uintptr_t top = (point.base == BASE_SP ? sp : bp) + (uintptr_t)(point.top_offset * WORD_BYTES);
    bool goes_on = point.base != BASE_UNKNOWN;
    if (UNLIKELY(point.base == BASE_SAVED_AT_BP)) goes_on = read_stack(&readable, top, &top);
    uintptr_t saved_return = top + (uintptr_t)(point.return_offset * WORD_BYTES);
    uintptr_t saved_bp =
        point.bp_offset ? saved_return + (uintptr_t)(point.bp_offset * WORD_BYTES) : 0;
    if (UNLIKELY(point.base == BASE_SAVED_AT_BP)) saved_bp = bp;
    goes_on = goes_on && top > sp;
    add_frame(stack, address, point, goes_on ? top : sp);
    // In rising order, since what is known to be readable only moves up.
    if (!goes_on || (saved_bp && !read_stack(&readable, saved_bp, &bp))) return;
    if (!read_stack(&readable, saved_return, &address)) return;
    // Into the call itself: the next instruction may belong to another line.
    address = without_signature(address) - 1;
    sp = top;
  }
}

#else

static __thread bool is_in_libgcc __attribute__((tls_model("initial-exec")));

// libgcc allocates here while it holds its lock of registered frames, which a walk would need.
EXPORT const void *_Unwind_Find_FDE(void *address, void *bases) {
  bool was_in_libgcc = is_in_libgcc;
  is_in_libgcc = true;
  const void *description = NEXT(_Unwind_Find_FDE)(address, bases);
  is_in_libgcc = was_in_libgcc;
  return description;
}

// libgcc reports each frame with its callee's top, so a frame's own top comes one call later.
static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *argument) {
  struct stack *stack = argument;
  uintptr_t address = _Unwind_GetIP(context) - 1, bottom = _Unwind_GetCFA(context);
  if (stack->native_depth)
    stack->native[stack->native_depth - 1].stack_height = (uint32_t)(bottom - stack->base);
  union code_point point = look_up(address);
  if (!point.known || stack->native_depth == NATIVE_DEPTH) return _URC_END_OF_STACK;
  add_frame(stack, address, point, bottom);
  return _URC_NO_REASON;
}

void unwind_native(struct stack *stack) {
  stack->base = (uintptr_t)__builtin_frame_address(0);
  stack->native_depth = 0;
  if (is_in_libgcc || !begin_probes_listing()) return;
  _Unwind_Backtrace(visit_frame, stack);
  end_probes_listing();
}

#endif
