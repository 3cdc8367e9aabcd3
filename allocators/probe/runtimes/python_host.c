// Calls into the program's CPython. Until the measurement is over it imports no file. It runs no
// code but the collector's and, in a server or a program that marks, the agent's labels.py.
//
// A thread that so much as waits for the GIL shows in a dump of all threads, so the watcher has
// the main thread do the work wherever it can.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

// How long the main thread has to take up a collection, before the watcher enters Python for it.
#define MAIN_THREAD_PATIENCE_NS (500 * MS)
#define USUAL_COLLECTION_NS (3 * MS)
// Collections rest for this many times their cost, and the lesser while the process is young: it
// may be killed at any time, and garbage that was never collected looks like a leak.
enum { YOUNG_COST_RATIO = 30, COST_RATIO = 100 };
// Under the agent, setup's objects are frozen, so collections are cheap and can rest for longer.
enum { LOOP_COST_RATIO = 167 };
enum { FILE_INPUT = 257, OLDEST_MINOR = 10, NEWEST_MINOR = 15 };
// Before this version, a busy main thread overlooks a call that another thread leaves for it.
enum { FIRST_ATTENTIVE_MINOR = 13 };

#define PYTHON_FUNCTIONS(X)                                               \
  X(int, Py_IsInitialized, void)                                          \
  X(int, Py_AddPendingCall, int (*)(void *), void *)                      \
  X(void, Py_DecRef, void *)                                              \
  X(void *, Py_BuildValue, const char *, ...)                             \
  X(int, PyGILState_Ensure, void)                                         \
  X(void *, PyThreadState_GetInterpreter, void *)                         \
  X(void *, PyGILState_GetThisThreadState, void)                          \
  X(void, PyGILState_Release, int)                                        \
  X(void *, PyEval_SaveThread, void)                                      \
  X(void, PyEval_RestoreThread, void *)                                   \
  X(void *, PyInterpreterState_Main, void)                                \
  X(void *, PyInterpreterState_Head, void)                                \
  X(void *, PyInterpreterState_ThreadHead, void *)                        \
  X(void *, PyThreadState_Next, void *)                                   \
  X(void *, PyImport_ImportModule, const char *)                          \
  X(void *, PyObject_GetAttrString, void *, const char *)                 \
  X(void *, PyObject_Call, void *, void *, void *)                        \
  X(void *, PyList_GetItem, void *, ssize_t)                              \
  X(void *, PyTuple_GetItem, void *, ssize_t)                             \
  X(void *, PyDict_GetItemString, void *, const char *)                   \
  X(ssize_t, PyLong_AsSsize_t, void *)                                    \
  X(const char *, PyUnicode_AsUTF8, void *)                               \
  X(ssize_t, PyDict_Size, void *)                                         \
  X(void *, PyCFunction_NewEx, struct method *, void *, void *)           \
  X(void *, PyRun_StringFlags, const char *, int, void *, void *, void *) \
  X(void, PyErr_Clear, void)                                              \
  X(ssize_t, PyGC_Collect, void)                                          \
  X(int, PyGC_IsEnabled, void)                                            \
  X(unsigned, PyType_ClearCache, void)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)
static void *(*running_thread_state)(void);

bool has_lost_python_hooks;
PER_PROCESS bool is_collection_wanted;

static int minor_version;
static void *labels_globals;
static bool awaits_python, is_adopted, hooks_small_objects;
static struct span interpreter_code;
static void *import_locks;  // a dict that is empty when no import is under way
static void *modules, *read_collector_statistics, *read_collector_thresholds;
static char agent_path[4096];

PER_PROCESS static struct {
  pthread_mutex_t gate;  // held while the watcher is inside Python, which must not then shut down
  void *main_thread;
  bool is_usable, is_collection_pending, is_main_thread_away;
  bool wants_labels, is_exiting;
  ssize_t module_count, labelled_imports, full_collections;
  int64_t collection_cost_ns, collection_due_ns, wanted_since_ns;
} host;

// Set on the thread that runs Python's exit handlers, which already has the GIL.
static __thread bool is_exiting_python __attribute__((tls_model("initial-exec")));

