// Tells when a CPython that has no agent has started up, so that the measurement can begin.
#include <string.h>

#include "probe.h"

// Imports make tens of thousands of stacks, once, and look like a steady leak while they last.
#define IMPORTS_OVER_AFTER_NS (100 * MS)
#define LONGEST_START_UP_NS (60000 * MS)
// A program may be linked with Python, and never start it.
#define LONGEST_UNSTARTED_NS (2000 * MS)

PER_PROCESS static int64_t first_asked_ns, last_looked_ns, last_import_ns, last_import_cpu_ns;

// Returns the program's CPU time. Call it on the watcher's thread, whose own time is left out.
static int64_t programs_cpu_ns(void) {
  return clock_ns(CLOCK_PROCESS_CPUTIME_ID) - clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

// On a busy machine, a pause in the imports may be only a wait for a core or a disk.
static bool is_held_up(void) {
  char status[256];
  if (programs_cpu_ns() - last_import_cpu_ns > IMPORTS_OVER_AFTER_NS / 2) return false;
  lock_and_read_small_file("/proc/self/status", status, sizeof status);
  return strstr(status, "\nState:\tR") || strstr(status, "\nState:\tD");
}

bool python_is_starting(void) {
  int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  if (shared->header.began_late && !shared->header.is_forked) return false;
  if (!first_asked_ns) last_looked_ns = last_import_ns = first_asked_ns = now_ns;
  if (!is_python_adopted()) {
    last_looked_ns = last_import_ns = now_ns;
    return interpreter_address && now_ns - first_asked_ns < LONGEST_UNSTARTED_NS;
  }
  if (now_ns - last_looked_ns < IMPORTS_OVER_AFTER_NS / 2) return true;
  last_looked_ns = now_ns;
  if (has_been_importing()) {
    last_import_ns = now_ns;
    last_import_cpu_ns = programs_cpu_ns();
  }
  return (now_ns - last_import_ns < IMPORTS_OVER_AFTER_NS || is_held_up()) &&
         now_ns - first_asked_ns < LONGEST_START_UP_NS;
}
