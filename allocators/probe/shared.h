// The memory that the probe shares with the supervisor, and the records of its journal.
//
// This is the only definition of the layout. The supervisor's sources/probe/layout.py parses it,
// so keep to enums, numeric macros, and structs of fixed-width integers and of each other.
#pragma once

#include <stdint.h>

// One index space covers all that is counted, so that sampling and analysis treat it alike.
enum {
  HEAP_CLASSES = 192,
  CLASS_NATIVE = 0,
  CLASS_PYTHON_LARGE = HEAP_CLASSES,
  CLASS_PYTHON_SMALL = 2 * HEAP_CLASSES,
  PYMALLOC_CLASSES = 32,
  CLASS_ANONYMOUS_MAPPING = CLASS_PYTHON_SMALL + PYMALLOC_CLASSES,
  CLASS_FILE_MAPPING,
  CLASS_DESCRIPTOR,
  CLASS_THREAD,
  CLASS_SHM,
  CLASS_JAVA,  // which has samples alone
  CLASS_POOL,
  CLASS_COUNT = CLASS_POOL + HEAP_CLASSES,
};

// Each is named as its kind is in a recording, but for the blocks inside pools, which are native.
enum domain {
  DOMAIN_NATIVE,
  DOMAIN_PYTHON,
  DOMAIN_MMAP,
  DOMAIN_FD,
  DOMAIN_SHM,
  DOMAIN_THREAD,
  DOMAIN_JAVA,
  DOMAIN_POOL,
};

// Whether a pool's blocks can be trusted. The probe stays out of an unknown release of a library.
enum pool_state { POOL_UNPROVEN, POOL_PROVEN, POOL_UNKNOWN, POOL_DISPROVED };

enum {
  THREAD_SLOTS = 256,
  SAMPLE_CAPACITY = 1 << 17,
  SITE_CAPACITY = 48 << 10,
  STAGE_CAPACITY = 64,
  ROUTE_CAPACITY = 256,  // the first stands for no route
  POOL_CAPACITY = 8,     // the first stands for no pool
  SITE_ID_SHIFT = 16,    // below this bit, a site's id is its place in the table
  POOL_SHIFT = 56,       // a pool's number is in the address of its samples, from this bit up
  STEP_STAGE = 2,
  FIRST_NAMED_STAGE = 8,  // those before are the agent's
  LATENCY_STEPS_PER_OCTAVE = 32,
  LATENCY_BUCKETS = 40 * LATENCY_STEPS_PER_OCTAVE,
};

struct count {
  int64_t blocks, bytes;
};

// A flag of a Python object's sample: only a cycle that awaits the collector keeps the object.
enum { SAMPLE_IS_GARBAGE = 4 };

// A live block, mapping, descriptor, thread or object of shared memory whose stack was taken.
struct sample {
  uint64_t address;   // 0 in an unused entry
  uint64_t bytes;     // as asked for
  int64_t iteration;  // during trials, the monotonic clock's nanoseconds
  uint32_t site;
  uint32_t weight;  // how many allocations it stands for
  uint32_t next;
  uint32_t thread_id;
  uint16_t size_class;
  uint8_t flags;
  uint8_t route;      // of the request that it was made for
  uint16_t occasion;  // tells requests apart where it has a route, and else windows
  uint16_t caller;
};

// One distinct stack in one stage. Amounts are weighted, so they estimate all allocations.
struct site {
  uint64_t hash;  // 0 once its place has been given back
  int64_t live, live_blocks;
  int64_t floor;  // the least that was live between two iterations of this window
  int64_t high, high_iteration;
  int64_t touched_iteration;
  int64_t oldest_death;  // the greatest age, in iterations, at which a sample was released
  int64_t reported_live;
  int64_t collected;     // what our own collections have released, of the work's garbage
  int64_t live_at_peak;  // valid if peak_serial is current; otherwise `live` has not changed since
  uint32_t id;           // a place that is used again gets a new one
  uint32_t peak_serial;
  uint32_t samples;
  uint32_t next_changed;
  uint32_t run_left;  // thinning keeps one sample, at random, of each run of them
  uint16_t run_pick, runs_since_halving;
  uint8_t changed, domain, stage, halvings;
  uint8_t was_reported;
  uint8_t was_met_again;  // since the last sweep
};

