// Cuts a run into windows, and counts iterations in a program whose loop no agent runs.
//
// The best evidence wins: the program's own marks; then the connections that this very process
// accepted; then the whole tree's count (on the board, see shared.h); then the clock.
#include <math.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "probe.h"

enum {
  WINDOWS = 96,             // in a loop of known length: enough to judge a shape
  OPEN_ENDED_DIVISOR = 40,  // with no known length, a window is this part of the run so far
  // Windows of one length could beat against a cycle in the program, and look like a slow trend.
  JITTER_PERCENT = 30,
};

PER_RECORDING static struct {
  int64_t began_ns, due_iteration;
} course;

void advance_iterations(void) {
  struct header *header = &shared->header;
  if (header->counted_by == BY_CLOCK)
    STORE(header->started, (clock_ns(CLOCK_MONOTONIC) - course.began_ns + TICK_NS / 2) / TICK_NS);
  else if (header->counted_by == BY_SCENARIO || header->counted_by == BY_ALL_REQUESTS)
    STORE(header->started, LOAD(board->begun) - header->counted_from);
}

// Leaves a pause out of the count. The agent's loop goes on with its numbers, which are the user's.
void rewind_iterations(int64_t to) {
  struct header *header = &shared->header;
  if (header->counted_by == BY_LOOP) return;
  int64_t skipped = LOAD(header->started) - to;
  header->counted_from += skipped;
  course.began_ns += skipped * TICK_NS;
  STORE(header->started, to);
}

EXPORT int64_t leakhunt_iterations(void) {
  enter_probe();
  lock_tables();
  unlock_tables();
  leave_probe();
  return LOAD(shared->header.started);
}

int64_t choose_window_end(int64_t loop_length) {
  double done = (double)LOAD(shared->header.started);
  double usual =
      loop_length ? (double)loop_length / WINDOWS : fmax(done / OPEN_ENDED_DIVISOR, sqrt(done));
  // The first windows are short: sampling learns its rates from them, and a doubling buffer takes
  // most of its steps there.
  double length = fmin(usual, done / 2);
  length *= 1 + (next_random(&self.random) / (double)UINT32_MAX * 2 - 1) * JITTER_PERCENT / 100;
  return (int64_t)(done + fmax(1, round(length)));
}

static void close_window(void) {
  STORE(course.due_iteration, choose_window_end(0));
  leakhunt_checkpoint(false);
}

// Takes a checkpoint if the window is over. Only the first thread to notice does so.
void close_window_if_due(bool is_overdue) {
  int64_t due = LOAD(course.due_iteration);
  if (due != INT64_MAX && (is_overdue || LOAD(shared->header.started) >= due) &&
      __atomic_compare_exchange_n(&course.due_iteration, &due, INT64_MAX, false, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED))
    close_window();
}

// Switches to a better source of iterations, and treats all that came before as start-up.
void count_by(enum counter source) {
  struct header *header = &shared->header;
  if (!share_tables()) return;
  enter_probe();
  lock_tables();
  bool is_better = source > header->counted_by && header->phase == RUNNING;
  if (is_better) {
    for (int64_t index = 1; index < header->samples_used; index++)
      shared->samples[index].iteration = -1;
    for (int64_t index = 0; index < header->sites_used; index++)
      shared->sites[index].oldest_death = 0;
    header->peak_iteration = -1;
    STORE(header->pauses, 0);
    STORE(header->pauses_ns, 0);
    STORE(header->longest_pause_ns, 0);
    header->began_ns = course.began_ns = clock_ns(CLOCK_MONOTONIC);
    header->counted_from = LOAD(board->begun);
    STORE(course.due_iteration, INT64_MAX);
    STORE(header->started, 0);
    STORE(header->counted_by, source);
  }
  unlock_tables();
  leave_probe();
  if (!is_better) return;
  watch_for_exit();
  close_window();
}

static void begin_iteration(enum counter source) {
  if (source > LOAD(shared->header.counted_by)) count_by(source);
  if (source != LOAD(shared->header.counted_by)) return;
  close_window_if_due(false);
  ADD(shared->header.started, 1);
}

// Counts an accepted connection as a request, since leakhunt's traffic opens one for each.
void note_accepted(int descriptor) {
  if (policy.labels_routes) want_labels();
  if (!policy.port || !observing()) return;
  struct sockaddr_in6 address;  // its port lies where IPv4's does
  socklen_t bytes = sizeof address;
  if (getsockname(descriptor, (struct sockaddr *)&address, &bytes)) return;
  bool is_internet = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  if (is_internet && ntohs(address.sin6_port) == policy.port) begin_iteration(BY_OWN_REQUESTS);
}

static void mark(const char *stage) {
  switch_stage(0);  // so that a checkpoint is not timed as the program's
  if (!stage) begin_iteration(BY_MARKS);
  switch_stage(stage ? number_stage(stage) : STEP_STAGE);
}

// Programs call this. Null begins an iteration, a name begins a stage, and "" ends the stage.
EXPORT void leakhunt_mark(const char *stage) {
  if (!policy.counts_marks || !observing()) return;
  if (self.marks_tasks) self.stage_began_ns = 0;
  self.marks_tasks = false;
  mark(stage);
}

// The same from Python, with the GIL held. The stage is that of the running task.
EXPORT void leakhunt_mark_task(const char *stage) {
  if (!policy.counts_marks || !observing()) return;
  if (!is_running_main_interpreter() || !label_variable()) return leakhunt_mark(stage);
  want_labels();
  struct label label = current_label();
  if (self.marks_tasks) {
    self.stage = label.stage;
    self.stage_began_ns = label.timed_context == current_context() ? label.stage_began_ns : 0;
  }
  self.marks_tasks = true;
  mark(stage);
  label.has_stage = true;
  label.stage = self.stage;
  label.stage_began_ns = self.stage_began_ns;
  label.timed_context = current_context();
  set_label(label);
}

void enter_route(const char *name) {
  if (!observing() || !is_running_main_interpreter()) return;
  struct label label = current_label();
  if (!name && !label.route) return;
  label.route = name ? (uint8_t)number_route(name) : 0;
  if (name && LOAD(shared->header.phase) == RUNNING) {
    ADD(shared->route_requests[label.route], 1);
    label.request = (uint16_t)ADD(shared->header.routed_requests, 1);
  }
  set_label(label);
}
