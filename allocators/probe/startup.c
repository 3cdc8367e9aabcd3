// Finds the real allocator, maps the shared memory, and follows threads and forks.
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

// The probe's private tables lie in the same file as the shared ones. All of its memory is
// then one constant, made resident at the start, that is easily taken out of RSS.
enum { PRIVATE_TABLE_BYTES = 4 << 20, EXEC_LIMIT = 1000 };
#define MAPPED_BYTES ((sizeof(struct shared) + PRIVATE_TABLE_BYTES + 0xffff) & ~0xffffull)

__thread struct thread self;
struct allocator real = {.malloc = first_malloc};
struct shared *shared;
bool recording;

static enum { UNSTARTED, RESOLVING, RESOLVED } phase;
static pthread_key_t exit_key;
static bool slot_taken[THREAD_SLOTS];

void *next_function(const char *name) {
  int saved_errno = errno;
  void *function = dlsym(RTLD_NEXT, name);
  errno = saved_errno;
  return function;
}

static int find_allocator_range(struct dl_phdr_info *module, size_t size, void *function) {
  (void)size;
  for (int i = 0; i < module->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
    uintptr_t start = module->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_LOAD && (uintptr_t)function - start < segment->p_memsz) {
      real.start = start;
      real.end = start + segment->p_memsz;
      return 1;
    }
  }
  return 0;
}

// The first allocation comes from the loader or a constructor, before any second thread.
bool start_probe(void) {
  if (phase != UNSTARTED) return phase == RESOLVED;
  phase = RESOLVING;
  struct allocator found = {
      .malloc = next_function("malloc"),
      .free = next_function("free"),
      .calloc = next_function("calloc"),
      .realloc = next_function("realloc"),
      .usable_size = next_function("malloc_usable_size"),
  };
  real = found;
  dl_iterate_phdr(find_allocator_range, found.malloc);
  uintptr_t glibc_only = (uintptr_t)next_function("gnu_get_libc_version");
  real.is_glibc = glibc_only >= real.start && glibc_only < real.end;
  real.leaves_links = !real.is_glibc && (next_function("mi_malloc") || next_function("tc_malloc"));
  phase = RESOLVED;
  return true;
}

void *reserve_table(size_t bytes) {
  static size_t used = (sizeof(struct shared) + 63) & ~(size_t)63;
  void *table = (char *)shared + used;
  used += (bytes + 63) & ~(size_t)63;
  if (used > MAPPED_BYTES) abort();  // the sizes are constants: any run shows this mistake
  return table;
}

// A slot keeps its counts when its thread ends, since only the sum over all slots has meaning.
static void release_slot(void *unused) {
  (void)unused;
  uint32_t slot = self.slot;
  self.slot = 0;
  refresh_counts();
  __atomic_store_n(&slot_taken[slot], false, __ATOMIC_RELEASE);
}

void register_thread(void) {
  if (!recording || self.busy) return;
  self.registered = true;
  enter_probe();
  self.id = (uint32_t)syscall(SYS_gettid);
  self.random = mix(self.id, (uint64_t)clock_ns(CLOCK_MONOTONIC));
  for (uint32_t slot = 1; slot < THREAD_SLOTS && !self.slot; slot++)
    if (!__atomic_exchange_n(&slot_taken[slot], true, __ATOMIC_ACQUIRE)) self.slot = slot;
  int64_t used = LOAD(shared->header.slots_used);
  while (used <= self.slot &&
         !__atomic_compare_exchange_n(&shared->header.slots_used, &used, self.slot + 1, false,
                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  if (self.slot) pthread_setspecific(exit_key, &self);
  leave_probe();
}

// The child must neither write to its parent's counters nor wait for a lock that another
// thread held at the fork, so it gets blank tables and records nothing.
static void detach_child(void) {
  if (!recording) return;
  recording = false;
  self.slot = 0;
  refresh_counts();
  stop_sampling();
  syscall(SYS_mmap, shared, MAPPED_BYTES, PROT_READ | PROT_WRITE,
          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// Files are named by process and exec, so that an exec does not overwrite what came before.
static bool map_shared_file(const char *spool, char *stem, size_t capacity) {
  char path[4200];
  long file = -1;
  for (int exec = 0; file < 0 && exec < EXEC_LIMIT; exec++) {
    snprintf(stem, capacity, "%s/%d-%d", spool, getpid(), exec);
    snprintf(path, sizeof path, "%s.tables", stem);
    file = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 && errno != EEXIST) return false;
  }
  // Space is claimed now: a page that a full disk could not supply later would be a SIGBUS.
  long address = -1;
  if (file >= 0 && posix_fallocate((int)file, 0, MAPPED_BYTES) == 0)
    address = syscall(SYS_mmap, NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_POPULATE, file, 0);
  syscall(SYS_close, file);
  if (address == -1) return false;
  shared = (struct shared *)address;
  return true;
}

static void journal_server(const char *function) {
  Dl_info owner;
  const char *path = dladdr(next_function(function), &owner) ? owner.dli_fname : "";
  begin_record(RECORD_SERVER, strlen(function) + 1 + strlen(path));
  journal_bytes(function, strlen(function) + 1);
  journal_bytes(path, strlen(path));
}

__attribute__((constructor)) static void start_recording(void) {
  static const char *const served[] = {
      "malloc",   "free",          "calloc",         "realloc",
      "memalign", "aligned_alloc", "posix_memalign", "malloc_usable_size"};
  static char stem[4096];
  int saved_errno = errno;
  start_probe();
  const char *spool = getenv("LEAKHUNT_SPOOL");
  if (spool && map_shared_file(spool, stem, sizeof stem)) {
    shared->header.probe_bytes = MAPPED_BYTES;
    shared->header.slots_used = 1;
    start_journal(stem);
    start_samples();
    start_sites();
    start_mappings();
    start_unwinder();
    start_python_frames();
    start_rates();
    for (size_t i = 0; i < sizeof served / sizeof *served; i++) journal_server(served[i]);
    flush_journal();
    pthread_key_create(&exit_key, release_slot);
    pthread_atfork(NULL, NULL, detach_child);
    start_python_heap();
    dlerror();  // a failed look-up of ours must not show up as the program's
    recording = true;
    __atomic_store_n(&shared->header.layout_version, LAYOUT_VERSION, __ATOMIC_RELEASE);
  }
  errno = saved_errno;
}
