// Keeps count of the times at which the probe holds the program up, for the report.
#include "probe.h"

// Only the measurement's own pauses count: those of start-up and of the last checkpoint do not.
void note_pause(int64_t began_ns) {
  struct header *header = &shared->header;
  if (LOAD(header->phase) != RUNNING || !LOAD(header->started)) return;
  int64_t pause_ns = clock_ns(CLOCK_MONOTONIC) - began_ns;
  ADD(header->pauses, 1);
  ADD(header->pauses_ns, pause_ns);
  if (pause_ns > LOAD(header->longest_pause_ns)) STORE(header->longest_pause_ns, pause_ns);
}
