// Hands the agent its windows and iterations, marks stages and times them.
//
// Those that run in each iteration are Python built-ins. Through ctypes a call would cost ten times
// as much, and would allocate in the very heap that is being measured.
#include <dlfcn.h>

#include "probe.h"

static void *(*from_long_long)(long long);
static long (*as_long)(void *);
PER_PROCESS static int64_t window_end, deadline_ns;  // a forked child gets no iterations
PER_PROCESS static int64_t stage_totals_ns[STAGE_CAPACITY];
static uint8_t first_stage;
static int64_t in_flight;  // threads that are in an iteration; the GIL guards it

static unsigned latency_bucket(uint64_t ns) {
  if (ns < LATENCY_STEPS_PER_OCTAVE) return (unsigned)ns;
  unsigned shift = 63 - (unsigned)__builtin_clzll(ns / LATENCY_STEPS_PER_OCTAVE);
  unsigned bucket = shift * LATENCY_STEPS_PER_OCTAVE + (unsigned)(ns >> shift);
  return bucket < LATENCY_BUCKETS ? bucket : LATENCY_BUCKETS - 1;
}

static int64_t end_stage(void) {
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  // Iterations after the measurement serve the inspection, which slows them many times over.
  if (self.stage_began_ns && LOAD(shared->header.phase) == RUNNING) {
    int64_t spent_ns = now_ns - self.stage_began_ns;
    int64_t *bucket =
        &shared->latency[tracing_densely][self.stage][latency_bucket((uint64_t)spent_ns)];
    if (policy.counter != BY_LOOP) {
      ADD(*bucket, 1);
      ADD(stage_totals_ns[self.stage], spent_ns);
    } else {  // under the agent, the GIL orders these
      ++*bucket;
      stage_totals_ns[self.stage] += spent_ns;
    }
  }
  return now_ns;
}

static void begin_stage(uint8_t stage, int64_t began_ns) {
  self.has_stage = true;
  self.stage = stage % STAGE_CAPACITY;
  self.stage_began_ns = began_ns;
  STORE(shared->header.stage, self.stage);
}

void switch_stage(unsigned stage) {
  int64_t now_ns = end_stage();
  begin_stage((uint8_t)stage, stage ? now_ns : 0);
}

static bool is_window_open(int64_t now_ns) {
  return recording && shared->header.started < LOAD(window_end) && now_ns < deadline_ns &&
         !LOAD(shared->header.stop_requested);
}

// Returns the next iteration's number, or -1 when the window is over.
static void *next_iteration(void *module, void *unused) {
  (void)module, (void)unused;
  struct header *header = &shared->header;
  int64_t now_ns = end_stage();
  if (!is_window_open(now_ns)) {
    if (self.stage_began_ns) in_flight--;
    begin_stage(0, 0);
    return from_long_long(-1);
  }
  if (!self.stage_began_ns && ++in_flight > header->most_in_flight)
    STORE(header->most_in_flight, in_flight);
  self.iteration = header->started;
  STORE(header->started, self.iteration + 1);
  STORE(board->begun, self.iteration + 1);
  begin_stage(first_stage, now_ns);
  return from_long_long(self.iteration);
}

static void *enter_stage(void *module, void *stage) {
  (void)module;
  begin_stage((uint8_t)as_long(stage), end_stage());
  return from_long_long(0);
}

EXPORT void *leakhunt_builtin(int which) {
  static struct method methods[] = {{"next_iteration", next_iteration, METH_NOARGS, NULL},
                                    {"enter_stage", enter_stage, METH_O, NULL}};
  void *(*create)(struct method *, void *, void *) = dlsym(RTLD_DEFAULT, "PyCFunction_NewEx");
  from_long_long = dlsym(RTLD_DEFAULT, "PyLong_FromLongLong");
  as_long = dlsym(RTLD_DEFAULT, "PyLong_AsLong");
  return create(&methods[which], NULL, NULL);
}

EXPORT void leakhunt_open_window(int64_t end_iteration, int64_t end_ns, int stage) {
  STORE(window_end, end_iteration);
  deadline_ns = end_ns;
  first_stage = (uint8_t)stage;
}

// Takes a checkpoint and opens the next window, unless another thread has just done so. Returns 0
// if the loop is over.
EXPORT int leakhunt_next_window(int64_t loop_length, int64_t end_ns, int stage) {
  struct header *header = &shared->header;
  if (is_window_open(clock_ns(CLOCK_MONOTONIC))) return 1;
  if (!recording || LOAD(header->stop_requested) || clock_ns(CLOCK_MONOTONIC) >= end_ns ||
      (loop_length && header->started >= loop_length))
    return 0;
  collect_between_iterations();
  leakhunt_checkpoint(false);
  int64_t end = choose_window_end(loop_length),
          due_ns = clock_ns(CLOCK_MONOTONIC) + LONGEST_WINDOW_NS;
  leakhunt_open_window(loop_length && loop_length < end ? loop_length : end,
                       due_ns < end_ns ? due_ns : end_ns, stage);
  return 1;
}

// After the loop: how many more iterations the inspection of a child needs, or -1 once it is this
// process's own turn. With no supervisor, as when instructions are counted, there is no wait.
EXPORT int64_t leakhunt_iterations_wanted(void) {
  if (!board->supervisor_pid || LOAD_ACQUIRE(shared->header.order) >= INSPECT) return -1;
  int64_t wanted = LOAD(board->allowed) - LOAD(board->begun);
  return wanted > 0 ? wanted : 0;
}

// Returns 0 while the supervisor may yet want the measurement resumed, 1 if it does, or else -1.
EXPORT int leakhunt_resumption_wanted(void) {
  int64_t order = LOAD_ACQUIRE(shared->header.order);
  return order == RESUME ? 1 : order == RELEASE || !board->supervisor_pid ? -1 : 0;
}

// Begins a stage outside the loop, such as setup. It is blamed for allocations, but not timed.
EXPORT void leakhunt_mark_stage(int stage) {
  self.iteration = shared->header.started - 1;
  begin_stage((uint8_t)stage, 0);
}

// Returns the shared header, or null if the probe is not recording.
EXPORT void *leakhunt_header(void) { return recording ? &shared->header : NULL; }

void collect_stage_times(int64_t *stage_ns) {
  for (int stage = 0; stage < STAGE_CAPACITY; stage++) stage_ns[stage] = stage_totals_ns[stage];
}
