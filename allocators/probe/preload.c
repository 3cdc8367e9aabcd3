// Starts the probe under LD_PRELOAD: maps the board (see shared.h), and records under its policy.
#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "probe.h"

// Says whether this process is the tree's root, which it stays when it runs another program.
static bool claim_root(void) {
  int64_t root_pid = LOAD(board->root_pid);
  if ((root_pid && root_pid != getpid()) || !map_board(true)) return false;
  return root_pid || __atomic_compare_exchange_n(&board->root_pid, &root_pid, getpid(), false,
                                                 __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

// The tables and the watcher's stack take about 30 MiB, which a tight limit may not have to spare.
static bool has_address_space(void) {
  enum { LEAST_LIMIT_BYTES = 300 << 20 };
  struct rlimit limit;
  return getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur >= LEAST_LIMIT_BYTES;
}

__attribute__((constructor)) static void start_when_loaded(void) {
  int saved_errno = errno;
  if (is_injected) return;
  start_probe();
  const char *spool = getenv("LEAKHUNT_SPOOL"), *agent_path = getenv("LEAKHUNT_GUEST_AGENT");
  if (spool) snprintf(spool_folder, sizeof spool_folder, "%s", spool);
  if (spool && map_board(false)) {
    if (claim_root())
      start_recording(&board->for_root, agent_path);
    else if (board->for_root.follows_children && has_address_space())
      start_recording(&board->for_others, agent_path);
  }
  errno = saved_errno;
}
