// Tells what a JVM allocates for itself from what it allocates for the program, and gives the
// latter its Java stack.
//
// AsyncGetCallTrace takes no lock and allocates nothing. It is only asked on the allocating
// thread, in a native method, where the JVM has already noted the last Java frame.
#include <dlfcn.h>
#include <string.h>
#include <ucontext.h>

#include "jvm.h"

enum {
  // A JNI function is only a few calls from malloc. Loading a class or starting the JVM is more.
  MOST_JNI_FRAMES = 12,
  MOST_UNSAFE_FRAMES = 3,
  LONGEST_JNI_FUNCTION_BYTES = 1024,
  COLLECTOR_IS_ACTIVE = -2,
  OBJECTS_CLASS = INT32_MIN,  // as a bytecode index, it marks a frame that stands for a class
  NAME_SLOTS = 1 << 16,
  NAME_CAPACITY = NAME_SLOTS / 4 * 3,
};

enum owner { PROGRAMS, RUNTIMES, LOADERS, JVMS };

// A Java frame, or a native one in a JNI library. The watcher names it, since a hook cannot.
struct unnamed {
  uint64_t id;
  void *place;  // a method, or a code address
  int32_t bytecode_index;
};

struct trace {
  jvm_interface env;
  int32_t depth;
  struct java_frame *frames;
};

PER_PROCESS struct span libjvm;

static uint8_t owners[MODULE_CAPACITY];
static void *allocate_memory, *reallocate_memory;
static uint16_t name_index[NAME_SLOTS];  // an entry's number plus one, or 0
static struct unnamed names[NAME_CAPACITY];
static uint32_t names_queued, names_journalled;
PER_PROCESS static void (*get_call_trace)(struct trace *, int32_t, void *);

// Notes whose library a module is. The lock must be held.
void note_module_owner(unsigned module, const char *path, struct span span) {
  static const char *const runtimes[] = {
      "libc.so",         "libc-",     "libdl",      "libpthread",   "libstdc++.so",
      "libgcc_s.so",     "libz.so",   "libjava.so", "libjli.so",    "libjimage.so",
      "libzip.so",       "libnio.so", "libnet.so",  "libverify.so", "libmanagement.so",
      "libinstrument.so"};
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  owners[module] = PROGRAMS;
  for (size_t i = 0; i < sizeof runtimes / sizeof *runtimes; i++)
    if (!strncmp(name, runtimes[i], strlen(runtimes[i]))) owners[module] = RUNTIMES;
  if (!strncmp(name, "ld-", strlen("ld-"))) owners[module] = LOADERS;
  if (!policy.has_watcher || strcmp(name, "libjvm.so")) return;
  owners[module] = JVMS;
  STORE(libjvm.start, span.start);
  STORE_RELEASE(libjvm.end, span.end);
  note_jvm_library(path);
}

// Takes the Java stack, or returns false if it cannot be had now. A native thread's is empty.
static bool walk(struct stack *stack) {
  static ucontext_t no_registers;  // it then gives up, where it would have had to guess
  void (*get)(struct trace *, int32_t, void *) = LOAD_ACQUIRE(get_call_trace);
  struct trace trace = {.frames = stack->java};
  // The JVM finds its thread through thread-local data, whose table the loader may be moving.
  if (stack->native_depth && owners[stack->native[0].module] == LOADERS) return true;
  if (!get || CALL(int, jvm.machine, GET_ENV, &trace.env, JNI_1_6)) return true;
  get(&trace, JAVA_DEPTH, &no_registers);
  stack->java_depth = trace.depth > 0 ? (unsigned)trace.depth : 0;
  return trace.depth != COLLECTOR_IS_ACTIVE;
}

static bool is_in_jni_function(uintptr_t address, enum jni_function function) {
  return address - (uintptr_t)LOAD(jvm.functions)[function] < LONGEST_JNI_FUNCTION_BYTES;
}

// A native method that ends by calling JNI may have jumped there, and left no frame of its own.
static bool is_allocating_jni_call(uintptr_t address) {
  if (!LOAD_ACQUIRE(get_call_trace)) return false;
  for (enum jni_function each = GET_BOOLEAN_ELEMENTS; each <= GET_DOUBLE_ELEMENTS; each++)
    if (is_in_jni_function(address, each)) return true;
  return is_in_jni_function(address, NEW_GLOBAL_REF) ||
         is_in_jni_function(address, NEW_WEAK_GLOBAL_REF) ||
         is_in_jni_function(address, GET_STRING_CHARS) ||
         is_in_jni_function(address, GET_STRING_UTF_CHARS);
}

