// Serves the trials that follow a measurement, in which the supervisor sends chosen requests.
//
// The size classes of a leak are then sampled evenly and with no thinning, and each sample bears
// the time of its birth. No checkpoint is taken, so the recording stays as it was.
#include <errno.h>

#include "probe.h"

PER_PROCESS bool is_in_trials;

static void collect_garbage(void) {
  if (!self.is_watcher) return leakhunt_collect();
  collect_python_garbage(true);
  collect_java_garbage(true);
}

void pause_trials(bool is_paused) {
  is_paused ? stop_sampling() : sample_evenly(board->trials.periods);
  restart_small_countdowns();
}

// Brings the tables up to date, if the supervisor has asked. The watcher or the agent calls this.
EXPORT void leakhunt_attend_trials(void) {
  const struct trials *trials = &board->trials;
  int64_t serial = LOAD_ACQUIRE(trials->serial);
  if (!observing() || serial == LOAD(shared->header.trials_serial)) return;
  int saved_errno = errno;
  if (LOAD(trials->collects_garbage)) collect_garbage();
  if (self.is_watcher) tend_jvm();
  enter_probe();
  lock_tables();
  STORE(is_in_trials, true);
  pause_trials(false);
  allow_new_sites();
  if (LOAD(trials->forgets_samples)) forget_samples(0, CLASS_COUNT);
  forget_closed_descriptors();
  if (trials->periods[CLASS_SHM]) measure_shm(true);
  flush_journal();
  unlock_tables();
  leave_probe();
  STORE_RELEASE(shared->header.trials_serial, serial);
  errno = saved_errno;
}