bool is_known_python(const char *version) {
  minor_version = strncmp(version, "3.", 2) ? 0 : atoi(version + 2);
  return minor_version >= OLDEST_MINOR && minor_version <= NEWEST_MINOR &&
         !strstr(version, "free-threading") && !dlsym(RTLD_DEFAULT, "_Py_NegativeRefcount");
}

void await_python(const char *agent) {
  snprintf(agent_path, sizeof agent_path, "%s", agent);
#define RESOLVE(result, name, ...) \
  if (!(name = dlsym(RTLD_DEFAULT, #name))) return;
  PYTHON_FUNCTIONS(RESOLVE)
  running_thread_state =
      dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked")
          ?: dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");  // its name before 3.13
  if (!running_thread_state) return;
  interpreter_code = segment_around(Py_IsInitialized);
  awaits_python = !is_injected;
}

bool is_interpreters(const void *code) { return is_within(interpreter_code, code); }

// Returns this thread's state if it surely holds a GIL. PyGILState_Check cannot tell: it says yes
// on every thread once a subinterpreter has been made. Before 3.12 the running state may be another
// thread's, and a thread inside a subinterpreter is not recognised.
static void *state_holding_gil(void) {
  void *state = LOAD_ACQUIRE(host.is_usable) ? running_thread_state() : NULL;
  return state && state == PyGILState_GetThisThreadState() ? state : NULL;
}

// The objects that the probe keeps are the main interpreter's, and no other may touch them.
bool is_running_main_interpreter(void) {
  void *state = state_holding_gil();
  return state && PyThreadState_GetInterpreter(state) == PyInterpreterState_Main();
}

static void *attribute_of(const char *module_name, const char *name) {
  void *module = PyImport_ImportModule(module_name);
  void *attribute = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_DecRef(module);
  return attribute;
}

static void *dict_of(const char *module_name, const char *name) {
  void *dict = attribute_of(module_name, name);
  bool is_dict = dict && PyDict_Size(dict) >= 0;
  PyErr_Clear();
  return is_dict ? dict : NULL;
}

// Takes over the references to both kinds of arguments.
static void call(const char *module_name, const char *name, void *arguments, void *keywords) {
  void *function = attribute_of(module_name, name);
  if (function && arguments) Py_DecRef(PyObject_Call(function, arguments, keywords));
  Py_DecRef(function), Py_DecRef(arguments), Py_DecRef(keywords);
  PyErr_Clear();
}

static void *on_exit_python(void *module, void *unused) {
  (void)module, (void)unused;
  STORE(host.is_exiting, true);  // which calls off any search that is behind the gate
  void *thread = PyEval_SaveThread();
  pthread_mutex_lock(&host.gate);
  host.is_usable = false;
  pthread_mutex_unlock(&host.gate);
  PyEval_RestoreThread(thread);
  is_exiting_python = true;
  say_farewell();
  is_exiting_python = false;
  leave_python_frames();
  return Py_BuildValue("");
}

// os._exit, by which forked workers end, runs no exit handler. From anywhere else this may be a
// signal handler's call, and must do nothing more. Nor can a finalizer's, which may be behind the
// gate.
EXPORT void _exit(int status) {
  if (is_interpreters(__builtin_return_address(0)) && is_watched() && !self.is_collecting &&
      is_running_main_interpreter())
    on_exit_python(NULL, NULL);
  for (;;) NEXT(_exit)(status);
}

static void begin_use(void) {
  host.main_thread = PyGILState_GetThisThreadState();
  STORE_RELEASE(host.is_usable, true);
}

// Only now has the child's interpreter forgotten the threads that were left behind.
static void *on_fork(void *module, void *unused) {
  (void)module, (void)unused;
  // Garbage from before the fork is the parent's: its finalizers must not run in every child.
  if (recording && policy.forces_collections) call("gc", "freeze", Py_BuildValue("()"), NULL);
  begin_use();
  return Py_BuildValue("");
}

static void check_hooks(void) {
  const char *allocator = getenv("PYTHONMALLOC");
  if (allocator && *allocator && !strstr(allocator, "debug"))
    hook_python();
  else
    check_python_heap();
  bool is_hooked = are_python_hooks_in_place();
  shared->header.lost_python_hooks = has_lost_python_hooks = !is_hooked && !has_unread_python_heap;
  hooks_small_objects = is_hooked && !(allocator && !strcmp(allocator, "malloc"));
}

// Where the probe is preloaded, this runs on the main thread, between two of the program's
// instructions.
static int adopt(void *unused) {
  (void)unused;
  static struct method exit_method = {"leakhunt_on_exit", on_exit_python, METH_NOARGS, NULL},
                       fork_method = {"leakhunt_on_fork", on_fork, METH_NOARGS, NULL};
  call("atexit", "register", Py_BuildValue("(N)", PyCFunction_NewEx(&exit_method, NULL, NULL)),
       NULL);
  call("posix", "register_at_fork", Py_BuildValue("()"),
       Py_BuildValue("{sN}", "after_in_child", PyCFunction_NewEx(&fork_method, NULL, NULL)));
  // This is imported now, since importing just after a fork is not safe.
  read_collector_statistics = attribute_of("gc", "get_stats");
  read_collector_thresholds = attribute_of("gc", "get_threshold");
  PyErr_Clear();
  import_locks = dict_of("_frozen_importlib", "_module_locks");
  modules = dict_of("sys", "modules");
  if (!is_injected) check_hooks();
  read_python_frames(minor_version);
  STORE(is_adopted, true);
  begin_use();
  return 0;
}

// Python opens its first files on the main thread, just after it has become fit to be called.
void adopt_python_if_ready(void) {
  if (LIKELY(!LOAD(awaits_python)) || syscall(SYS_gettid) != getpid() || !Py_IsInitialized())
    return;
  STORE(awaits_python, Py_AddPendingCall(adopt, NULL) != 0);
}

// Python lets a thread in until its exit handlers have run, and ours is not yet among them.
void adopt_live_python(void) {
  int (*is_finalizing)(void) =
      dlsym(RTLD_DEFAULT, "Py_IsFinalizing") ?: dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
  if (!running_thread_state || LOAD(is_adopted) || !Py_IsInitialized() || is_finalizing()) return;
  int state = PyGILState_Ensure();
  adopt(NULL);
  PyGILState_Release(state);
}

// Releases the GIL around `work`, since the watcher may be waiting for it.
bool without_gil(bool (*work)(void)) {
  void *thread = state_holding_gil() ? PyEval_SaveThread() : NULL;
  bool result = work();
  if (thread) PyEval_RestoreThread(thread);
  return result;
}

// Locks the gate, and returns whether Python is there. A child that was forked from a thread ends
// with that thread, and Python is never shut down.
static bool pass_gate(void) {
  pthread_mutex_lock(&host.gate);
  return LOAD_ACQUIRE(host.is_usable) && Py_IsInitialized() &&
         PyInterpreterState_ThreadHead(PyInterpreterState_Main());
}

void while_python_lives(void (*work)(bool), bool argument) {
  if (pass_gate()) work(argument);
  pthread_mutex_unlock(&host.gate);
}

bool is_python_exiting(void) { return LOAD(host.is_exiting); }

void with_python(void (*work)(bool), bool argument) {
  if (is_exiting_python) return work(argument);
  if (pass_gate()) {
    int state = PyGILState_Ensure();
    work(argument);
    PyGILState_Release(state);
  }
  pthread_mutex_unlock(&host.gate);
}

// A dict's size is one word, which can be read without the GIL.
bool has_been_importing(void) {
  ssize_t modules_before = host.module_count;
  bool is_importing = false;
  if (pass_gate() && import_locks && modules) {
    host.module_count = PyDict_Size(modules);
    is_importing = PyDict_Size(import_locks) > 0;
  }
  pthread_mutex_unlock(&host.gate);
  return is_importing || host.module_count > modules_before;
}

bool is_python_adopted(void) { return LOAD(is_adopted); }

static void *result_of(void *function) {
  void *no_arguments = function ? Py_BuildValue("()") : NULL;
  void *result = no_arguments ? PyObject_Call(function, no_arguments, NULL) : NULL;
  Py_DecRef(no_arguments);
  return result;
}

// Returns whether there has been a full collection since the last call.
static bool note_full_collections(void) {
  enum { OLDEST_GENERATION = 2 };
  ssize_t before = host.full_collections;
  void *generations = result_of(read_collector_statistics),
       *oldest = generations ? PyList_GetItem(generations, OLDEST_GENERATION) : NULL,
       *count = oldest ? PyDict_GetItemString(oldest, "collections") : NULL;
  if (count) host.full_collections = PyLong_AsSsize_t(count);
  Py_DecRef(generations);
  PyErr_Clear();
  return host.full_collections != before;
}

static bool is_collector_off(void) {
  void *thresholds = result_of(read_collector_thresholds),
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
  if (minor_version > 10 || PyInterpreterState_Head() == PyInterpreterState_Main())
    PyType_ClearCache();
  STORE(header->is_collector_off, is_collector_off());
  if (!note_full_collections() || is_forced) {
    if (!LOAD(header->is_collector_off)) PyGC_Collect();
    note_collection(LOAD(header->collected_bytes) - before);
    note_full_collections();
    STORE(host.collection_cost_ns, clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns);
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
  due_ns = now_ns + host.collection_cost_ns * LOOP_COST_RATIO;
}

static void collect_and_rest(bool is_last) {
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  collect(is_last);
  if (!is_last) note_pause(began_ns);
  int64_t cost_ns = host.collection_cost_ns ?: USUAL_COLLECTION_NS,
          now_ns = clock_ns(CLOCK_MONOTONIC);
  int64_t rest_ns = (now_ns - LOAD(shared->header.began_ns)) / 4;
  if (rest_ns < cost_ns * YOUNG_COST_RATIO) rest_ns = cost_ns * YOUNG_COST_RATIO;
  if (rest_ns > cost_ns * COST_RATIO) rest_ns = cost_ns * COST_RATIO;
  STORE(host.collection_due_ns, now_ns + rest_ns);
  STORE(host.wanted_since_ns, 0);
}

static int collect_on_main_thread(void *unused) {
  (void)unused;
  if (LOAD(host.wanted_since_ns)) collect_and_rest(false);
  STORE(host.is_main_thread_away, false);
  STORE(host.is_collection_pending, false);
  return 0;
}

static void leave_call_for_main_thread(void) {
  if (!__atomic_exchange_n(&host.is_collection_pending, true, __ATOMIC_RELAXED) &&
      Py_AddPendingCall(collect_on_main_thread, NULL))
    STORE(host.is_collection_pending, false);
}

// Schedules a collection between two instructions, since this runs inside Python's allocator.
void offer_to_collect(void) {
  void *state = state_holding_gil();
  if (!state || state != host.main_thread) return;
  STORE(is_collection_wanted, false);
  leave_call_for_main_thread();
}

// A program with one thread may count on its finalizers running there, so that thread is asked.
static void collect_on_a_fit_thread(bool is_last) {
  int threads = 0;
  for (void *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Main()); thread;
       thread = PyThreadState_Next(thread))
    threads++;
  STORE(host.is_main_thread_away, true);
  is_last || threads > 2 ? collect_and_rest(is_last) : leave_call_for_main_thread();
}

// Returns false if the main thread cannot be counted on.
static bool ask_main_thread(int64_t now_ns) {
  bool is_enough = true;
  if (pass_gate()) {
    if (!LOAD(host.wanted_since_ns)) STORE(host.wanted_since_ns, now_ns);
    if (minor_version >= FIRST_ATTENTIVE_MINOR)
      leave_call_for_main_thread();
    else
      STORE(is_collection_wanted, true);
    bool is_asked = hooks_small_objects || LOAD(host.is_collection_pending);
    // Newer threads come first. A lone thread that does not answer is making no garbage either.
    bool is_alone = PyInterpreterState_ThreadHead(PyInterpreterState_Main()) == host.main_thread;
    bool is_late = LOAD(host.is_main_thread_away) ||
                   now_ns - LOAD(host.wanted_since_ns) > MAIN_THREAD_PATIENCE_NS;
    is_enough = is_asked && (is_alone || !is_late);
  }
  pthread_mutex_unlock(&host.gate);
  return is_enough;
}

void collect_python_garbage(bool is_last) {
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  // A thread that calls exit from C may hold the GIL, for which the watcher may be waiting.
  if (!policy.forces_collections || (!is_exiting_python && LOAD(shared->header.is_exiting))) return;
  bool is_due =
      now_ns > LOAD(host.collection_due_ns) &&
      (LOAD(host.wanted_since_ns) || is_collection_worthwhile(LOAD(host.collection_cost_ns)));
  if (is_last || (is_due && !ask_main_thread(now_ns)))
    with_python(collect_on_a_fit_thread, is_last);
}

static void *on_is_called_off(void *module, void *unused) {
  (void)module, (void)unused;
  return Py_BuildValue("i", (int)is_called_off());
}

static void run_agent(bool is_exiting) {
  static struct method method = {"leakhunt_is_called_off", on_is_called_off, METH_NOARGS, NULL};
  void *in_service =
      policy.spares_service ? PyCFunction_NewEx(&method, NULL, NULL) : Py_BuildValue("");
  void *globals = Py_BuildValue("{sysysisN}", "agent", agent_path, "stem", file_stem, "is_exiting",
                                (int)is_exiting, "is_called_off", in_service);
  if (globals)
    Py_DecRef(
        PyRun_StringFlags("import os, runpy\n"
                          "start = runpy.run_path(os.fsdecode(agent))['start']\n"
                          "start('guest', os.fsdecode(stem), bool(is_exiting), is_called_off)\n",
                          FILE_INPUT, globals, globals, NULL));
  Py_DecRef(globals);
  PyErr_Clear();
}

void inspect_python(bool is_exiting) {
  if (is_exiting_python || !is_exiting) with_python(run_agent, is_exiting);
}

static void *on_route(void *module, void *name) {
  (void)module;
  const char *text = PyUnicode_AsUTF8(name);
  PyErr_Clear();
  enter_route(text && *text ? text : NULL);
  return Py_BuildValue("");
}

// The file is run, and not imported, so that the program's own modules stay as they are.
static void install_labels(bool labels_routes) {
  static struct method route_method = {"leakhunt_on_route", on_route, METH_O, NULL};
  void *globals = labels_globals;
  if (!globals && label_variable()) {
    labels_globals = globals =
        Py_BuildValue("{sysssOsN}", "agent", agent_path, "__name__", "_leakhunt_labels", "label",
                      label_variable(), "on_route", PyCFunction_NewEx(&route_method, NULL, NULL));
    if (globals)
      Py_DecRef(PyRun_StringFlags(
          "import os\n"
          "path = os.path.join(os.path.dirname(os.fsdecode(agent)), 'labels.py')\n"
          "with open(path, 'rb') as file:\n"
          "    exec(compile(file.read(), path, 'exec'))\n"
          "labels = Labels(label, on_route)\n",
          FILE_INPUT, globals, globals, NULL));
    PyErr_Clear();
  }
  const char *order = labels_routes ? "labels.follow_routes()" : "labels.follow_executors()";
  if (globals) Py_DecRef(PyRun_StringFlags(order, FILE_INPUT, globals, globals, NULL));
  PyErr_Clear();
}

static void take_labels_out(bool unused) {
  (void)unused;
  if (labels_globals)
    Py_DecRef(
        PyRun_StringFlags("labels.remove()", FILE_INPUT, labels_globals, labels_globals, NULL));
  PyErr_Clear();
}

void remove_labels(void) {
  STORE(host.wants_labels, false);
  host.labelled_imports = 0;
  if (labels_globals) with_python(take_labels_out, false);
}

void want_labels(void) { STORE(host.wants_labels, true); }

// Looks for frameworks again whenever an import has begun or ended.
void install_labels_if_wanted(void) {
  if (!LOAD(host.wants_labels)) return;
  ssize_t imports_before = host.labelled_imports;
  if (pass_gate() && modules && import_locks)
    host.labelled_imports = PyDict_Size(modules) << 16 | PyDict_Size(import_locks);
  bool is_due = host.labelled_imports != imports_before;
  pthread_mutex_unlock(&host.gate);
  if (is_due) with_python(install_labels, policy.labels_routes);
}
