// What python_host.c shares with the files that work inside the program's CPython.
#pragma once

#include "probe.h"

enum { FILE_INPUT = 257 };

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

// These are pointers of the probe's own, which only bear the names of Python's functions.
#define DECLARE(result, name, ...) \
  extern __attribute__((visibility("hidden"))) result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)

extern struct interpreter {
  int minor_version;
  bool hooks_small_objects;
  void *read_collector_statistics, *read_collector_thresholds;
  char agent_path[4096];
} interpreter;

bool pass_gate(void);  // call `leave_gate` afterwards, whatever it returns
void leave_gate(void);
void *state_holding_gil(void);
void *main_thread_state(void);
bool is_running_exit_handlers(void);  // on this thread, which then has the GIL
ssize_t state_of_imports(void);
