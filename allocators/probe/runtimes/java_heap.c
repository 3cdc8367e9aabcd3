// Samples the objects on a JVM's heap, through JVMTI's sampled allocations.
//
// Nearly all objects die young. So a sample waits here, with its stack and a weak reference, and
// joins the probe's tables only when it has outlived a full collection.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "jvm.h"

enum {
  WAITING_CAPACITY = 4096,
  LEAST_INTERVAL_BYTES = 8 << 10,
  FIRST_INTERVAL_BYTES = 32 << 10,
  MOST_INTERVAL_BYTES = 1 << 30,
  MOST_SAMPLES_PER_SECOND = 2000,  // each takes about 5 microseconds
  MOST_MONITORED_SAMPLES_PER_SECOND = 400,
  // No block has an address with this bit, so these can share the table of samples.
  KEY_TAG = 4,
  KEY_SHIFT = 4,
};

enum { CAN_SAMPLE_OBJECTS = 1 << (43 - 32) };
static const uint32_t capabilities[4] = {0, CAN_SAMPLE_OBJECTS};

enum state { UNUSED, FILLING, WAITING };

struct waiting {
  uint8_t state, stage, depth;
  uint32_t collections_begun;
  void *reference;
  int64_t iteration, bytes;
  double weight;
  struct java_frame frames[JAVA_DEPTH - 1];  // the object's class will be the innermost frame
};

PER_PROCESS static struct {
  struct waiting *waiting;
  uint32_t cursor, collections_begun;
  int32_t interval_bytes;
  int64_t samples, samples_at_look, looked_ns;
  bool was_crowded;
} heap;

static void set_interval(int64_t bytes) {
  if (bytes < LEAST_INTERVAL_BYTES || bytes > MOST_INTERVAL_BYTES) return;
  STORE(heap.interval_bytes, (int32_t)bytes);
  CALL(int, jvm.tool, SET_HEAP_SAMPLING_INTERVAL, (int32_t)bytes);
}

static struct waiting *claim_entry(void) {
  for (unsigned tries = 0; tries < WAITING_CAPACITY; tries++) {
    struct waiting *entry = &heap.waiting[ADD(heap.cursor, 1) % WAITING_CAPACITY];
    uint8_t unused = UNUSED;
    if (__atomic_compare_exchange_n(&entry->state, &unused, FILLING, false, __ATOMIC_ACQUIRE,
                                    __ATOMIC_RELAXED))
      return entry;
  }
  return NULL;
}

static void take_java_stack(jvm_interface tool, struct waiting *entry) {
  struct {
    void *method;
    int64_t location;
  } frames[JAVA_DEPTH - 1];
  int32_t depth;
  if (CALL(int, tool, GET_STACK_TRACE, NULL, 0, JAVA_DEPTH - 1, frames, &depth)) depth = 0;
  entry->depth = (uint8_t)depth;
  for (int32_t i = 0; i < depth; i++)
    entry->frames[i] = (struct java_frame){(int32_t)frames[i].location, frames[i].method};
}

void on_object_sampled(jvm_interface tool, jvm_interface env, void *thread, void *object,
                       void *class, int64_t bytes) {
  (void)thread, (void)class;
  // The JVM drew this thread's distance to this sample when it took the one before.
  static __thread int32_t drawn_bytes __attribute__((tls_model("initial-exec")));
  int32_t interval_bytes = drawn_bytes ?: LOAD(heap.interval_bytes);
  drawn_bytes = LOAD(heap.interval_bytes);
  if (!observing() || !is_sampling() || LOAD(is_in_trials) || self.is_watcher) return;
  ADD(heap.samples, 1);
  struct waiting *entry = claim_entry();
  if (!entry) return;
  entry->iteration = leakhunt_iterations() - 1;
  enter_probe();  // the JVM's memory for the reference is not the program's
  entry->stage = current_stage();
  entry->bytes = bytes;
  entry->weight = -1 / expm1(-(double)bytes / interval_bytes);
  take_java_stack(tool, entry);
  entry->reference = CALL(void *, env, NEW_WEAK_GLOBAL_REF, object);
  entry->collections_begun = LOAD(heap.collections_begun);
  leave_probe();
  STORE_RELEASE(entry->state, entry->reference ? WAITING : UNUSED);
}

// In earlier updates, asking about a method whose class has been unloaded can crash the JVM.
static bool are_method_ids_safe(void) {
  char *version;
  int major = 0, minor = 0, update = 0;
  if (CALL(int, jvm.tool, GET_SYSTEM_PROPERTY, "java.vm.version", &version)) return false;
  sscanf(version, "%d.%d.%d", &major, &minor, &update);
  CALL(int, jvm.tool, DEALLOCATE, version);
  return major > 21 || (major == 21 && update >= 3) || (major == 17 && update >= 11) ||
         (major == 11 && update >= 23);
}

// Returns false before Java 11, and if another tool samples the heap already.
bool start_java_heap(void) {
  enum { JVMTI_11 = 0x300b0000 };
  int32_t version = 0;
  CALL(int, jvm.tool, GET_VERSION, &version);
  if (!(policy.forces_collections || policy.spares_service) || version < JVMTI_11 ||
      !are_method_ids_safe() || CALL(int, jvm.tool, ADD_CAPABILITIES, capabilities) ||
      !(heap.waiting = heap.waiting ?: map_own_memory(WAITING_CAPACITY * sizeof *heap.waiting)))
    return false;
  set_interval(FIRST_INTERVAL_BYTES);
  return true;
}

