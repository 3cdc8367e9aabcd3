// Runs the watcher: a thread that does, in a program with no agent, what the agent would. It closes
// windows, has garbage collected, and takes the last checkpoint when told to or at exit.
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

// A process that ends sooner than this leaves nothing to read, and costs next to nothing.
#define SHARED_FROM_NS (100 * MS)
#define LEAST_START_UP_NS (20 * MS)
#define LEAST_STACK_BYTES (2 << 20)
#define TRIALS_NAP_NS (2 * MS)
#define LIFE_CHECK_NS (1000 * MS)
// How long an exiting process waits for the supervisor to scan its memory.
#define FAREWELL_PATIENCE_NS (45000 * MS)
// The watcher may be in Python, and waiting for a lock that the thread which stops it holds.
#define STOP_PATIENCE_NS (2000 * MS)

enum stop_request { NO_STOP, STOP_ASKED, STOP_ACCEPTED };

PER_PROCESS static struct {
  int64_t born_ns, window_began_ns, window_iteration;
  pid_t pid, thread_id;
  pthread_t thread;
  uint32_t stop_request;
  bool is_started;  // `is_running` has been set for the present thread
  bool is_running, is_finishing, is_born_in_trials;
} life;

static void sleep_ns(int64_t ns) {
  syscall(SYS_futex, &life.stop_request, FUTEX_WAIT_PRIVATE, NO_STOP, &(struct timespec){0, ns});
}