static bool is_for_program(struct stack *stack, enum domain domain) {
  unsigned inner = 0, in_jvm = 0;  // the frames below the program's innermost
  for (; inner < stack->native_depth && owners[stack->native[inner].module] != PROGRAMS; inner++)
    in_jvm += owners[stack->native[inner].module] == JVMS;
  if (!in_jvm) return walk(stack);
  if (inner < stack->native_depth || is_allocating_jni_call(stack->native[inner - 1].address))
    return in_jvm <= MOST_JNI_FRAMES && walk(stack);
  if (domain == DOMAIN_THREAD) return walk(stack) && (stack->java_depth || !LOAD(get_call_trace));
  if (domain != DOMAIN_NATIVE || in_jvm < inner || in_jvm > MOST_UNSAFE_FRAMES) return false;
  if (!LOAD(get_call_trace)) return true;
  // libjvm may be stripped, so direct buffers are known by their Java method.
  return walk(stack) && stack->java_depth &&
         (stack->java[0].method == allocate_memory || stack->java[0].method == reallocate_memory);
}

// Adds Java frames. The JVM's compilers and class loaders have thousands of stacks, made one site.
void add_java_frames(struct stack *stack, enum domain domain) {
  stack->is_jvms_own = !is_for_program(stack, domain);
  if (stack->is_jvms_own) stack->native_depth = stack->python_depth = stack->java_depth = 0;
}

uint64_t java_frame_id(const struct java_frame *frame) {
  return mix(mix(0, (uintptr_t)frame->method), (uint32_t)frame->bytecode_index) | PYTHON_FRAME_BIT;
}

// Returns false if the frame has been queued before.
static bool queue_name(struct unnamed frame) {
  size_t slot = mix(0, frame.id) % NAME_SLOTS;
  while (name_index[slot] && names[name_index[slot] - 1].id != frame.id)
    slot = (slot + 1) % NAME_SLOTS;
  if (name_index[slot] || names_queued == NAME_CAPACITY) return false;
  names[names_queued] = frame;
  name_index[slot] = (uint16_t)(names_queued + 1);
  STORE_RELEASE(names_queued, names_queued + 1);
  return true;
}

// With the lock held.
void restart_java_names(void) {
  if (names_queued) memset(name_index, 0, sizeof name_index);
  names_queued = names_journalled = 0;
}

// A JNI library is often unpacked, loaded and deleted, and then only the loader knows its names.
void queue_java_names(const struct stack *stack) {
  for (unsigned i = 0; i < stack->java_depth; i++) {
    const struct java_frame *frame = &stack->java[i];
    queue_name((struct unnamed){java_frame_id(frame), frame->method, frame->bytecode_index});
  }
  for (unsigned i = 0; i < stack->native_depth; i++) {
    const struct native_frame *frame = &stack->native[i];
    if (owners[frame->module] == PROGRAMS)
      queue_name((struct unnamed){encode_native_frame(frame), (void *)frame->address, 0});
  }
}

static void journal_name(enum record_type type, uint64_t id, int64_t number, char *const *texts,
                         size_t count) {
  size_t bytes = sizeof id + sizeof number;
  for (size_t i = 0; i < count; i++) bytes += strlen(texts[i] ?: "") + 1;
  enter_probe();
  lock_tables();
  begin_record(type, bytes);
  journal_bytes(&id, sizeof id);
  journal_bytes(&number, sizeof number);
  for (size_t i = 0; i < count; i++) journal_bytes(texts[i] ?: "", strlen(texts[i] ?: "") + 1);
  unlock_tables();
  leave_probe();
}

static int64_t line_of(const struct unnamed *frame) {
  struct {
    int64_t start;
    int32_t line;
  } *table;
  int32_t count;
  int64_t line = 0, start = -1;
  if (CALL(int, jvm.tool, GET_LINE_TABLE, frame->place, &count, &table)) return 0;
  for (int32_t i = 0; i < count; i++)
    if (table[i].start <= frame->bytecode_index && table[i].start > start)
      start = table[i].start, line = table[i].line;
  CALL(int, jvm.tool, DEALLOCATE, table);
  return line;
}

static void name_method(const struct unnamed *frame) {
  void *class;
  char *texts[3] = {0};
  if (frame->bytecode_index == OBJECTS_CLASS) return;  // it was named as it was made
  if (!frame->place || CALL(int, jvm.tool, GET_DECLARING_CLASS, frame->place, &class)) return;
  CALL(int, jvm.tool, GET_CLASS_SIGNATURE, class, &texts[0], NULL);
  CALL(int, jvm.tool, GET_METHOD_NAME, frame->place, &texts[1], NULL, NULL);
  CALL(int, jvm.tool, GET_SOURCE_FILE_NAME, class, &texts[2]);
  journal_name(RECORD_JAVA_FRAME, frame->id, line_of(frame), texts, 3);
  for (size_t i = 0; i < 3; i++) CALL(int, jvm.tool, DEALLOCATE, texts[i]);
  CALL(void, jvm.env, DELETE_LOCAL_REF, class);
}