// What counts as an iteration. A later one replaces an earlier one as soon as it is seen.
enum counter {
  BY_NOTHING,
  BY_CLOCK,
  BY_SCENARIO,      // the board's count, which the process that runs the loop keeps
  BY_ALL_REQUESTS,  // the board's count, which the sender of requests keeps
  BY_OWN_REQUESTS,
  BY_MARKS,
  BY_LOOP,  // the agent runs the loop in this process
};
#define TICK_NS 10000000ll

// After FINISH, a process waits for one of the later orders. RESUME takes the measurement up again.
// BEGIN_AGAIN has a monitored process start a new recording.
enum order { CARRY_ON, FINISH, INSPECT, RELEASE, RESUME, BEGIN_AGAIN };
enum phase { RUNNING, MEASURED, ANSWERED, RELEASED };

// Of a probe that was loaded into a running process.
enum attachment { LOADING, DETACHED, ATTACHED };

// What the probe does in one process. The switches are independent. With all of them off, it only
// counts and samples, and takes a checkpoint when the program asks for one.
struct policy {
  int64_t has_watcher;           // a thread of the probe's own takes the checkpoints
  int64_t counter;               // an enum counter, for use until the program gives a better one
  int64_t counts_marks;          // leakhunt_mark begins iterations and stages
  int64_t labels_routes;         // a Python server's framework says which route is being served
  int64_t port;                  // a connection that is accepted on this port is an iteration
  int64_t forces_collections;    // of Python's and Java's garbage
  int64_t follows_children;      // whether they are forked or run another program
  int64_t ends_with_supervisor;  // or else the probe stops, and the program goes on
  // The program is a live service. Only the watcher takes checkpoints, it uses no file while it
  // holds the tables' lock, and nothing holds up the program's exit.
  int64_t spares_service;
  // The recording has no end. Sampling is thin, and a recording that breaks is begun again.
  int64_t is_monitored;
};

// After the measurement, the supervisor may try some requests apart from the others. It raises
// `serial` before each reading, and a process answers in its header once its tables are up to date.
struct trials {
  int64_t serial;  // 0 until they begin
  int64_t collects_garbage;
  int64_t forgets_samples;        // those of the heaps, to make room for more
  uint32_t periods[CLASS_COUNT];  // one allocation in this many is sampled, or none if it is 0
};

// The board is one small file for each tree of processes, which all of them map. It holds the
// policies, and the count of iterations that they share.
struct board {
  struct policy for_root, for_others;
  int64_t root_pid;  // claimed by the first process that starts the probe
  int64_t supervisor_pid;
  int64_t supervisor_seen_ns;  // by the monotonic clock; a monitor's judge renews it as it works
  int64_t is_full;             // memory is too short for any more processes to share their tables
  int64_t begun;               // requests that have been sent, or iterations of the scenario
  int64_t allowed;  // how far `begun` may go; for a scenario, once its measurement is over
  struct trials trials;
};

struct header {
  int64_t layout_checksum;  // written last: the rest is ready once this is set
  int64_t probe_bytes;      // all that it has made resident, which grows with the tables
  int64_t stop_requested;   // written by the supervisor
  int64_t started;          // iterations begun
  int64_t stage;
  int64_t slots_used, samples_used, sites_used;
  int64_t samples_in_file, sites_in_file;  // as many as are used, unless the file could not grow
  int64_t samples_taken, samples_dropped;
  int64_t peak_rss, peak_iteration, peak_stage, peak_serial;
  int64_t journal_broken;
  int64_t released_bytes, released_large_bytes;  // to malloc, as the samples estimate them
  int64_t parent_pid, is_forked, hooks_python, lost_python_hooks, is_collector_off, has_own_malloc;
  int64_t counted_by, began_ns, phase, is_exiting;
  int64_t counted_from;           // the board's count when this process began its own
  int64_t order, wants_farewell;  // the supervisor's; a farewell is a wait for inspection at exit
  int64_t stacks_dropped;         // after start-up, for want of room among the sites
  int64_t late_samples_dropped;   // those of samples_dropped that came after start-up
  int64_t has_unread_python_heap;
  int64_t most_in_flight;  // iterations of the agent's loop, at once
  // Of the work's garbage: what our own collections have released, in all and at most in one.
  int64_t collected_bytes, most_collected_bytes;
  int64_t routed_requests;                      // those that a framework has told of
  int64_t pauses, pauses_ns, longest_pause_ns;  // for which the measurement held the program up
  int64_t trials_serial;
  int64_t began_late;  // the process had run for a while, so the totals are only what changed since
  int64_t searches_done;  // for holders, in a live service
  int64_t pool_states[POOL_CAPACITY];
};

