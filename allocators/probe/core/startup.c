// Finds the real allocator and the functions that the hooks wrap, and gives each thread a slot.
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

__thread struct thread self;
struct allocator real = {.malloc = first_malloc};

// The kernel blanks this page in every child, whose copy of the lock may be held. So the probe is
// off there even if no fork handler runs, as after a bare clone, and in those that run before ours.
#ifdef __x86_64__
#define LARGEST_PAGE_BYTES 4096
#else
#define LARGEST_PAGE_BYTES 65536
#endif
static _Alignas(LARGEST_PAGE_BYTES) bool wiped_page[LARGEST_PAGE_BYTES];
extern bool recording __attribute__((alias("wiped_page")));
bool is_wiped_in_child, is_injected;

// Sandboxes may refuse this advice. Older releases of qemu accept any, even nonsense, and ignore
// it.
bool ask_for_wiping(void) {
  return madvise(wiped_page, sizeof wiped_page, -1) &&
         !madvise(wiped_page, sizeof wiped_page, MADV_WIPEONFORK);
}

static enum { UNSTARTED, RESOLVING, RESOLVED } phase;
static pthread_key_t exit_key;
PER_PROCESS static bool slot_taken[THREAD_SLOTS];

void *next_function(const char *name) {
  int saved_errno = errno;
  void *function = is_injected ? programs_function(name) : dlsym(RTLD_NEXT, name);
  errno = saved_errno;
  return function;
}

// `wanted->start` holds the address to look for.
static int match_segment(struct dl_phdr_info *module, size_t size, void *wanted) {
  (void)size;
  struct span *span = wanted;
  for (int i = 0; i < module->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
    uintptr_t start = module->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_LOAD && span->start - start < segment->p_memsz) {
      *span = (struct span){start, start + segment->p_memsz};
      return 1;
    }
  }
  return 0;
}

struct span segment_around(void *address) {
  struct span span = {(uintptr_t)address, 0};
  dl_iterate_phdr(match_segment, &span);
  return span;
}

static void *find_next(const struct next *next) {
  void *function = next_function(next->name);
  // Another preloaded library's definition has no versions, and must not be passed over.
  if (!next->glibc_version ||
      !is_within(segment_around(function), next_function("gnu_get_libc_version")))
    return function;
  int saved_errno = errno;
  void *scope = is_injected ? RTLD_DEFAULT : RTLD_NEXT;
  function = dlvsym(scope, next->name, next->glibc_version) ?: function;
  errno = saved_errno;
  return function;
}

bool are_next_functions_known(void) { return phase == RESOLVED; }

// An allocator's constructor may call a hook before anything has been allocated.
void *look_up_next(const struct next *next) {
  return phase == RESOLVED ? next->function : find_next(next);
}

// Says whether this is the program's own code. One that only takes malloc's address has a stub
// there.
static bool defines_malloc(void *function) {
  Dl_info found;
  const ElfW(Sym) * symbol;
  return is_within(segment_around((void *)getauxval(AT_ENTRY)), function) &&
         dladdr1(function, &found, (void **)&symbol, RTLD_DL_SYMENT) && symbol &&
         symbol->st_shndx != SHN_UNDEF;
}

// The first allocation comes from the loader or a constructor, before any second thread.
bool start_probe(void) {
  if (phase != UNSTARTED) return phase == RESOLVED;
  phase = RESOLVING;
  extern struct next __start_next_functions[], __stop_next_functions[];
  for (struct next *next = __start_next_functions; next < __stop_next_functions; next++)
    next->function = find_next(next);
  struct allocator found = {
      .malloc = next_function("malloc"),
      .free = next_function("free"),
      .calloc = next_function("calloc"),
      .realloc = next_function("realloc"),
      .usable_size = next_function("malloc_usable_size"),
  };
  real = found;
  real.code = segment_around(found.malloc);
  real.is_glibc = is_within(real.code, next_function("gnu_get_libc_version"));
  real.leaves_links = !real.is_glibc && (next_function("mi_malloc") || next_function("tc_malloc"));
  real.is_overridden = defines_malloc(is_injected ? found.malloc : dlsym(RTLD_DEFAULT, "malloc"));
  phase = RESOLVED;
  return true;
}

// A slot keeps its counts when its thread ends, since only the sum over all slots has meaning.
static void release_slot(void *unused) {
  (void)unused;
  uint32_t slot = self.slot;
  self.slot = 0;
  refresh_counts();
  STORE_RELEASE(slot_taken[slot], false);
}

static void raise_slots_used(uint32_t slot) {
  int64_t used = LOAD(shared->header.slots_used);
  while (used <= slot && !__atomic_compare_exchange_n(&shared->header.slots_used, &used, slot + 1,
                                                      false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

void start_thread_slots(void) { pthread_key_create(&exit_key, release_slot); }

void recount_slots(void) {
  for (uint32_t slot = 1; slot < THREAD_SLOTS; slot++)
    if (LOAD(slot_taken[slot])) raise_slots_used(slot);
}

void register_thread(void) {
  if (!LOAD_ACQUIRE(recording) || self.busy) return;
  self.registered = true;
  enter_probe();
  self.id = (uint32_t)syscall(SYS_gettid);
  if (is_injected && (pid_t)self.id == tables_pid) note_main_stack();
  self.random = mix(self.id, (uint64_t)clock_ns(CLOCK_MONOTONIC));
  for (uint32_t slot = 1; slot < THREAD_SLOTS && !self.slot; slot++)
    if (!__atomic_exchange_n(&slot_taken[slot], true, __ATOMIC_ACQUIRE)) self.slot = slot;
  raise_slots_used(self.slot);
  if (self.slot) pthread_setspecific(exit_key, &self);
  leave_probe();
}
