// Adopts the program's CPython, and lets the watcher into it for as long as it lives.
//
// Until the measurement is over, the probe imports no file. It runs no code but the collector's
// and, in a server or a program that marks, the agent's labels.py.
#include "python_host.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OLDEST_MINOR = 10, NEWEST_MINOR = 15 };

#define DEFINE(result, name, ...) result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DEFINE)
static void *(*running_thread_state)(void);

bool has_lost_python_hooks;
struct interpreter interpreter;

static bool awaits_python, is_adopted;
static struct span interpreter_code;
static void *import_locks;  // a dict that is empty when no import is under way
static void *modules;

PER_PROCESS static struct {
  pthread_mutex_t gate;  // held while the watcher is inside Python, which must not then shut down
  void *main_thread;
  bool is_usable, is_exiting;
  ssize_t module_count;
} host;

// Set on the thread that runs Python's exit handlers, which already has the GIL.
static __thread bool is_exiting_python __attribute__((tls_model("initial-exec")));

bool is_known_python(const char *version) {
  interpreter.minor_version = strncmp(version, "3.", 2) ? 0 : atoi(version + 2);
  return interpreter.minor_version >= OLDEST_MINOR && interpreter.minor_version <= NEWEST_MINOR &&
         !strstr(version, "free-threading") && !dlsym(RTLD_DEFAULT, "_Py_NegativeRefcount");
}

void await_python(const char *agent) {
  snprintf(interpreter.agent_path, sizeof interpreter.agent_path, "%s", agent);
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
void *state_holding_gil(void) {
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
  interpreter.hooks_small_objects = is_hooked && !(allocator && !strcmp(allocator, "malloc"));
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
  interpreter.read_collector_statistics = attribute_of("gc", "get_stats");
  interpreter.read_collector_thresholds = attribute_of("gc", "get_threshold");
  PyErr_Clear();
  import_locks = dict_of("_frozen_importlib", "_module_locks");
  modules = dict_of("sys", "modules");
  if (!is_injected) check_hooks();
  read_python_frames(interpreter.minor_version);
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
bool pass_gate(void) {
  pthread_mutex_lock(&host.gate);
  return LOAD_ACQUIRE(host.is_usable) && Py_IsInitialized() &&
         PyInterpreterState_ThreadHead(PyInterpreterState_Main());
}

void leave_gate(void) { pthread_mutex_unlock(&host.gate); }

void *main_thread_state(void) { return host.main_thread; }

bool is_running_exit_handlers(void) { return is_exiting_python; }

void while_python_lives(void (*work)(bool), bool argument) {
  if (pass_gate()) work(argument);
  leave_gate();
}

bool is_python_exiting(void) { return LOAD(host.is_exiting); }

void with_python(void (*work)(bool), bool argument) {
  if (is_exiting_python) return work(argument);
  if (pass_gate()) {
    int state = PyGILState_Ensure();
    work(argument);
    PyGILState_Release(state);
  }
  leave_gate();
}

// A dict's size is one word, which can be read without the GIL.
bool has_been_importing(void) {
  ssize_t modules_before = host.module_count;
  bool is_importing = false;
  if (pass_gate() && import_locks && modules) {
    host.module_count = PyDict_Size(modules);
    is_importing = PyDict_Size(import_locks) > 0;
  }
  leave_gate();
  return is_importing || host.module_count > modules_before;
}

// Changes whenever an import has begun or ended.
ssize_t state_of_imports(void) {
  bool is_known = pass_gate() && modules && import_locks;
  ssize_t state = is_known ? PyDict_Size(modules) << 16 | PyDict_Size(import_locks) : 0;
  leave_gate();
  return state;
}

bool is_python_adopted(void) { return LOAD(is_adopted); }

static void *on_is_called_off(void *module, void *unused) {
  (void)module, (void)unused;
  return Py_BuildValue("i", (int)is_called_off());
}

static void run_agent(bool is_exiting) {
  static struct method method = {"leakhunt_is_called_off", on_is_called_off, METH_NOARGS, NULL};
  void *in_service =
      policy.spares_service ? PyCFunction_NewEx(&method, NULL, NULL) : Py_BuildValue("");
  void *globals = Py_BuildValue("{sysysisN}", "agent", interpreter.agent_path, "stem", file_stem,
                                "is_exiting", (int)is_exiting, "is_called_off", in_service);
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
