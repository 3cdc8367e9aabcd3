// Runs the agent's labels.py in the program, which wraps its web framework and its executors.
#include "python_host.h"

static void *labels_globals;

PER_PROCESS static struct {
  bool are_wanted;
  ssize_t imports;  // their state when frameworks were last looked for
} labels;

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
    labels_globals = globals = Py_BuildValue(
        "{sysssOsN}", "agent", interpreter.agent_path, "__name__", "_leakhunt_labels", "label",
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
  STORE(labels.are_wanted, false);
  labels.imports = 0;
  if (labels_globals) with_python(take_labels_out, false);
}

void want_labels(void) { STORE(labels.are_wanted, true); }

// Looks for frameworks again whenever an import has begun or ended.
void install_labels_if_wanted(void) {
  if (!LOAD(labels.are_wanted)) return;
  ssize_t imports = state_of_imports();
  if (!imports || imports == labels.imports) return;
  labels.imports = imports;
  with_python(install_labels, policy.labels_routes);
}
