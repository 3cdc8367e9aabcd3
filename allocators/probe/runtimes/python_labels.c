// Keeps each Python task's label in a context variable, and reads it with or without the GIL.
//
// A context holds its variables in a trie whose nodes never change, and only the thread that runs
// in a context can give it another trie. So that thread may walk it from inside any hook. The
// layout is CPython's private one, and is therefore proved on a context of our own before use.
#include <dlfcn.h>
#include <string.h>

#include "probe.h"

enum {
  OBJECT_TYPE = 8,
  TYPE_NAME = 24,
  CONTEXT_TRIE = 24,
  TRIE_ROOT = 16,
  SPARSE_BITMAP = 24,  // a sparse node has a pair of words for each bit that is set
  SPARSE_PAIRS = 32,
  DENSE_CHILDREN = 16,
  BITS_PER_LEVEL = 5,
  THREAD_STATE_BYTES = 256,  // of its start, where its context lies
  PROVING_VARIABLES = 96,    // enough to make the root dense
};

#define PYTHON_FUNCTIONS(X)                                   \
  X(void, Py_DecRef, void *)                                  \
  X(void, PyErr_Clear, void)                                  \
  X(void *, PyThreadState_Get, void)                          \
  X(void *, PyContext_New, void)                              \
  X(int, PyContext_Enter, void *)                             \
  X(int, PyContext_Exit, void *)                              \
  X(void *, PyContextVar_New, const char *, void *)           \
  X(void *, PyContextVar_Set, void *, void *)                 \
  X(ssize_t, PyObject_Hash, void *)                           \
  X(void *, PyBytes_FromStringAndSize, const void *, ssize_t) \
  X(ssize_t, PyBytes_Size, const void *)                      \
  X(char *, PyBytes_AsString, const void *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)

#define POINTER_AT(base, offset) (*(const char *const *)((const char *)(base) + (offset)))

static void *variable;  // written last
static uint32_t variable_hash;
static size_t context_offset;  // in a thread's state
static const char *sparse_type, *dense_type, *bytes_type;

static const char *root_of(const char *context) {
  return POINTER_AT(POINTER_AT(context, CONTEXT_TRIE), TRIE_ROOT);
}

// Returns null if the variable is not set, or shares its whole hash with another.
static const char *find_value(const char *context, const void *key, uint32_t hash) {
  for (const char *node = root_of(context); node; hash >>= BITS_PER_LEVEL) {
    unsigned slot = hash % (1 << BITS_PER_LEVEL);
    const char *type = POINTER_AT(node, OBJECT_TYPE);
    if (type == dense_type) {
      node = POINTER_AT(node, DENSE_CHILDREN + slot * sizeof node);
      continue;
    }
    uint32_t bitmap = type == sparse_type ? *(const uint32_t *)(node + SPARSE_BITMAP) : 0;
    if (!(bitmap >> slot & 1)) return NULL;
    size_t before = (size_t)__builtin_popcount(bitmap & ((1u << slot) - 1));
    const char *pair = node + SPARSE_PAIRS + 2 * before * sizeof node;
    node = POINTER_AT(pair, sizeof node);
    if (POINTER_AT(pair, 0)) return POINTER_AT(pair, 0) == key ? node : NULL;
  }
  return NULL;
}

static uint32_t hash_of(void *key) {
  uint64_t hash = (uint64_t)PyObject_Hash(key);
  uint32_t folded = (uint32_t)(hash ^ hash >> 32);
  return folded == UINT32_MAX ? folded - 1 : folded;
}

static bool is_readable(const char *object) { return page_is_readable((uintptr_t)object); }

// Returns the object's type if that has this name. The object may be any word at all.
static const char *type_if_named(const char *object, const char *name) {
  const char *type = is_readable(object) ? POINTER_AT(object, OBJECT_TYPE) : NULL;
  const char *own_name = is_readable(type) ? POINTER_AT(type, TYPE_NAME) : NULL;
  return is_readable(own_name) && !strcmp(own_name, name) ? type : NULL;
}

static const char *type_of_root(const char *context, const char *name) {
  bool has_trie = type_if_named(POINTER_AT(context, CONTEXT_TRIE), "hamt");
  return has_trie ? type_if_named(root_of(context), name) : NULL;
}

// Sets many variables in a context that has just been entered, and looks each of them up.
static bool can_read(const char *context) {
  const char *thread_state = PyThreadState_Get();
  while (context_offset < THREAD_STATE_BYTES && POINTER_AT(thread_state, context_offset) != context)
    context_offset += sizeof context;
  sparse_type = type_of_root(context, "hamt_bitmap_node");
  bool is_right = sparse_type && context_offset < THREAD_STATE_BYTES;
  for (int count = 0; is_right && count < PROVING_VARIABLES; count++) {
    void *key = PyContextVar_New("leakhunt", NULL),
         *token = key ? PyContextVar_Set(key, key) : NULL;
    dense_type = dense_type ?: type_of_root(context, "hamt_array_node");
    is_right = token && find_value(context, key, hash_of(key)) == key;
    Py_DecRef(token), Py_DecRef(key);
  }
  return is_right && dense_type;
}

void *label_variable(void) {
  static bool was_tried;
  if (__atomic_exchange_n(&was_tried, true, __ATOMIC_RELAXED)) return LOAD_ACQUIRE(variable);
#define RESOLVE(result, name, ...) \
  if (!(name = dlsym(RTLD_DEFAULT, #name))) return NULL;
  PYTHON_FUNCTIONS(RESOLVE)
  bytes_type = dlsym(RTLD_DEFAULT, "PyBytes_Type");
  void *context = PyContext_New(), *made = NULL;
  if (context && !PyContext_Enter(context)) {
    if (can_read(context)) made = PyContextVar_New("leakhunt_label", NULL);
    PyContext_Exit(context);
  }
  Py_DecRef(context);
  PyErr_Clear();
  if (made) variable_hash = hash_of(made);
  STORE_RELEASE(variable, made);
  return made;
}

struct label label_of(const char *thread_state) {
  struct label label = {0};
  const void *key = thread_state ? LOAD_ACQUIRE(variable) : NULL;
  const char *context = key ? POINTER_AT(thread_state, context_offset) : NULL;
  const char *value = context ? find_value(context, key, variable_hash) : NULL;
  // A program may set every variable that it finds. For bytes, these functions only read a field.
  if (value && POINTER_AT(value, OBJECT_TYPE) == bytes_type && PyBytes_Size(value) == sizeof label)
    memcpy(&label, PyBytes_AsString(value), sizeof label);
  return label.pid == tables_pid ? label : (struct label){0};
}

struct label current_label(void) { return label_of(PyThreadState_Get()); }

// A thread gets its context when a variable is first set in it.
const void *current_context(void) {
  if (!POINTER_AT(PyThreadState_Get(), context_offset)) set_label((struct label){0});
  return POINTER_AT(PyThreadState_Get(), context_offset);
}

void set_label(struct label label) {
  label.pid = tables_pid;
  void *value = PyBytes_FromStringAndSize(&label, sizeof label),
       *token = value ? PyContextVar_Set(variable, value) : NULL;
  if (!token) PyErr_Clear();
  Py_DecRef(token), Py_DecRef(value);
}
