// Has Python's garbage collected, as seldom as a verdict allows.
//
// A thread that so much as waits for the GIL shows in a dump of all threads, so the watcher has
// the main thread do the work wherever it can.
#include "python_host.h"

// How long the main thread has to take up a collection, before the watcher enters Python for it.
#define MAIN_THREAD_PATIENCE_NS (500 * MS)
#define USUAL_COLLECTION_NS (3 * MS)
// Collections rest for this many times their cost, and the lesser while the process is young: it
// may be killed at any time, and garbage that was never collected looks like a leak.
enum { YOUNG_COST_RATIO = 30, COST_RATIO = 100 };
// Under the agent, setup's objects are frozen, so collections are cheap and can rest for longer.
enum { LOOP_COST_RATIO = 167 };
// Before this version, a busy main thread overlooks a call that another thread leaves for it.
enum { FIRST_ATTENTIVE_MINOR = 13 };

PER_PROCESS bool is_collection_wanted;

PER_PROCESS static struct {
  bool is_collection_pending, is_main_thread_away;
  ssize_t full_collections;
  int64_t collection_cost_ns, collection_due_ns, wanted_since_ns;
} collector;

static void *result_of(void *function) {
  void *no_arguments = function ? Py_BuildValue("()") : NULL;
  void *result = no_arguments ? PyObject_Call(function, no_arguments, NULL) : NULL;
  Py_DecRef(no_arguments);
  return result;
}

// Returns whether there has been a full collection since the last call.
static bool note_full_collections(void) {
  enum { OLDEST_GENERATION = 2 };
  ssize_t before = collector.full_collections;
  void *generations = result_of(interpreter.read_collector_statistics),
       *oldest = generations ? PyList_GetItem(generations, OLDEST_GENERATION) : NULL,
       *count = oldest ? PyDict_GetItemString(oldest, "collections") : NULL;
  if (count) collector.full_collections = PyLong_AsSsize_t(count);
  Py_DecRef(generations);
  PyErr_Clear();
  return collector.full_collections != before;
}

static bool is_collector_off(void) {
  void *thresholds = result_of(interpreter.read_collector_thresholds),
       *first = thresholds ? PyTuple_GetItem(thresholds, 0) : NULL;
  bool is_off = !PyGC_IsEnabled() || (first && !PyLong_AsSsize_t(first));
  Py_DecRef(thresholds);
  PyErr_Clear();
  return is_off;
}

// A program that collects for itself leaves no old garbage, and may count on its generations. One
// that has turned the collector off really does keep its cycles, so they stay.
static void collect(bool is_forced) {
  struct header *header = &shared->header;
  int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID), before = LOAD(header->collected_bytes);
  self.is_collecting = true;
  // This cache keeps attribute names alive, and takes very long to fill. In 3.10, clearing it
  // makes types reuse their version tags, and another interpreter then finds the wrong methods.
  if (interpreter.minor_version > 10 || PyInterpreterState_Head() == PyInterpreterState_Main())
    PyType_ClearCache();
  STORE(header->is_collector_off, is_collector_off());
  if (!note_full_collections() || is_forced) {
    if (!LOAD(header->is_collector_off)) PyGC_Collect();
    note_collection(LOAD(header->collected_bytes) - before);
    note_full_collections();
    STORE(collector.collection_cost_ns, clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns);
  }
  self.is_collecting = false;
  int64_t released_bytes = LOAD(header->collected_bytes) - before;
  if (released_bytes > LOAD(header->most_collected_bytes))
    STORE(header->most_collected_bytes, released_bytes);
}

// The agent calls this function and the next, with the GIL held.
EXPORT void leakhunt_collect(void) {
  if (policy.forces_collections && is_python_adopted()) collect(true);
}

// Skipping a collection is safe, since the analysis follows each site's floor.
void collect_between_iterations(void) {
  static int64_t due_ns;
  int64_t now_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
  if (now_ns < due_ns) return;
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  leakhunt_collect();
  note_pause(began_ns);
  due_ns = now_ns + collector.collection_cost_ns * LOOP_COST_RATIO;
}

static void collect_and_rest(bool is_last) {
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  collect(is_last);
  if (!is_last) note_pause(began_ns);
  int64_t cost_ns = collector.collection_cost_ns ?: USUAL_COLLECTION_NS,
          now_ns = clock_ns(CLOCK_MONOTONIC);
  int64_t rest_ns = (now_ns - LOAD(shared->header.began_ns)) / 4;
  if (rest_ns < cost_ns * YOUNG_COST_RATIO) rest_ns = cost_ns * YOUNG_COST_RATIO;
  if (rest_ns > cost_ns * COST_RATIO) rest_ns = cost_ns * COST_RATIO;
  STORE(collector.collection_due_ns, now_ns + rest_ns);
  STORE(collector.wanted_since_ns, 0);
}

static int collect_on_main_thread(void *unused) {
  (void)unused;
  if (LOAD(collector.wanted_since_ns)) collect_and_rest(false);
  STORE(collector.is_main_thread_away, false);
  STORE(collector.is_collection_pending, false);
  return 0;
}

static void leave_call_for_main_thread(void) {
  if (!__atomic_exchange_n(&collector.is_collection_pending, true, __ATOMIC_RELAXED) &&
      Py_AddPendingCall(collect_on_main_thread, NULL))
    STORE(collector.is_collection_pending, false);
}

// Schedules a collection between two instructions, since this runs inside Python's allocator.
void offer_to_collect(void) {
  void *state = state_holding_gil();
  if (!state || state != main_thread_state()) return;
  STORE(is_collection_wanted, false);
  leave_call_for_main_thread();
}

// A program with one thread may count on its finalizers running there, so that thread is asked.
static void collect_on_a_fit_thread(bool is_last) {
  int threads = 0;
  for (void *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Main()); thread;
       thread = PyThreadState_Next(thread))
    threads++;
  STORE(collector.is_main_thread_away, true);
  is_last || threads > 2 ? collect_and_rest(is_last) : leave_call_for_main_thread();
}

// Returns false if the main thread cannot be counted on.
static bool ask_main_thread(int64_t now_ns) {
  bool is_enough = true;
  if (pass_gate()) {
    if (!LOAD(collector.wanted_since_ns)) STORE(collector.wanted_since_ns, now_ns);
    if (interpreter.minor_version >= FIRST_ATTENTIVE_MINOR)
      leave_call_for_main_thread();
    else
      STORE(is_collection_wanted, true);
    bool is_asked = interpreter.hooks_small_objects || LOAD(collector.is_collection_pending);
    // Newer threads come first. A lone thread that does not answer is making no garbage either.
    bool is_alone = PyInterpreterState_ThreadHead(PyInterpreterState_Main()) == main_thread_state();
    bool is_late = LOAD(collector.is_main_thread_away) ||
                   now_ns - LOAD(collector.wanted_since_ns) > MAIN_THREAD_PATIENCE_NS;
    is_enough = is_asked && (is_alone || !is_late);
  }
  leave_gate();
  return is_enough;
}

void collect_python_garbage(bool is_last) {
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  // A thread that calls exit from C may hold the GIL, for which the watcher may be waiting.
  if (!policy.forces_collections ||
      (!is_running_exit_handlers() && LOAD(shared->header.is_exiting)))
    return;
  bool is_due = now_ns > LOAD(collector.collection_due_ns) &&
                (LOAD(collector.wanted_since_ns) ||
                 is_collection_worthwhile(LOAD(collector.collection_cost_ns)));
  if (is_last || (is_due && !ask_main_thread(now_ns)))
    with_python(collect_on_a_fit_thread, is_last);
}
