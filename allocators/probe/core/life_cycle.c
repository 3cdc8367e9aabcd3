// Starts and stops the recording of a process under a policy, and starts it again after a fork.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>

#include "probe.h"

struct policy policy;
struct board *board;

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
  learn_block_sizes();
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

// Journals the command line, since the process may be gone before the supervisor can ask /proc.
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

// Notes whether the program defines malloc itself, which overrides any preloaded library.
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
  start_pools();
  restart_small_countdowns();
  shared->header.parent_pid = getppid();
  shared->header.counted_by = policy.counter == BY_LOOP ? BY_LOOP : BY_NOTHING;
  shared->header.hooks_python = interpreter_address != 0;
  shared->header.lost_python_hooks = has_lost_python_hooks;
  shared->header.has_unread_python_heap = has_unread_python_heap;
  shared->header.has_own_malloc = has_own_malloc;
  journal_facts();
  journal_command();
}

static void begin_checkpoints(void) { policy.has_watcher ? start_watcher() : (void)share_tables(); }

// The child's heap begins as a copy of this one.
static struct count inherited[2 * HEAP_CLASSES];

static __thread struct {
  uint32_t slot;
  bool was_recording;
} forking __attribute__((tls_model("initial-exec")));

static void after_fork(void) {
  if (forking.was_recording) end_fork_without_brief_thread();
  end_programs_listing();
  self.slot = forking.slot;
  refresh_counts();
}

// Gives up this thread's slot of counters, so that a child cannot count in its parent's.
static void before_fork(void) {
  if (!self.registered) register_thread();
  begin_programs_listing();  // so that the child does not inherit the loader's lock from the probe
  forking.slot = self.slot;
  forking.was_recording = recording;
  if (forking.was_recording) begin_fork_without_brief_thread();
  self.slot = 0;
  refresh_counts();
  if (!policy.follows_children || !recording) return;
  struct count totals[2 * HEAP_CLASSES] = {0};
  sum_slots(totals);
  memcpy(inherited, totals, sizeof totals);
}

// The child must neither write to its parent's counters nor wait for a lock that another thread
// held at the fork, so it gets blank tables even if it is not to be recorded.
static void in_child(void) {
  extern char __start_per_process[], __stop_per_process[];
  int saved_errno = errno;
  bool goes_on = forking.was_recording && policy.follows_children && !self.busy;
  stop_recording();
  end_listing_in_child();
  if (map_blank_tables() && goes_on) {
    memset(__start_per_process, 0, (size_t)(__stop_per_process - __start_per_process));
    self = (struct thread){.first_class = self.first_class};
    policy = board->for_others;
    if (claim_file()) {
      start_tables();
      memcpy(shared->slots[0], inherited, sizeof inherited);
      shared->header.is_forked = recording = true;
      begin_checkpoints();
    }
  }
  errno = saved_errno;
}

// Returns false if the process cannot be recorded, which then runs as if there were no probe.
bool start_recording(const struct policy *chosen, const char *agent_path) {
  if (!map_blank_tables() || !claim_file()) return false;
  policy = *chosen;
  look_up_once();
  if (is_known_python(python_version)) start_python_heap();
  start_tables();
  start_thread_slots();
  is_wiped_in_child = ask_for_wiping();
  pthread_atfork(before_fork, after_fork, in_child);
  if (interpreter_address && agent_path) await_python(agent_path);
  dlerror();                       // a failed look-up of ours must not show up as the program's
  STORE_RELEASE(recording, true);  // an earlier constructor may have started threads
  if (policy.has_watcher) check_for_own_malloc();
  inherit_shm(tables_pid);  // from the program that this process ran before
  begin_checkpoints();
  return true;
}

// Stops taking stacks and checkpoints, and leaves the tables as they stand.
void stop_recording(void) {
  STORE(recording, false);
  stop_sampling();
}
