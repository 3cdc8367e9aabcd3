// Joins a HotSpot JVM from the watcher's thread, has its garbage collected, and reads its sizes.
//
// It goes through JNI and JVMTI, so it sends no signal and needs no tool, flag or attach socket.
#include "jvm.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// A program may load the JVM, and never start it.
#define LONGEST_START_UP_NS (10000 * MS)
#define LEAST_REST_NS (250 * MS)
// Finalizers and java.lang.ref.Cleaner run on threads that cannot be waited for.
#define CLEANERS_NS (20 * MS)
enum {
  // Collecting this often keeps garbage from outliving a small part of a run of any length.
  REST_DIVISOR = 12,
  COLLECTION_COST_RATIO = 25,
  MOST_REFERENCE_ROUNDS = 100000,
};

PER_PROCESS struct jvm jvm;

static char library_path[4096];
static bool is_launcher;

PER_PROCESS static struct {
  enum { ABSENT, LOADED, JOINED, GIVEN_UP } state;
  void *reference_class, *await_references;
  const char *counters;
  int64_t first_asked_ns, collection_due_ns, collected_iteration;
  int64_t most_live_bytes, metaspace_bytes;
} host;

PER_RECORDING static struct {
  int64_t collections, live_bytes;
  int64_t followed_ns, own_collections, own_old_collections;
} heap;

void look_for_java_launcher(void) { is_launcher = dlsym(RTLD_DEFAULT, "JLI_Launch"); }

void note_jvm_library(const char *path) {
  if (host.state != ABSENT) return;
  snprintf(library_path, sizeof library_path, "%s", path);
  STORE_RELEASE(host.state, LOADED);
}

bool jvm_is_starting(void) {
  if (LOAD(host.state) != LOADED && !(is_launcher && LOAD(host.state) == ABSENT)) return false;
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  if (!host.first_asked_ns) host.first_asked_ns = now_ns;
  return !shared->header.is_forked && now_ns - host.first_asked_ns < LONGEST_START_UP_NS;
}

