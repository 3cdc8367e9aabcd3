// Starts the probe under LD_PRELOAD: maps the board (see shared.h), and records under its policy.
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "probe.h"

// Maps the board. A process that has become another user can only read it.
static bool map_board(bool is_writable) {
  char path[4200];
  snprintf(path, sizeof path, "%s/board", spool_folder);
  long file = open_privately(path, is_writable ? O_RDWR : O_RDONLY);
  if (file < 0) return false;
  long address = syscall(SYS_mmap, board, sizeof *board, PROT_READ | (is_writable ? PROT_WRITE : 0),
                         MAP_SHARED | (board ? MAP_FIXED : 0), file, 0);
  syscall(SYS_close, file);
  if (address != -1) board = (struct board *)address;
  return address != -1;
}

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
