// What the probe's files share: the real allocator, per-thread state and the hot path.
//
// Rules for every hook: never allocate, never log, keep errno, and take no lock unless a
// stack is being recorded or a recorded block is being released.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "shared.h"

#define MS 1000000ll

#define EXPORT __attribute__((visibility("default")))
#define HOT static inline __attribute__((always_inline))
#define COLD __attribute__((noinline, cold))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELAXED)
// For a flag or a pointer that tells another thread that other memory is ready. On x86-64 these
// are the same instructions as the two above, but Arm would otherwise reorder them.
#define LOAD_ACQUIRE(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE_RELEASE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_fetch_add(&(place), (value), __ATOMIC_RELAXED)

// The next definition of `name` after the probe. All are looked up at start-up: dlsym takes the
// loader's lock, wipes dlerror, and is safe neither in a signal handler nor after a vfork.
#define NEXT(name) NEXT_OF_VERSION(name, NULL)

// Before glibc 2.36, dlsym finds the oldest version of a symbol. So a function whose versions
// behave differently must name the one that programs are linked against today.
#define NEXT_OF_VERSION(name, version)                                             \
  ({                                                                               \
    static struct next next                                                        \
        __attribute__((section("next_functions"), used)) = {#name, version, NULL}; \
    (__typeof__(&name))(LOAD(next.function) ?: look_up_next(&next));               \
  })

// Aligned as compilers align any object of this size, so that the section is an array of them.
struct next {
  _Alignas(32) const char *name;
  const char *glibc_version;
  void *function;
};

// A forked child starts these from zero again.
#define PER_PROCESS __attribute__((section("per_process")))
// So does each new recording of a live service. Other threads run meanwhile, so these must be used
// only by the watcher or with the tables' lock held.
#define PER_RECORDING __attribute__((section("per_recording")))

// CPython's description of a built-in function.
enum { METH_NOARGS = 4, METH_O = 8 };

struct method {
  const char *name;
  void *(*function)(void *, void *);
  int flags;
  const char *doc;
};

#pragma GCC visibility push(hidden)

// ---- startup.c, life_cycle.c

struct span {
  uintptr_t start, end;
};

static inline bool is_within(struct span span, const void *address) {
  return (uintptr_t)address >= span.start && (uintptr_t)address < span.end;
}

struct allocator {
  void *(*malloc)(size_t);
  void (*free)(void *);
  void *(*calloc)(size_t, size_t);
  void *(*realloc)(void *, size_t);
  size_t (*usable_size)(void *);
  bool is_glibc, leaves_links;
  bool is_overridden;  // by an allocator that is linked into the program
  // From `self` to jemalloc's count of the bytes that this thread has freed, or 0.
  ptrdiff_t freed_bytes_offset;
  struct span code;
};

// Initial-exec TLS with no destructor: reaching it can never allocate.
struct thread {
  // Null sends a hook down its slow path: before the thread's first call, inside the probe
  // or the allocator, when the thread has no slot, and when the probe is off.
  struct count *counts;
  uint64_t random;
  uint32_t first_class;  // CLASS_NATIVE, or CLASS_PYTHON_LARGE inside Python's allocator
  uint32_t slot, id;
  uint8_t busy;
  bool registered, has_stage, is_collecting, is_watcher, has_own_descriptors;
  bool is_searcher;  // for holders, in a live service: its stacks would crowd out the service's
  bool marks_tasks;  // its last mark was a Python task's, and holds for that task alone
  uint8_t stage;
  uint8_t pool;   // whose block is being sampled, or whose own memory is being allocated
  uint8_t route;  // these two are as of the last stack that it took
  uint16_t request;
  int64_t iteration, stage_began_ns;
  uintptr_t pool_frame;  // of the hook that set `pool`, or 0 if the pool itself did
};

extern __thread struct thread self __attribute__((tls_model("initial-exec")));
extern struct allocator real;
extern bool recording;          // false until start-up ends, with no supervisor, and in a new child
extern bool is_wiped_in_child;  // whether the kernel sees to the last of those

extern struct policy policy;  // all off until the recording starts
extern struct board *board;   // read-only in all but the root of the tree and its forks

extern bool is_injected;  // into a running process, and not preloaded

bool map_board(bool is_writable);
void prepare_process(const char *agent_path);
bool start_recording(const struct policy *chosen, const char *agent_path);
void stop_recording(void);
// On the watcher's thread:
bool discard_recording(void);
bool start_late_recording(void);
bool ask_for_wiping(void);
void start_thread_slots(void);
bool start_probe(void);  // false while the real allocator is still being looked up
void *first_malloc(size_t bytes);
bool are_next_functions_known(void);
void *next_function(const char *name);
void *look_up_next(const struct next *next);
struct span segment_around(void *address);
void register_thread(void);
void recount_slots(void);

// ---- attach.c, imports.c

extern EXPORT enum attachment leakhunt_attachment;  // the supervisor reads this from outside

bool prepare_service(void);  // these three run on the watcher's thread
void enter_process(void);
void leave_process(void);
void *programs_function(const char *name);  // the one that it calls while no hook is in
void redirect_imports(void);                // of the libraries that are new since the last call
void restore_imports(void);

// ---- service.c, growth.c

void watch_service(void);  // returns when the watcher is to end
bool is_called_off(void);  // whether a search for holders should end at once
void note_growth(const struct checkpoint *checkpoint);
extern bool is_tracing_forced;
bool is_tracing(void);  // false while a monitored process is level

// ---- tables.c

extern struct shared *shared;
extern char spool_folder[4096], file_stem[4160];
extern pid_t tables_pid;  // of the process that the tables describe

bool map_blank_tables(void);
void *reserve_table(size_t bytes);  // start-up only
// With the lock held, before the first `count` entries of the samples or the sites are used.
void grow_table(void *table, size_t entry_bytes, int64_t count, int64_t *count_in_file);
// For tables that only some programs need. The memory is left out of RSS, and no child has it.
void *map_own_memory(size_t bytes);
void unmap_own_memory(void *start, size_t bytes);
extern int64_t own_mapped_bytes;
int64_t tables_resident_bytes(void);
bool claim_file(void);
bool may_write_file_of(size_t bytes);
bool share_tables(void);  // false if they could not be

static inline void refresh_counts(void) {
  bool fast = self.slot && !self.busy;
  self.counts = fast ? shared->slots[self.slot] + self.first_class : NULL;
}

// Calls made between these two are the probe's or the allocator's own, and are not counted.
static inline void enter_probe(void) {
  self.busy++;
  self.counts = NULL;
}

static inline void leave_probe(void) {
  self.busy--;
  refresh_counts();
}

static inline bool observing(void) {
  if (UNLIKELY(!self.registered)) register_thread();
  return LOAD_ACQUIRE(recording) && !self.busy && (is_wiped_in_child || getpid() == tables_pid);
}

static inline int64_t clock_ns(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

HOT uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ull;
  return hash ^ (hash >> 29);
}

HOT uint32_t next_random(uint64_t *state) {
  *state = *state * 0xd1342543de82ef95ull + 1;
  return (uint32_t)(*state >> 32);
}

// ---- block_sizes.c

enum { SMALL_BYTES = 1024 };

// What the allocator gives for each small request, or 0 where it must be asked.
extern uint16_t given_bytes[SMALL_BYTES];

void learn_block_sizes(void);

// ---- rates.c: how often each class is sampled

// An allocation is sampled when a random 32-bit number is below its class's threshold.
extern uint32_t thresholds[CLASS_COUNT];

enum { ALWAYS_SAMPLED_BYTES = 64 << 10 };

#define NO_CALLER UINT16_MAX

// Says whether a class is one of a heap or a pool, whose blocks are many and so are sampled.
static inline bool is_block_class(unsigned size_class) {
  return size_class < CLASS_ANONYMOUS_MAPPING || size_class >= CLASS_POOL;
}

// Threads are always sampled, so their threshold doubles as the switch.
static inline bool is_sampling(void) { return LOAD(thresholds[CLASS_THREAD]); }

void start_rates(void);
void stop_sampling(void);
void resume_sampling(void);                   // the next window's plan then sets each class's rate
void sample_evenly(const uint32_t *periods);  // by class alone, for trials
void consider_sample(void *block, size_t bytes, unsigned size_class, uintptr_t call_point);
void note_caller_samples(uint16_t caller, int change);  // with the lock held
int64_t count_window_allocations(void);                 // by estimate
void note_sample_cost(int64_t cost_ns);
bool plan_next_window(const struct checkpoint *checkpoint,
                      int64_t window_ns);  // true if it is dense

// Steps of 16 bytes below 1 KiB, then four to each doubling.
HOT unsigned class_of(size_t bytes) {
  if (LIKELY(bytes < 1024)) return (unsigned)(bytes >> 4);
  unsigned top = 63 - (unsigned)__builtin_clzll(bytes);
  unsigned index = 64 + (top - 10) * 4 + ((bytes >> (top - 2)) & 3);
  return index < HEAP_CLASSES ? index : HEAP_CLASSES - 1;
}

// ---- samples.c: the live samples. One lock guards them, the sites and the journal.

enum { FILTER_SLOTS = 1 << 19 };

// How many samples map to each slot, so that a free need look further only rarely.
extern uint8_t sample_filter[FILTER_SLOTS];

// Neighbouring blocks share a cache line of it.
HOT uint8_t *filter_slot(uintptr_t address) {
  return &sample_filter[(address >> 4) % FILTER_SLOTS];
}

HOT bool maybe_sampled(const void *block) { return LOAD(*filter_slot((uintptr_t)block)); }

void start_samples(void);
void lock_tables(void);
void unlock_tables(void);
void take_sample(uintptr_t address, size_t bytes, unsigned size_class, uint32_t weight,
                 uint16_t caller);
bool forget_sample(uintptr_t address, struct sample *copy);  // `copy` may be null
void restore_sample(const struct sample *copy);
// In a live service, these two let waiting allocations pass during slow work. Otherwise they do
// nothing. The tables may have changed by the second.
void unlock_in_service(void);
void relock_in_service(void);
// With the lock held:
struct sample *find_sample(uintptr_t address);
void start_window_of_samples(void);
void unlink_sample(uintptr_t address);
bool keep_sample(struct sample sample, uint32_t weight, bool may_thin);  // false if it was not kept
uint32_t store_sample(const struct sample *sample);  // counts it, without hashing it; 0 if full
void note_dropped_sample(void);
void free_an_entry(void);
void forget_samples(unsigned first_class, unsigned end_class);  // those of blocks alone
void release_sample(uint32_t index);
struct sample describe_sample(uint32_t site, uintptr_t address, size_t bytes, unsigned size_class);

// ---- loader_lock.c

bool begin_probes_listing(void);  // false if dl_iterate_phdr must not be called now
void end_probes_listing(void);
void begin_programs_listing(void);
void end_programs_listing(void);
void end_listing_in_child(void);

// ---- unwind.c, python_frames.c

enum { NATIVE_DEPTH = 160, PYTHON_DEPTH = 96, JAVA_DEPTH = 48, MODULE_CAPACITY = 2048 };

struct native_frame {
  uintptr_t address;
  uint32_t stack_height;  // of the frame's top, above the unwinder's own frame
  uint16_t module;
  bool in_interpreter;
};

struct python_frame {
  const char *code;
  int32_t instruction_offset;
  uint32_t stack_height;  // within the native frame that evaluates it
};

// As the JVM fills it in.
struct java_frame {
  int32_t bytecode_index;
  void *method;
};

// What a Python task is doing. It lies in a context variable, so the tasks that it starts have it.
struct label {
  int64_t stage_began_ns;
  const void *timed_context;  // the one that began the stage, and alone may end its timing
  pid_t pid;                  // a forked child numbers its stages and routes anew
  uint16_t request;
  uint8_t stage, route;
  bool has_stage;
};

struct stack {
  struct label label;
  uintptr_t base;
  unsigned native_depth, python_depth, java_depth;
  bool is_jvms_own, has_pool_frame;
  uint8_t pool;
  struct native_frame native[NATIVE_DEPTH];
  struct python_frame python[PYTHON_DEPTH];
  struct java_frame java[JAVA_DEPTH];
};

void find_unwinder_functions(void);
void start_unwinder(void);
void note_module_at(uintptr_t address);  // as a stack through it would
void note_main_stack(void);
void note_own_stack(uintptr_t top, size_t bytes);
bool is_stack_roomy(void);
void unwind_native(struct stack *stack);
uint64_t encode_native_frame(const struct native_frame *frame);
void start_python_frames(void);
int read_python_frames(int minor_version);
void leave_python_frames(void);
void begin_python_walk(struct stack *stack);  // its frames stay readable until the walk is ended
void end_python_walk(void);
uintptr_t python_call_point(void);  // the running instruction; only with the GIL held
uint64_t python_frame_id(const struct python_frame *frame);
void journal_python_frame(const struct python_frame *frame);  // with the lock held

// ---- python_garbage.c

void note_heap_level(const struct checkpoint *checkpoint);  // with the lock held
bool is_collection_worthwhile(int64_t cost_ns);
void note_collection(int64_t released_bytes);

// ---- python_arenas.c, python_cycles.c

enum { ARENA_BYTES = 1 << 20, POOL_BYTES = 16 << 10 };

void hook_arenas(bool is_wanted);
void forget_arenas(void);  // with the lock held
void find_earlier_arenas(void);
bool in_arena(const void *block);               // with the GIL held
int64_t count_pymalloc(struct count *classes);  // returns the bytes of pools in use so far
void look_for_cycles(bool unused);              // with the GIL held

// ---- python_labels.c

void *label_variable(void);  // with the GIL held; null if this Python's contexts cannot be read
struct label label_of(const char *thread_state);  // the calling thread's own; needs no GIL
struct label current_label(void);                 // these three need the GIL
void set_label(struct label label);
const void *current_context(void);

// ---- names.c

unsigned number_stage(const char *name);  // once the table is full, a new name counts as no stage
unsigned number_route(const char *name);

// ---- trials.c

extern bool is_in_trials;

EXPORT void leakhunt_attend_trials(void);
void pause_trials(bool is_paused);

// ---- java_frames.c, jvm.c: only where there is a watcher

extern struct span libjvm;  // empty in any other process; its end is written last

static inline bool has_jvm(void) { return LOAD_ACQUIRE(libjvm.end); }

void add_java_frames(struct stack *stack, enum domain domain);
uint64_t java_frame_id(const struct java_frame *frame);
void look_for_java_launcher(void);
// With the lock held:
void note_module_owner(unsigned module, const char *path, struct span span);
void note_jvm_library(const char *path);
void queue_java_names(const struct stack *stack);
void describe_jvm(struct jvm_sizes *sizes);
// On the watcher's thread:
bool jvm_is_starting(void);
void tend_jvm(void);
void leave_jvm(void);
void forget_java_samples(void);
void restart_java_names(void);
void collect_java_garbage(bool is_last);

// ---- sites.c

static inline uint32_t place_of_site(uint32_t id) { return id % (1u << SITE_ID_SHIFT); }

static inline struct site *site_of(uint32_t id) { return &shared->sites[place_of_site(id)]; }

void start_sites(void);
uint32_t halvings_for_room(void);  // by which to thin samples while sites are short of room
uint32_t lock_and_find_site(enum domain domain);  // takes the stack; returns with the lock held
// With the lock held:
uint32_t site_without_stack(enum domain domain);
uint32_t site_of_stack(struct stack *stack, enum domain domain, uint8_t stage);
void change_site(uint32_t site, int64_t amount, int64_t blocks);
void note_death(const struct sample *sample);
void allow_new_sites(void);
void journal_site_levels(void);

// ---- pools.c, pool_hooks.c; core/pools.h has the rest

void start_pools(void);
void count_pools(struct checkpoint *checkpoint);
void hook_pools_in(const char *path, uintptr_t address);  // without the lock
void set_pool_hooks(bool is_wanted);
void empty_pools(void);

// ---- pauses.c

void note_pause(int64_t began_ns);

// ---- peak.c, with the lock held

void note_sampled_bytes(int64_t change);
void look_for_peak(void);

// ---- journal.c, with the lock held

void start_journal(void);
void begin_record(enum record_type type, size_t bytes);
void journal_bytes(const void *data, size_t bytes);
void flush_journal(void);
bool is_journal_crowded(void);  // a live service's, which only the watcher may empty

// ---- own_descriptors.c, with the lock held, so that no count of threads meets the brief one

void with_own_descriptors(void (*work)(void *), void *argument);
void begin_fork_without_brief_thread(void);  // these two need no lock
void end_fork_without_brief_thread(void);
int64_t programs_threads_in(const char *status);  // which this thread has just read

// ---- proc.c

long open_privately(const char *path, int flags);  // on the watcher, only with its own descriptors
size_t read_small_file(const char *path, char *text, size_t capacity);  // on it, with the lock held
size_t lock_and_read_small_file(const char *path, char *text, size_t capacity);
void await_thread_gone(pid_t thread_id);
int64_t status_field(const char *status, const char *label);
int64_t count_descriptors(void);
int64_t resident_bytes(uintptr_t start, size_t bytes);
bool page_is_readable(uintptr_t address);
char *append_number(char *end, unsigned number);  // safe in a signal handler; adds no NUL
void let_others_run(unsigned turn);               // in a loop that waits for another thread

// ---- the hooks' shares of a checkpoint

extern uintptr_t interpreter_address;  // any code address in CPython, or 0

EXPORT void leakhunt_checkpoint(int final);
EXPORT void leakhunt_resume(void);
void sum_slots(struct count *totals);
void start_held_bytes(void);
int64_t allocator_held_bytes(bool is_forced);
void hook_python(void);
void check_python_heap(void);  // with the GIL held
bool are_python_hooks_in_place(void);
void start_python_heap(void);
extern bool has_lost_python_hooks;  // to Python's debug allocators
extern bool has_unread_python_heap;
void restart_small_countdowns(void);
void hook_small_objects(bool is_wanted);
void hook_python_heap(bool is_wanted);
void start_mappings(void);
void count_mappings(struct checkpoint *checkpoint);
int64_t resident_mapping_bytes(struct jvm_sizes *jvms_share);
extern int highest_descriptor;
void forget_closed_descriptors(void);
int64_t resident_stack_bytes(void);

// ---- shared memory; core/shm.h has the rest

int opened_file(int descriptor, int flags);  // returns the descriptor
void note_opened_file(int descriptor, int flags);
void note_mapped_file(int descriptor);
void inherit_shm(pid_t pid);
void forget_shm(void);                       // with the lock held
struct count measure_shm(bool is_thorough);  // with the lock held

// ---- iterations.c, watcher.c, and python_host.c, _collector.c, _routes.c and _start_up.c

// A crash loses the window in progress, so none lasts longer than this.
#define LONGEST_WINDOW_NS (2000 * MS)

int64_t choose_window_end(int64_t loop_length);  // which is 0 if it is not known
void advance_iterations(void);                   // with the lock held
void rewind_iterations(int64_t to);              // with the lock held
EXPORT int64_t leakhunt_iterations(void);
void count_by(enum counter source);
void close_window_if_due(bool is_overdue);
void note_accepted(int descriptor);
void enter_route(const char *name);  // with the GIL held; null leaves the route
bool start_watcher(void);
bool is_watcher_stopping(void);  // these four run on its own thread
void rest_watcher(int64_t longest_ns);
void keep_windows(int64_t now_ns);
bool has_supervisor(void);
bool abandon_watcher(void);  // false if another thread is waiting for it to stop
bool stop_watcher(void);
bool resume_watcher(void);
FILE *open_stat_without_watcher(void);  // null if there is no watcher to leave out
void watch_for_exit(void);
bool is_watched(void);
void say_farewell(void);
bool is_known_python(const char *version);
void await_python(const char *agent);
bool is_interpreters(const void *code);
void adopt_python_if_ready(void);
bool without_gil(bool (*work)(void));
bool is_python_adopted(void);
bool has_been_importing(void);  // since it was last asked
bool python_is_starting(void);
extern bool is_collection_wanted;  // and to be asked for from the main thread itself
void offer_to_collect(void);
void collect_python_garbage(bool is_last);
void collect_between_iterations(void);
void inspect_python(bool is_exiting);
EXPORT void leakhunt_collect(void);
bool is_running_main_interpreter(void);  // on this thread, which then holds the GIL
void want_labels(void);
void install_labels_if_wanted(void);
// These run on the watcher's thread.
bool is_python_exiting(void);
void adopt_live_python(void);
void remove_labels(void);
void with_python(void (*work)(bool), bool argument);
void while_python_lives(void (*work)(bool), bool argument);  // without the GIL

// ---- loop.c

extern bool tracing_densely;
extern uint16_t window_serial;

void switch_stage(unsigned stage);
void collect_stage_times(int64_t *stage_ns);

static inline int64_t current_iteration(void) {
  if (UNLIKELY(LOAD(is_in_trials))) return clock_ns(CLOCK_MONOTONIC);
  return self.has_stage && policy.counter == BY_LOOP ? self.iteration
                                                     : LOAD(shared->header.started) - 1;
}

static inline uint8_t current_stage(void) {
  return self.has_stage ? self.stage : (uint8_t)LOAD(shared->header.stage);
}

#pragma GCC visibility pop