// Before JDK 21 a JVM is listed as created while it is still unsafe to join. It starts this thread
// last.
static void look_for_periodic_thread(void *result) {
  long folder = open_privately("/proc/self/task", O_RDONLY | O_DIRECTORY);
  if (folder < 0) return;
  _Alignas(struct dirent64) char entries[4096];
  bool is_found = false;
  for (long bytes; (bytes = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
    for (long at = 0; at < bytes && !is_found;
         at += ((struct dirent64 *)(entries + at))->d_reclen) {
      char path[320], name[32];
      snprintf(path, sizeof path, "/proc/self/task/%s/comm",
               ((struct dirent64 *)(entries + at))->d_name);
      is_found = read_small_file(path, name, sizeof name) && !strcmp(name, "VM Periodic Tas\n");
    }
  syscall(SYS_close, folder);
  *(bool *)result = is_found;
}

static bool has_periodic_thread(void) {
  bool is_found = false;
  enter_probe();
  lock_tables();
  unlock_in_service();
  with_own_descriptors(look_for_periodic_thread, &is_found);
  relock_in_service();
  unlock_tables();
  leave_probe();
  return is_found;
}

static uint64_t exported_word(const char *name) {
  const uint64_t *word = dlsym(jvm.library, name);
  return word ? *word : 0;
}

// Finds the counters that jstat reads, through the table that HotSpot exports for debuggers.
static const char *find_counters(void) {
  const char *entry = (const char *)exported_word("gHotSpotVMStructs");
  uint64_t stride = exported_word("gHotSpotVMStructEntryArrayStride"),
           type = exported_word("gHotSpotVMStructEntryTypeNameOffset"),
           field = exported_word("gHotSpotVMStructEntryFieldNameOffset"),
           address = exported_word("gHotSpotVMStructEntryAddressOffset");
  for (; entry && stride && *(char **)(entry + type); entry += stride)
    if (!strcmp(*(char **)(entry + type), "PerfMemory") &&
        !strcmp(*(char **)(entry + field), "_start"))
      return **(char ***)(entry + address);
  return NULL;
}

// Returns a counter's value, or -1 if there is none, as under -XX:-UsePerfData.
static int64_t read_counter(const char *name) {
  const struct {
    uint32_t magic;
    uint8_t byte_order, major_version, minor_version, is_ready;
    int32_t used_bytes, overflow_bytes;
    int64_t changed_at;
    int32_t first_entry, entries;
  } *head = (const void *)host.counters;
  if (!head || head->major_version != 2) return -1;
  const char *at = host.counters + head->first_entry;
  for (int32_t left = head->entries; left > 0; left--) {
    const struct {
      int32_t bytes, name, vector_length;
      uint8_t type, flags, units, variability;
      int32_t data;
    } *entry = (const void *)at;
    if (!strcmp(at + entry->name, name)) return *(const int64_t *)(at + entry->data);
    at += entry->bytes;
  }
  return -1;
}

static bool has_thrown(void) {
  bool has = CALL(uint8_t, jvm.env, EXCEPTION_CHECK);
  if (has) CALL(void, jvm.env, EXCEPTION_CLEAR);
  return has;
}

// The watcher never leaves its native frame, so the class's local reference stays valid.
void *find_java_method(const char *class_name, const char *name, const char *signature,
                       enum jni_function getter, void **class) {
  *class = CALL(void *, jvm.env, FIND_CLASS, class_name);
  if (has_thrown()) return NULL;
  void *method = CALL(void *, jvm.env, getter, *class, name, signature);
  return has_thrown() ? NULL : method;
}

// Stops calling the JVM. Once it is shutting down, a call into it may never return.
void give_up_on_jvm(void) { STORE(host.state, GIVEN_UP); }

static void join_if_ready(void) {
  if (!has_periodic_thread()) return;
  if (!jvm.library) jvm.library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
  int (*list)(jvm_interface *, int, int *) =
      jvm.library ? dlsym(jvm.library, "JNI_GetCreatedJavaVMs") : NULL;
  int count = 0;
  if (!list || list(&jvm.machine, 1, &count) || !count) return;
  struct {
    int version;
    const char *name;
    void *group;
  } thread = {JNI_1_6, "leakhunt", NULL};
  if (CALL(int, jvm.machine, ATTACH_AS_DAEMON, &jvm.env, &thread) ||
      (!jvm.tool && CALL(int, jvm.machine, GET_ENV, &jvm.tool, JVMTI_1_1)))
    return give_up_on_jvm();
  STORE(jvm.functions, *jvm.env);
  host.counters = find_counters();
  host.await_references = find_java_method("java/lang/ref/Reference", "waitForReferenceProcessing",
                                           "()Z", GET_STATIC_METHOD_ID, &host.reference_class);
  STORE(host.state, JOINED);
  start_java_frames();
}

static void await_cleaners(void) {
  for (int round = 0; host.await_references && round < MOST_REFERENCE_ROUNDS; round++) {
    bool has_more = CALL(uint8_t, jvm.env, CALL_STATIC_BOOLEAN_METHOD, host.reference_class,
                         host.await_references, NULL);
    if (has_thrown() || !has_more) break;
  }
  nanosleep(&(struct timespec){0, CLEANERS_NS}, NULL);
}

// A request may be ignored, so it counts only if an object made for the purpose is gone.
static bool collect(bool is_last) {
  void *object = CALL(void *, jvm.env, NEW_STRING, "leakhunt");
  void *witness = has_thrown() ? NULL : CALL(void *, jvm.env, NEW_WEAK_GLOBAL_REF, object);
  if (!witness) return has_thrown(), false;
  CALL(void, jvm.env, DELETE_LOCAL_REF, object);
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  CALL(int, jvm.tool, FORCE_COLLECTION);
  if (!is_last) note_pause(began_ns);
  bool is_gone = CALL(uint8_t, jvm.env, IS_SAME_OBJECT, witness, NULL);
  CALL(void, jvm.env, DELETE_WEAK_GLOBAL_REF, witness);
  if (is_gone) await_cleaners();
  return is_gone;
}

// An object with a finalizer lets go of what it refers to only at a second collection.
void collect_java_garbage(bool is_last) {
  if (!policy.forces_collections || LOAD(host.state) != JOINED || LOAD(shared->header.is_exiting))
    return;
  if (is_last) collect(is_last);
  begin_java_collection();
  if (!collect(is_last)) return;
  // All that survives a full collection is in the old generation.
  STORE(heap.live_bytes, read_counter("sun.gc.generation.1.space.0.used"));
  STORE(host.most_live_bytes, read_counter("sun.gc.generation.1.maxCapacity"));
  end_java_collection();
  ADD(heap.collections, 1);
  name_java_frames();
}

static void collect_if_due(void) {
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC), iteration = leakhunt_iterations();
  if (began_ns < host.collection_due_ns || iteration == host.collected_iteration) return;
  host.collected_iteration = iteration;
  close_window_if_due(true);  // the top of the sawtooth
  int64_t cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
  collect_java_garbage(false);
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC), cost_ns = now_ns - began_ns - CLEANERS_NS;
  // Time spent waiting for a core is not the collection's cost.
  cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu_ns;
  if (cpu_ns < cost_ns) cost_ns = cpu_ns;
  // This may be the checkpoint as of which the run is judged, so its figure must be fresh.
  enter_probe();
  allocator_held_bytes(true);
  leave_probe();
  close_window_if_due(true);
  int64_t rest_ns = (now_ns - LOAD(shared->header.began_ns)) / REST_DIVISOR;
  if (rest_ns < cost_ns * COLLECTION_COST_RATIO) rest_ns = cost_ns * COLLECTION_COST_RATIO;
  host.collection_due_ns = now_ns + (rest_ns > LEAST_REST_NS ? rest_ns : LEAST_REST_NS);
}

