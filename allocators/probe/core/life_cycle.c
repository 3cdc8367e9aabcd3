// Starts and stops the recording of a process under a policy, and starts it again after a fork.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "probe.h"

struct policy policy;
struct board *board;

// A process that has become another user can only read the board.
bool map_board(bool is_writable) {
  char path[4200];
  snprintf(path, sizeof path, "%s/board", spool_folder);
  long file = open_privately(path, is_writable ? O_RDWR : O_RDONLY);
  if (file < 0) return false;
  long address = syscall(SYS_mmap, board, sizeof *board, PROT_READ | (is_writable ? PROT_WRITE : 0),
                         MAP_SHARED | (board ? MAP_FIXED : 0), file, 0);
  syscall(SYS_close, file);
  if (address != -1) board = (struct board *)address;
  return address != -1;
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
  if (!real.is_overridden) learn_block_sizes();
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

static bool has_own_malloc, has_begun_late;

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
  shared->header.has_own_malloc = has_own_malloc || real.is_overridden;
  journal_facts();
  journal_command();
}

static void clear(char *start, char *end) { memset(start, 0, (size_t)(end - start)); }

#define CLEAR_SECTION(name)                        \
  ({                                               \
    extern char __start_##name[], __stop_##name[]; \
    clear(__start_##name, __stop_##name);          \
  })

// A live service's process may be brief, or have no judge. So its watcher names its files later.
static bool claim_file_if_due(void) {
  tables_pid = getpid();
  return policy.spares_service || claim_file();
}

static void begin_checkpoints(void) { policy.has_watcher ? start_watcher() : share_tables(); }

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
  int saved_errno = errno;
  bool goes_on = forking.was_recording && policy.follows_children;
  stop_recording();
  end_listing_in_child();
  // A live service's child must be fit for a recording that begins later.
  if (map_blank_tables() && (goes_on || policy.spares_service) && !self.busy) {
    CLEAR_SECTION(per_process);
    CLEAR_SECTION(per_recording);
    self = (struct thread){.first_class = self.first_class};
    if (goes_on) policy = board->for_others;
    if (goes_on && claim_file_if_due()) {
      start_tables();
      memcpy(shared->slots[0], inherited, sizeof inherited);
      shared->header.began_late = has_begun_late;
      shared->header.is_forked = recording = true;
      begin_checkpoints();
    } else if (policy.spares_service && policy.follows_children) {
      start_watcher();  // which begins when it can, or takes the hooks out
    } else if (is_injected) {
      leakhunt_attachment = DETACHED;
    }
  }
  errno = saved_errno;
}

// Only the first call does more than note where the agent is.
void prepare_process(const char *agent_path) {
  static bool is_prepared;
  if (!is_prepared) {
    is_prepared = true;
    look_up_once();
    if (is_known_python(python_version)) start_python_heap();
    start_thread_slots();
    is_wiped_in_child = ask_for_wiping();
    pthread_atfork(before_fork, after_fork, in_child);
  }
  if (interpreter_address && agent_path) await_python(agent_path);
  dlerror();  // a failed look-up of ours must not show up as the program's
}

// Returns false if the process cannot be recorded, which then runs as if there were no probe.
bool start_recording(const struct policy *chosen, const char *agent_path) {
  policy = *chosen;
  if (!map_blank_tables() || !claim_file_if_due()) {
    policy = (struct policy){0};
    return false;
  }
  note_main_stack();
  prepare_process(agent_path);
  start_tables();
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

// Gives the tables' memory back. A thread that is still on its way through a hook finds them empty.
bool discard_recording(void) {
  stop_recording();
  enter_probe();
  forget_java_samples();
  empty_pools();
  if (shared) lock_tables();
  bool was_locked = shared, is_blank = map_blank_tables();
  if (is_blank) {
    forget_shm();
    forget_arenas();
    CLEAR_SECTION(per_recording);
    restart_java_names();
    start_tables();
    stop_sampling();
    recount_slots();
  }
  if (was_locked) unlock_tables();
  leave_probe();
  return is_blank;
}

// Begins a recording in a process that is running. Its totals start from zero.
bool start_late_recording(void) {
  if (!discard_recording()) return false;
  tables_pid = getpid();
  shared->header.began_late = has_begun_late = true;
  STORE_RELEASE(recording, true);
  resume_sampling();
  return true;
}
