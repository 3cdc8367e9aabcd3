// The few parts of JNI and JVMTI that the probe calls, declared here so that it builds without a
// JDK. Both are tables of functions, whose positions their specifications fix.
#pragma once

#include "probe.h"

typedef void *const *const *jvm_interface;  // a JavaVM, a JNIEnv or a jvmtiEnv

enum { JNI_1_6 = 0x10006, JVMTI_1_1 = 0x30010100 };
enum { DETACH = 5, GET_ENV, ATTACH_AS_DAEMON };

enum jni_function {
  FIND_CLASS = 6,
  EXCEPTION_CLEAR = 17,
  PUSH_LOCAL_FRAME = 19,
  POP_LOCAL_FRAME = 20,
  NEW_GLOBAL_REF = 21,
  DELETE_LOCAL_REF = 23,
  IS_SAME_OBJECT = 24,
  NEW_LOCAL_REF = 25,
  GET_OBJECT_CLASS = 31,
  GET_METHOD_ID = 33,
  GET_STATIC_METHOD_ID = 113,
  CALL_STATIC_BOOLEAN_METHOD = 119,
  GET_STRING_CHARS = 165,
  NEW_STRING = 167,
  GET_STRING_UTF_CHARS = 169,
  GET_BOOLEAN_ELEMENTS = 183,
  GET_DOUBLE_ELEMENTS = 190,
  NEW_WEAK_GLOBAL_REF = 226,
  DELETE_WEAK_GLOBAL_REF = 227,
  EXCEPTION_CHECK = 228,
};

// The specification numbers these from 1.
enum jvmti_function {
  SET_EVENT_MODE = 2 - 1,
  DEALLOCATE = 47 - 1,
  GET_CLASS_SIGNATURE = 48 - 1,
  GET_SOURCE_FILE_NAME = 50 - 1,
  GET_CLASS_METHODS = 52 - 1,
  GET_METHOD_NAME = 64 - 1,
  GET_DECLARING_CLASS = 65 - 1,
  GET_LINE_TABLE = 70 - 1,
  GET_LOADED_CLASSES = 78 - 1,
  GET_VERSION = 88 - 1,
  GET_STACK_TRACE = 104 - 1,
  FORCE_COLLECTION = 108 - 1,
  SET_EVENT_CALLBACKS = 122 - 1,
  GET_SYSTEM_PROPERTY = 131 - 1,
  ADD_CAPABILITIES = 142 - 1,
  RELINQUISH_CAPABILITIES = 143 - 1,
  SET_HEAP_SAMPLING_INTERVAL = 156 - 1,
};

// None of these functions takes a float, so all arguments travel as words.
#define CALL(result, interface, function, ...) \
  ((result (*)(jvm_interface, ...))(*(interface))[function])(interface, ##__VA_ARGS__)

#pragma GCC visibility push(hidden)

struct jvm {
  void *library;
  jvm_interface machine, tool;
  jvm_interface env;       // the watcher's own
  void *const *functions;  // of JNI
};
extern struct jvm jvm;

void *find_java_method(const char *class_name, const char *name, const char *signature,
                       enum jni_function getter, void **class);
void start_java_frames(void);
void stop_java_frames(void);
void give_up_on_jvm(void);
void name_java_frames(void);
bool frame_for_class_of(void *reference, struct java_frame *frame);  // false if its object is gone

// ---- java_heap.c. All but the first run on the watcher's thread.

void on_object_sampled(jvm_interface tool, jvm_interface env, void *thread, void *object,
                       void *class, int64_t bytes);
bool start_java_heap(void);
void stop_java_heap(void);
void drop_java_samples(void);
void tend_java_heap(void);
void begin_java_collection(void);
void end_java_collection(void);

#pragma GCC visibility pop