// The watcher accepts a request, or its sender withdraws it, and only one of them can succeed.
static bool settle_stop_request(enum stop_request outcome) {
  uint32_t asked = STOP_ASKED;
  return __atomic_compare_exchange_n(&life.stop_request, &asked, outcome, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
}

// A long stretch with few iterations still gets its checkpoints; one with none needs none.
void keep_windows(int64_t now_ns) {
  struct header *header = &shared->header;
  if (LOAD(header->counted_by) == BY_NOTHING) {
    bool has_begun = policy.counter == BY_CLOCK || LOAD(board->begun);
    if (now_ns - life.born_ns > LEAST_START_UP_NS && !python_is_starting() && has_begun &&
        !jvm_is_starting())
      count_by(policy.counter);
    return;
  }
  int64_t iteration = leakhunt_iterations();
  if (iteration == life.window_iteration) return;
  bool is_overdue = now_ns - life.window_began_ns > LONGEST_WINDOW_NS;
  collect_python_garbage(false);
  // A program that counts for itself closes its windows between two iterations, where it can.
  if (is_overdue || LOAD(header->counted_by) <= BY_ALL_REQUESTS) close_window_if_due(is_overdue);
  life.window_iteration = iteration;
  if (is_overdue) life.window_began_ns = now_ns;
}

static bool finish(void) {
  if (__atomic_exchange_n(&life.is_finishing, true, __ATOMIC_ACQ_REL)) return false;
  collect_python_garbage(true);
  collect_java_garbage(true);
  leakhunt_checkpoint(true);
  return true;
}

// Returns the supervisor's next order, or the same one if its patience runs out.
static enum order await_order_after(enum order last) {
  int64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + FAREWELL_PATIENCE_NS;
  while (LOAD(shared->header.order) == last && clock_ns(CLOCK_MONOTONIC) < deadline_ns)
    sleep_ns(5 * MS);
  return (enum order)LOAD_ACQUIRE(shared->header.order);
}

static void obey(bool is_exiting) {
  enum order order = await_order_after(FINISH);
  if (order == INSPECT) {
    inspect_python(is_exiting);
    STORE_RELEASE(shared->header.phase, ANSWERED);
    if (!is_exiting) order = await_order_after(INSPECT);
  }
  if (order != RESUME || is_exiting) return STORE_RELEASE(shared->header.phase, RELEASED);
  STORE_RELEASE(life.is_finishing, false);
  leakhunt_resume();
}

// Says whether the watcher measures this process. A vfork's child only shares its parent's memory.
bool is_watched(void) {
  return getpid() == life.pid && observing() && LOAD(shared->header.counted_by) != BY_NOTHING;
}

// Takes the last checkpoint as the process exits, and if the supervisor wants this "farewell",
// waits to be inspected. Recording stops first: what teardown frees was still held until the end.
void say_farewell(void) {
  struct header *header = &shared->header;
  if (!is_watched()) return;
  STORE(header->is_exiting, true);
  if (policy.spares_service) {  // its latest checkpoint will have to do
    stop_recording();
    return STORE_RELEASE(header->phase, MEASURED);
  }
  bool is_first = finish();
  stop_recording();
  if (!is_first || !LOAD(header->wants_farewell)) return;
  int64_t order = CARRY_ON;
  __atomic_compare_exchange_n(&header->order, &order, FINISH, false, __ATOMIC_RELAXED,
                              __ATOMIC_RELAXED);
  obey(true);
}

// Registers the exit handler. This is done late, so that it runs before globals' destructors.
void watch_for_exit(void) {
  static bool is_registered;
  if (!__atomic_exchange_n(&is_registered, true, __ATOMIC_RELAXED)) atexit(say_farewell);
}

// A process that is born during the trials has no measurement to finish.
static void attend_trials(void) {
  if (!share_tables()) return;
  if (!__atomic_exchange_n(&life.is_finishing, true, __ATOMIC_ACQ_REL)) {
    life.is_born_in_trials = true;
    count_by(policy.counter);
    leakhunt_checkpoint(true);
  }
  leakhunt_attend_trials();
  // Its imports would fill the table of sites, if every block of theirs had its stack taken.
  if (life.is_born_in_trials) pause_trials(has_been_importing());
}

// The supervisor holds a lock on the spool for as long as it lives.
static void look_for_supervisor(void *result) {
  bool *is_alive = result;
  long folder = open_privately(spool_folder, O_RDONLY | O_DIRECTORY);
  if (folder < 0) {  // after a chroot the spool is out of sight too
    // A supervisor that injected the probe may have its pid in another namespace.
    *is_alive = errno != ENOENT ||
                (!is_injected && (kill((pid_t)board->supervisor_pid, 0) == 0 || errno != ESRCH));
    return;
  }
  *is_alive = syscall(SYS_flock, folder, LOCK_SH | LOCK_NB) != 0;
  syscall(SYS_close, folder);
}

bool has_supervisor(void) {
  bool is_alive = true;
  enter_probe();
  lock_tables();
  unlock_in_service();
  with_own_descriptors(look_for_supervisor, &is_alive);
  relock_in_service();
  unlock_tables();
  leave_probe();
  return is_alive;
}

// After pthread_exit in main, the process ends with its last thread, and this must not be it.
static bool is_last_thread(void) {
  char status[4096];
  // This link goes with the main thread. Asking for it takes no descriptor from the program.
  if (readlink("/proc/self/exe", status, 1) >= 0) return false;
  return lock_and_read_small_file("/proc/self/status", status, sizeof status) &&
         strstr(status, "\nState:\tZ") && programs_threads_in(status) <= 1;
}

FILE *open_stat_without_watcher(void) {
  enum { FIELDS_FROM_NAME_TO_THREADS = 18 };
  char text[1280], *rest;
  if (getpid() != life.pid || !LOAD(life.is_running)) return NULL;
  lock_and_read_small_file("/proc/self/stat", text, sizeof text);
  char *field = strrchr(text, ')');
  for (int i = 0; field && i < FIELDS_FROM_NAME_TO_THREADS; i++) field = strchr(field + 1, ' ');
  FILE *stream = field ? fmemopen(NULL, sizeof text, "w+") : NULL;
  if (!stream) return NULL;
  long threads = strtol(field, &rest, 10);
  fprintf(stream, "%.*s %ld%s", (int)(field - text), text, threads - 1, rest);
  rewind(stream);
  return stream;
}

bool is_watcher_stopping(void) { return settle_stop_request(STOP_ACCEPTED) || is_last_thread(); }

// Windows are short at first, and there is no need to look far more often than they end.
void rest_watcher(int64_t longest_ns) {
  int64_t age_ns = clock_ns(CLOCK_MONOTONIC) - (LOAD(shared->header.began_ns) ?: life.born_ns);
  int64_t nap_ns = age_ns / 100 + TICK_NS / 2;
  sleep_ns(nap_ns < longest_ns ? nap_ns : longest_ns);
}

bool abandon_watcher(void) {
  if (!__atomic_exchange_n(&life.is_running, false, __ATOMIC_ACQUIRE)) return false;
  pthread_detach(pthread_self());
  return true;
}

static void *watch(void *unused) {
  (void)unused;
  self.is_watcher = true;
  pthread_setname_np(pthread_self(), "leakhunt");
  STORE(life.thread_id, (pid_t)syscall(SYS_gettid));
  if (is_injected || policy.spares_service) {
    for (unsigned turn = 0; !LOAD_ACQUIRE(life.is_started);) let_others_run(turn++);
    return watch_service(), NULL;
  }
  for (int64_t checked_ns = life.born_ns; !is_watcher_stopping();) {
    int64_t now_ns = clock_ns(CLOCK_MONOTONIC), age_ns = now_ns - life.born_ns;
    if (now_ns - checked_ns > LIFE_CHECK_NS) {
      checked_ns = now_ns;
      if (!has_supervisor()) {
        policy.ends_with_supervisor ? (void)kill(life.pid, SIGTERM) : stop_recording();
        return NULL;
      }
    }
    if (observing() && LOAD(board->trials.serial)) {
      attend_trials();
      sleep_ns(TRIALS_NAP_NS);
      continue;
    }
    if (observing() && !LOAD(life.is_finishing) && (age_ns < SHARED_FROM_NS || share_tables())) {
      if (LOAD(shared->header.order) == CARRY_ON) {
        install_labels_if_wanted();
        keep_windows(now_ns);
        tend_jvm();
      } else if (finish()) {
        obey(false);
      }
    }
    rest_watcher(50 * MS);
  }
  return NULL;
}

// Starts the watcher. If that fails, as in a new namespace of pids, the measurement ends here.
bool resume_watcher(void) {
  // Signals are the program's, and must go to its own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  STORE(life.stop_request, NO_STOP);
  STORE(life.is_started, false);
  enter_probe();
  // The program may have made the default too small for a thread that runs Python.
  pthread_attr_t attributes;
  size_t stack_bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  if (stack_bytes < LEAST_STACK_BYTES) pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
  bool is_started = pthread_create(&life.thread, &attributes, watch, NULL) == 0;
  pthread_attr_destroy(&attributes);
  leave_probe();
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  STORE_RELEASE(life.is_running, is_started);
  STORE_RELEASE(life.is_started, true);
  if (!is_started) say_farewell();
  return is_started;
}

bool start_watcher(void) {
  life.pid = getpid();
  life.window_began_ns = life.born_ns = clock_ns(CLOCK_MONOTONIC);
  return resume_watcher();
}

// Returns false if the watcher did not stop in time, and so goes on.
static bool join_watcher(void) {
  int64_t deadline_ns = clock_ns(CLOCK_REALTIME) + STOP_PATIENCE_NS;
  struct timespec deadline = {deadline_ns / (1000 * MS), deadline_ns % (1000 * MS)};
  enter_probe();
  bool is_joined = !pthread_timedjoin_np(life.thread, NULL, &deadline) ||
                   (!settle_stop_request(NO_STOP) && !pthread_join(life.thread, NULL));
  leave_probe();
  if (is_joined) await_thread_gone(LOAD(life.thread_id));
  return is_joined;
}

// Stops the watcher, and returns whether it did. It stays in a JVM, which has many threads anyway
// and must not lose one that has attached to it.
bool stop_watcher(void) {
  if (getpid() != life.pid || self.busy || has_jvm() || LOAD(life.is_finishing) ||
      pthread_equal(pthread_self(), life.thread) ||
      !__atomic_exchange_n(&life.is_running, false, __ATOMIC_ACQUIRE))
    return false;
  STORE(life.stop_request, STOP_ASKED);
  syscall(SYS_futex, &life.stop_request, FUTEX_WAKE_PRIVATE, 1);
  bool is_stopped = without_gil(join_watcher);
  if (!is_stopped) STORE_RELEASE(life.is_running, true);
  return is_stopped;
}