struct shared {
  struct header header;
  struct count totals[CLASS_COUNT];  // as of the last checkpoint
  // Slot 0 is updated atomically, by threads that have none of their own.
  struct count slots[THREAD_SLOTS][2 * HEAP_CLASSES];
  int64_t latency[2][STAGE_CAPACITY][LATENCY_BUCKETS];  // [0] thin, [1] dense tracing
  int64_t route_requests[ROUTE_CAPACITY];
  struct site sites[SITE_CAPACITY];
  struct sample samples[SAMPLE_CAPACITY];  // entry 0 is never used: it ends a chain
};

enum record_type {
  RECORD_SERVER = 1,      // function name, NUL, path of the library that serves it
  RECORD_MODULE,          // u64 index, path
  RECORD_PYTHON_FRAME,    // u64 id, i64 line, two strings of {u32 unit bytes, u32 bytes, data}
  RECORD_SITE,            // u64 id, domain, stage, pool, then frames, innermost first
  RECORD_SITE_LEVEL,      // struct site_level, belonging to the next checkpoint
  RECORD_CHECKPOINT,      // struct checkpoint
  RECORD_COMMAND,         // the program's path and its arguments, each ended by NUL
  RECORD_PYTHON_VERSION,  // as sys.version, or empty
  RECORD_STAGE,           // u64 index, name
  RECORD_JAVA_FRAME,      // u64 id, i64 line, then its class, method and file, each ended by NUL
  RECORD_SYMBOL,          // u64 frame, i64 its distance from the function's start, name, NUL
  RECORD_SHM_NAME,        // u64 site, the path of one of its objects of shared memory
  RECORD_ROUTE,           // u64 index, name
  RECORD_POOL,            // u64 index, name
};

// A frame is a Python or Java frame's id with this bit set, or a module index and an offset in it.
#define PYTHON_FRAME_BIT (1ull << 63)
#define MODULE_SHIFT 48
#define JVMS_OWN_FRAME PYTHON_FRAME_BIT  // the whole stack of all that a JVM allocates for itself

struct site_level {
  int64_t site, live, live_blocks, floor, high_iteration;
};

struct jvm_sizes {
  int64_t data_resident, code_resident;  // of the mappings that it made for itself
  int64_t shared_resident;               // ZGC keeps its heap in shared memory
  int64_t metaspace_bytes;               // committed; -1 if unknown
  int64_t live_bytes;                    // on its heap after the last collection; -1 if unknown
  int64_t most_live_bytes;               // that its heap can hold; -1 if unknown
  int64_t collections;  // full ones that the probe forced, or in a live service the JVM's own
  int64_t is_present;
};

struct checkpoint {
  int64_t iteration, time_ns, cpu_ns;
  int64_t rss_anonymous, rss_files, rss_shared, rss_high;  // without the probe's own memory
  int64_t pymalloc_bytes, mappings_resident, stacks_resident;
  int64_t allocator_held, dense, allocations, routed_requests;
  int64_t ends_pause;  // all that changed since the checkpoint before was not the measurement's
  // What has been released so far that the probe never saw being made.
  int64_t unknown_pool_blocks, unknown_mapped_bytes;
  struct jvm_sizes jvm;
  int64_t pool_bytes[POOL_CAPACITY];  // in the live blocks of each
  int64_t stage_ns[STAGE_CAPACITY];
  struct count totals[CLASS_COUNT];
};