static bool is_gone(void *reference) {
  return CALL(uint8_t, jvm.env, IS_SAME_OBJECT, reference, NULL);
}

static void drop(struct waiting *entry) {
  CALL(void, jvm.env, DELETE_WEAK_GLOBAL_REF, entry->reference);
  STORE_RELEASE(entry->state, UNUSED);
}

#define FOR_EACH_WAITING(entry)                                                                \
  for (struct waiting *entry = heap.waiting; entry < heap.waiting + WAITING_CAPACITY; entry++) \
    if (LOAD_ACQUIRE(entry->state) == WAITING)

// Keeps the cost of sampling low, and room in the table. The watcher calls this often.
void tend_java_heap(void) {
  enum { SAMPLES_BETWEEN_LOOKS = WAITING_CAPACITY / 8 };
  int64_t samples = LOAD(heap.samples) - heap.samples_at_look;
  if (samples < SAMPLES_BETWEEN_LOOKS) return;
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  int64_t most = policy.is_monitored ? MOST_MONITORED_SAMPLES_PER_SECOND : MOST_SAMPLES_PER_SECOND;
  int64_t affordable = (now_ns - heap.looked_ns) / MS * most / 1000 + 1;
  heap.samples_at_look += samples;
  heap.looked_ns = now_ns;
  unsigned live = 0;
  FOR_EACH_WAITING(entry) is_gone(entry->reference) ? drop(entry) : (void)live++;
  bool is_crowded = live > WAITING_CAPACITY / 2;
  if (is_crowded) {
    FOR_EACH_WAITING(entry)
    next_random(&self.random) >> 31 ? drop(entry) : (void)(entry->weight *= 2);
  }
  if (!is_crowded && samples <= affordable) return;
  heap.was_crowded = true;
  set_interval((int64_t)heap.interval_bytes * (samples > 8 * affordable ? 8 : 2));
}

void begin_java_collection(void) { ADD(heap.collections_begun, 1); }

static void admit(struct waiting *entry) {
  static struct stack stack;
  if (!frame_for_class_of(entry->reference, &stack.java[0])) return drop(entry);
  memcpy(stack.java + 1, entry->frames, entry->depth * sizeof *entry->frames);
  stack.java_depth = entry->depth + 1u;
  // The weight is rounded up or down at random, so that its mean is kept.
  double weight = fmin(entry->weight + next_random(&self.random) / 0x1p32, UINT16_MAX << 8);
  enter_probe();
  lock_tables();
  struct sample sample = describe_sample(site_of_stack(&stack, DOMAIN_JAVA, entry->stage),
                                         (uintptr_t)entry->reference << KEY_SHIFT | KEY_TAG,
                                         (size_t)entry->bytes, CLASS_JAVA);
  sample.iteration = entry->iteration;
  sample.thread_id = 0;
  bool is_kept = keep_sample(sample, (uint32_t)weight, true);
  unlock_tables();
  leave_probe();
  is_kept ? STORE_RELEASE(entry->state, UNUSED) : drop(entry);
}

// Returns null unless it is a Java object's. Only this thread adds such samples, so an entry cannot
// become one meanwhile.
static void *reference_in(const struct sample *sample) {
  uint64_t key = LOAD(sample->address);
  bool is_javas = key % (1 << KEY_SHIFT) == KEY_TAG && LOAD(sample->size_class) == CLASS_JAVA;
  return is_javas ? (void *)(key >> KEY_SHIFT) : NULL;
}

// Call this just before the tables are discarded.
void drop_java_samples(void) {
  if (!heap.waiting) return;
  for (int64_t index = 1; index < LOAD(shared->header.samples_used); index++) {
    void *reference = reference_in(&shared->samples[index]);
    if (reference) CALL(void, jvm.env, DELETE_WEAK_GLOBAL_REF, reference);
  }
  FOR_EACH_WAITING(entry) drop(entry);
}

// Another tool may then sample the heap. A thread may still be filling an entry, so they stay.
void stop_java_heap(void) {
  if (heap.waiting) CALL(int, jvm.tool, RELINQUISH_CAPABILITIES, capabilities);
}

// Brings the tables up to date with a collection that has just ended.
void end_java_collection(void) {
  if (!heap.waiting) return;
  for (int64_t index = 1; index < LOAD(shared->header.samples_used); index++) {
    void *reference = reference_in(&shared->samples[index]);
    if (reference && is_gone(reference) &&
        forget_sample((uintptr_t)reference << KEY_SHIFT | KEY_TAG, NULL))
      CALL(void, jvm.env, DELETE_WEAK_GLOBAL_REF, reference);
  }
  FOR_EACH_WAITING(entry) {
    if (entry->collections_begun != heap.collections_begun) admit(entry);
  }
  if (!heap.was_crowded) set_interval(heap.interval_bytes / 2);
  heap.was_crowded = false;
}
