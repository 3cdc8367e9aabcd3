// Finds the real allocator, starts the recording, and follows threads and forks.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
bool is_wiped_in_child;

// Sandboxes may refuse this advice. Older releases of qemu accept any, even nonsense, and ignore
// it.
static bool ask_for_wiping(void) {
  return madvise(wiped_page, sizeof wiped_page, -1) &&
         !madvise(wiped_page, sizeof wiped_page, MADV_WIPEONFORK);
}

static enum { UNSTARTED, RESOLVING, RESOLVED } phase;
static pthread_key_t exit_key;
PER_PROCESS static bool slot_taken[THREAD_SLOTS];

void *next_function(const char *name) {
  int saved_errno = errno;
  void *function = dlsym(RTLD_NEXT, name);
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
  function = dlvsym(RTLD_NEXT, next->name, next->glibc_version) ?: function;
  errno = saved_errno;
  return function;
}

bool are_next_functions_known(void) { return phase == RESOLVED; }

// An allocator's constructor may call a hook before anything has been allocated.
void *look_up_next(const struct next *next) {
  return phase == RESOLVED ? next->function : find_next(next);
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

void recount_slots(void) {
  for (uint32_t slot = 1; slot < THREAD_SLOTS; slot++)
    if (LOAD(slot_taken[slot])) raise_slots_used(slot);
}

void register_thread(void) {
  if (!LOAD_ACQUIRE(recording) || self.busy) return;
  self.registered = true;
  enter_probe();
  self.id = (uint32_t)syscall(SYS_gettid);
  self.random = mix(self.id, (uint64_t)clock_ns(CLOCK_MONOTONIC));
  for (uint32_t slot = 1; slot < THREAD_SLOTS && !self.slot; slot++)
    if (!__atomic_exchange_n(&slot_taken[slot], true, __ATOMIC_ACQUIRE)) self.slot = slot;
  raise_slots_used(self.slot);
  if (self.slot) pthread_setspecific(exit_key, &self);
  leave_probe();
}

static const char *const served[] = {
    "malloc",   "free",          "calloc",         "realloc",
    "memalign", "aligned_alloc", "posix_memalign", "malloc_usable_size"};
enum { SERVED = sizeof served / sizeof *served };

// Looked up once: a forked child must not enter the loader, which another thread may have been in.
static const char *servers[SERVED], *python_version = "";

static void look_up_once(void) {
  for (size_t i = 0; i < SERVED; i++) {
    Dl_info owner;
    servers[i] = dladdr(next_function(served[i]), &owner) ? owner.dli_fname : "";
  }
  const char *(*version)(void) = dlsym(RTLD_DEFAULT, "Py_GetVersion");
  if (version) python_version = version();
  find_unwinder_functions();
  start_held_bytes();
  look_for_java_launcher();
}

static void journal_facts(void) {
  for (size_t i = 0; i < SERVED; i++) {
    begin_record(RECORD_SERVER, strlen(served[i]) + 1 + strlen(servers[i]));
    journal_bytes(served[i], strlen(served[i]) + 1);
    journal_bytes(servers[i], strlen(servers[i]));
  }
  begin_record(RECORD_PYTHON_VERSION, strlen(python_version));
  journal_bytes(python_version, strlen(python_version));
}

// The process may be gone before the supervisor can ask /proc.
static void journal_command(void) {
  static char text[8192];
  long bytes = syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", text, sizeof text / 2);
  bytes = bytes > 0 ? bytes : 0;
  text[bytes++] = 0;
  bytes += (long)read_small_file("/proc/self/cmdline", text + bytes, sizeof text - (size_t)bytes);
  begin_record(RECORD_COMMAND, (size_t)bytes);
  journal_bytes(text, (size_t)bytes);
}

static bool has_own_malloc;

// A program's own definitions come before those of any preloaded library.
static void check_for_own_malloc(void) {
  void *(*allocate)(size_t) = dlsym(RTLD_DEFAULT, "malloc");
  void (*release)(void *) = dlsym(RTLD_DEFAULT, "free");
  struct count before[2 * HEAP_CLASSES] = {0}, after[2 * HEAP_CLASSES] = {0};
  sum_slots(before);
  void *block = allocate(1);
  sum_slots(after);
  release(block);
  shared->header.has_own_malloc = has_own_malloc = !memcmp(before, after, sizeof before);
}

static void start_tables(void) {
  start_journal();
  start_samples();
  start_sites();
  start_mappings();
  start_unwinder();
  start_python_frames();
  start_rates();
  restart_small_countdowns();
  shared->header.parent_pid = getppid();
  shared->header.hooks_python = interpreter_address != 0;
  shared->header.lost_python_hooks = has_lost_python_hooks;
  shared->header.has_unread_python_heap = has_unread_python_heap;
  shared->header.has_own_malloc = has_own_malloc;
  journal_facts();
  journal_command();
}

// The child's heap begins as a copy of this one.
static struct count inherited[2 * HEAP_CLASSES];

static __thread struct {
  uint32_t slot;
  bool was_recording;
} forking __attribute__((tls_model("initial-exec")));

static void after_fork(void) {
  end_programs_listing();
  self.slot = forking.slot;
  refresh_counts();
}

// With no slot every hook asks whether it is recording, so a child cannot count in its parent's.
static void before_fork(void) {
  if (!self.registered) register_thread();
  begin_programs_listing();  // so that the child does not inherit the loader's lock from the probe
  forking.slot = self.slot;
  forking.was_recording = recording;
  self.slot = 0;
  refresh_counts();
  if (!board || !recording) return;
  struct count totals[2 * HEAP_CLASSES] = {0};
  sum_slots(totals);
  memcpy(inherited, totals, sizeof totals);
}

// The child must neither write to its parent's counters nor wait for a lock that another thread
// held at the fork, so it gets blank tables. Under an agent, it then records nothing.
static void in_child(void) {
  extern char __start_per_process[], __stop_per_process[];
  int saved_errno = errno;
  bool goes_on = forking.was_recording && board && !self.busy;
  recording = false;
  end_listing_in_child();
  stop_sampling();
  if (map_blank_tables() && goes_on) {
    memset(__start_per_process, 0, (size_t)(__stop_per_process - __start_per_process));
    self = (struct thread){.first_class = self.first_class};
    if (claim_file()) {
      start_tables();
      memcpy(shared->slots[0], inherited, sizeof inherited);
      shared->header.is_forked = recording = true;
      start_watcher();
    }
  }
  errno = saved_errno;
}

__attribute__((constructor)) static void start_recording(void) {
  int saved_errno = errno;
  start_probe();
  const char *spool = getenv("LEAKHUNT_SPOOL"), *agent = getenv("LEAKHUNT_GUEST_AGENT");
  if (spool) snprintf(spool_folder, sizeof spool_folder, "%s", spool);
  if (spool && agent) open_board(spool);
  if (spool && (board || !agent) && map_blank_tables() && claim_file()) {
    look_up_once();
    if (is_known_python(python_version)) start_python_heap();
    start_tables();
    pthread_key_create(&exit_key, release_slot);
    is_wiped_in_child = ask_for_wiping();
    pthread_atfork(before_fork, after_fork, in_child);
    if (interpreter_address && board) await_python(agent);
    dlerror();                       // a failed look-up of ours must not show up as the program's
    STORE_RELEASE(recording, true);  // an earlier constructor may have started threads
    if (board) check_for_own_malloc();
    board ? start_watcher() : (void)share_tables();
  }
  errno = saved_errno;
}
