// The watcher's work in a live service, which comes before the measurement.
//
// Whatever becomes of the supervisor or the spool, the service goes on. A probe that was injected
// then takes its hooks out. One that was preloaded rests until there is a judge again.
#include <pthread.h>

#include "probe.h"

// A monitored process that ends sooner is never looked at, and costs next to nothing.
#define MONITORED_FROM_NS (1000 * MS)
#define JUDGE_PATIENCE_NS (20000 * MS)
#define RETRY_NS (30000 * MS)
#define LIFE_CHECK_NS (500 * MS)
#define ATTACHED_NAP_NS (50 * MS)
#define MONITORED_NAP_NS (250 * MS)
#define CYCLES_REST_NS (100 * MS)

PER_PROCESS static struct {
  int64_t born_ns, checked_ns, retry_ns, cycles_due_ns;
  bool is_searching, is_leaving;
} service;
PER_RECORDING static bool is_announced;
static bool has_small_hooks = true;

bool is_called_off(void) { return LOAD(service.is_leaving) || is_python_exiting(); }

static bool has_judge(int64_t now_ns) {
  return !policy.is_monitored || now_ns - LOAD(board->supervisor_seen_ns) < JUDGE_PATIENCE_NS;
}

static void *search(void *unused) {
  (void)unused;
  pthread_setname_np(pthread_self(), "leakhunt search");
  self.is_searcher = true;
  inspect_python(false);
  ADD(shared->header.searches_done, 1);
  STORE_RELEASE(service.is_searching, false);
  return NULL;
}

// The search has a thread of its own, so that the measurement goes on meanwhile.
static void start_search(void) {
  pthread_t thread;
  STORE(shared->header.order, CARRY_ON);
  STORE(service.is_searching, true);
  enter_probe();
  if (pthread_create(&thread, NULL, search, NULL))
    STORE(service.is_searching, false);
  else
    pthread_detach(thread);
  leave_probe();
}

// A sample whose release could go unseen would look like a leak, so none may outlive the hooks.
static void set_small_hooks(bool is_wanted) {
  hook_small_objects(has_small_hooks = is_wanted);
  if (is_wanted) return;
  enter_probe();
  lock_tables();
  forget_samples(CLASS_PYTHON_SMALL, CLASS_PYTHON_SMALL + PYMALLOC_CLASSES);
  unlock_tables();
  leave_probe();
}

// The hooks are changed with the GIL held, so that no thread is still taking a sample through them.
static void tend_python(int64_t now_ns) {
  if (!is_python_adopted()) return;
  if (has_small_hooks != is_tracing()) with_python(set_small_hooks, is_tracing());
  install_labels_if_wanted();
  if (!has_small_hooks || now_ns < service.cycles_due_ns) return;
  with_python(look_for_cycles, false);
  service.cycles_due_ns = clock_ns(CLOCK_MONOTONIC) + CYCLES_REST_NS;
}

static void check_heap(bool unused) {
  (void)unused;
  check_python_heap();
}

static void begin_late(int64_t now_ns) {
  service.retry_ns = now_ns + RETRY_NS;
  if (!start_late_recording()) return;
  if (is_injected) enter_process();
  has_small_hooks |= is_injected;
  if (!is_python_adopted()) return;
  find_earlier_arenas();
  with_python(check_heap, false);
  want_labels();
}

static void write_journal(void) {
  enter_probe();
  lock_tables();
  flush_journal();
  unlock_tables();
  leave_probe();
}

static void measure(int64_t now_ns) {
  struct header *header = &shared->header;
  // A search holds Python's gate, and waiting there would stop the checkpoints.
  bool is_searching = LOAD_ACQUIRE(service.is_searching);
  if (is_injected) redirect_imports();
  if (LOAD(header->order) == FINISH && LOAD(header->phase) == RUNNING) leakhunt_checkpoint(true);
  if (LOAD(header->order) == INSPECT && !is_searching) return start_search();
  if (LOAD(header->phase) != RUNNING) return;
  if (!is_searching) tend_python(now_ns);
  keep_windows(now_ns);
  tend_jvm();
  write_journal();
}

static bool should_leave(int64_t now_ns) {
  if (!is_injected) return false;
  bool has_failed = !recording && service.retry_ns && !policy.is_monitored;
  if (service.is_leaving || has_failed || LOAD(shared->header.order) == RELEASE) return true;
  if (now_ns - service.checked_ns < LIFE_CHECK_NS) return false;
  service.checked_ns = now_ns;
  return !has_supervisor();
}

// Returns false if it must try again later.
static bool leave(void) {
  STORE(service.is_leaving, true);
  if (LOAD_ACQUIRE(service.is_searching) || !abandon_watcher()) return false;
  service = (__typeof__(service)){0};
  leave_process();
  return true;
}

static void take_turn(int64_t now_ns) {
  const struct header *header = &shared->header;
  bool is_searching = LOAD_ACQUIRE(service.is_searching);
  if (LOAD(header->order) == BEGIN_AGAIN) service.retry_ns = 0;
  // The next turn begins again, when the threads that were in a hook have left it.
  if (recording && (LOAD(header->order) == BEGIN_AGAIN || LOAD(header->journal_broken)))
    return stop_recording();
  bool is_old_enough = !policy.is_monitored || now_ns - service.born_ns >= MONITORED_FROM_NS;
  bool may_begin = is_old_enough && has_judge(now_ns) && !is_searching;
  if (!recording && may_begin && now_ns >= service.retry_ns) begin_late(now_ns);
  if (observing() && !is_announced && may_begin && !(is_announced = share_tables()))
    service.retry_ns = now_ns + RETRY_NS;
  if (observing() && is_announced) measure(now_ns);
}

void watch_service(void) {
  if (!prepare_service()) return (void)abandon_watcher();
  service.born_ns = service.born_ns ?: clock_ns(CLOCK_MONOTONIC);
  while (!is_watcher_stopping()) {
    int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
    if (LOAD(shared->header.is_exiting) || is_python_exiting()) {
      // Python, or the libraries, may be gone at any moment.
    } else if (!should_leave(now_ns)) {
      take_turn(now_ns);
    } else if (leave()) {
      return;
    }
    rest_watcher(policy.is_monitored ? MONITORED_NAP_NS : ATTACHED_NAP_NS);
  }
}