// Follows the collections that the JVM makes by itself. Only a full one clears all garbage, and
// its own counter says when that has happened, under every collector that has generations.
static void follow_own_collections(void) {
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  int64_t old = read_counter("sun.gc.collector.1.invocations"),
          all = old + read_counter("sun.gc.collector.0.invocations");
  // What has been sampled by now is older than the next collection, so it can be judged by that.
  if (all == heap.own_collections) return begin_java_collection();
  if (now_ns - heap.followed_ns < LEAST_REST_NS) return;
  bool is_first = !heap.followed_ns, is_full = old != heap.own_old_collections;
  heap.followed_ns = now_ns;
  heap.own_collections = all;
  heap.own_old_collections = old;
  end_java_collection();
  begin_java_collection();
  if (is_first || !is_full) return;
  STORE(heap.live_bytes, read_counter("sun.gc.generation.1.space.0.used"));
  STORE(host.most_live_bytes, read_counter("sun.gc.generation.1.maxCapacity"));
  ADD(heap.collections, 1);
  // The run is judged as of its last full collection. Any later, the newest objects are missing.
  close_window_if_due(true);
}

void forget_java_samples(void) {
  if (LOAD(host.state) == JOINED) drop_java_samples();
}

void leave_jvm(void) {
  if (LOAD(host.state) != JOINED) return;
  stop_java_frames();
  stop_java_heap();
  CALL(int, jvm.machine, DETACH);
  STORE(host.state, LOADED);
}

void tend_jvm(void) {
  if (LOAD_ACQUIRE(host.state) == LOADED) join_if_ready();
  if (LOAD(host.state) != JOINED) return;
  STORE(host.metaspace_bytes, read_counter("sun.gc.metaspace.capacity"));
  tend_java_heap();
  name_java_frames();
  if (LOAD(shared->header.counted_by) == BY_NOTHING) return;
  policy.spares_service ? follow_own_collections() : collect_if_due();
}

void describe_jvm(struct jvm_sizes *sizes) {
  sizes->collections = LOAD(heap.collections);
  sizes->live_bytes = sizes->collections ? LOAD(heap.live_bytes) : -1;
  sizes->is_present = has_jvm();
  sizes->most_live_bytes = LOAD(host.most_live_bytes) ?: -1;
  sizes->metaspace_bytes = LOAD(host.metaspace_bytes) ?: -1;
}