// Makes a frame that has a class and no method, so that each class has sites of its own.
bool frame_for_class_of(void *reference, struct java_frame *frame) {
  void *object = CALL(void *, jvm.env, NEW_LOCAL_REF, reference);
  if (!object) return false;
  void *class = CALL(void *, jvm.env, GET_OBJECT_CLASS, object);
  char *texts[3] = {0};
  CALL(int, jvm.tool, GET_CLASS_SIGNATURE, class, &texts[0], NULL);
  uint64_t hash = 0;
  for (const char *letter = texts[0] ?: ""; *letter; letter++) hash = mix(hash, (uint8_t)*letter);
  *frame = (struct java_frame){OBJECTS_CLASS, (void *)hash};
  enter_probe();
  lock_tables();
  bool is_new = queue_name((struct unnamed){java_frame_id(frame), NULL, OBJECTS_CLASS});
  unlock_tables();
  leave_probe();
  if (is_new) journal_name(RECORD_JAVA_FRAME, java_frame_id(frame), 0, texts, 3);
  CALL(int, jvm.tool, DEALLOCATE, texts[0]);
  CALL(void, jvm.env, DELETE_LOCAL_REF, class);
  CALL(void, jvm.env, DELETE_LOCAL_REF, object);
  return true;
}

static void name_function(const struct unnamed *frame) {
  Dl_info found;
  if (dladdr(frame->place, &found) && found.dli_sname)
    journal_name(RECORD_SYMBOL, frame->id, (char *)frame->place - (char *)found.dli_saddr,
                 (char *const *)&found.dli_sname, 1);
}

void name_java_frames(void) {
  for (; names_journalled < LOAD_ACQUIRE(names_queued) && !is_journal_crowded();
       names_journalled++) {
    const struct unnamed *frame = &names[names_journalled];
    frame->id &PYTHON_FRAME_BIT ? name_method(frame) : name_function(frame);
  }
}

// AsyncGetCallTrace gives only those methods that a tool has asked for before.
static void on_class_prepared(jvm_interface tool, void *env, void *thread, void *class) {
  (void)env, (void)thread;
  int32_t count;
  void *methods;
  if (!CALL(int, tool, GET_CLASS_METHODS, class, &count, &methods))
    CALL(int, tool, DEALLOCATE, methods);
}

// AsyncGetCallTrace also works only if a tool listens for this event.
static void on_class_loaded(void) {}

// A thread that asked for its stack after this could be stopped for good, with its locks held.
static void on_death(void) {
  STORE(get_call_trace, NULL);
  give_up_on_jvm();
}

enum { FIRST_EVENT = 50, DEATH, CLASS_LOADED = 55, CLASS_PREPARED, OBJECT_SAMPLED = 86 };
enum { DISABLE, ENABLE };

void stop_java_frames(void) {
  static const int events[] = {DEATH, CLASS_LOADED, CLASS_PREPARED, OBJECT_SAMPLED};
  STORE(get_call_trace, NULL);
  for (size_t i = 0; i < sizeof events / sizeof *events; i++)
    CALL(int, jvm.tool, SET_EVENT_MODE, DISABLE, events[i], NULL);
}

static void listen_to_jvm(void) {
  void *callbacks[] = {
      [DEATH - FIRST_EVENT] = on_death,
      [CLASS_LOADED - FIRST_EVENT] = on_class_loaded,
      [CLASS_PREPARED - FIRST_EVENT] = on_class_prepared,
      [OBJECT_SAMPLED - FIRST_EVENT] = start_java_heap() ? on_object_sampled : NULL};
  CALL(int, jvm.tool, SET_EVENT_CALLBACKS, callbacks, (int)sizeof callbacks);
  for (int event = FIRST_EVENT; event <= OBJECT_SAMPLED; event++)
    if (callbacks[event - FIRST_EVENT]) CALL(int, jvm.tool, SET_EVENT_MODE, ENABLE, event, NULL);
}

void start_java_frames(void) {
  enum { CAN_GET_SOURCE_FILE = 1 << 11, CAN_GET_LINES = 1 << 12, LOCAL_REFERENCES = 1 << 15 };
  uint32_t capabilities[4] = {CAN_GET_SOURCE_FILE | CAN_GET_LINES};
  CALL(int, jvm.tool, ADD_CAPABILITIES, capabilities);
  listen_to_jvm();
  int32_t count;
  void **classes, *unsafe;
  if (CALL(int, jvm.env, PUSH_LOCAL_FRAME, LOCAL_REFERENCES)) return;
  if (!CALL(int, jvm.tool, GET_LOADED_CLASSES, &count, &classes)) {
    for (int32_t i = 0; i < count; i++) on_class_prepared(jvm.tool, NULL, NULL, classes[i]);
    CALL(int, jvm.tool, DEALLOCATE, classes);
  }
  const char *name = "jdk/internal/misc/Unsafe";
  allocate_memory = find_java_method(name, "allocateMemory0", "(J)J", GET_METHOD_ID, &unsafe);
  reallocate_memory = find_java_method(name, "reallocateMemory0", "(JJ)J", GET_METHOD_ID, &unsafe);
  CALL(void *, jvm.env, POP_LOCAL_FRAME, NULL);
  if (allocate_memory) STORE_RELEASE(get_call_trace, dlsym(jvm.library, "AsyncGetCallTrace"));
}
