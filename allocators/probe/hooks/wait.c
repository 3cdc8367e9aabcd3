// Tells the supervisor which signal ended a process, since only its parent is ever told, and takes
// on the shared memory that it left.
//
// Programs wait inside their handlers of SIGCHLD, so nothing here allocates. The lock is taken only
// if a child made shared memory, and never by a thread that was interrupted inside the probe.
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "probe.h"

// Records the signal in the name of a link, which needs neither a descriptor nor room for content.
static void note_signal(pid_t child, int number) {
  char path[256];  // a handler's stack may be small
  // A monitor's judge may be gone, and nothing would remove the links.
  if (!policy.follows_children || policy.spares_service ||
      strlen(spool_folder) + sizeof "/4294967295.127.ended" > sizeof path)
    return;
  int saved_errno = errno;
  char *end = append_number(stpcpy(stpcpy(path, spool_folder), "/"), (unsigned)child);
  strcpy(append_number(stpcpy(end, "."), (unsigned)number), ".ended");
  syscall(SYS_symlinkat, "board", AT_FDCWD, path);
  errno = saved_errno;
}

static pid_t noted(pid_t child, const int *status) {
  if (child > 0 && WIFSIGNALED(*status)) note_signal(child, WTERMSIG(*status));
  if (child > 0 && (WIFSIGNALED(*status) || WIFEXITED(*status))) inherit_shm(child);
  return child;
}

// Each hook calls its own original, since before glibc 2.31 not all of them could be cancelled.
#define WAIT(name, parameters, ...)                \
  EXPORT pid_t name parameters {                   \
    int unwanted;                                  \
    if (!status) status = &unwanted;               \
    return noted(NEXT(name)(__VA_ARGS__), status); \
  }

WAIT(wait, (int *status), status)
WAIT(waitpid, (pid_t pid, int *status, int options), pid, status, options)
WAIT(wait3, (int *status, int options, struct rusage *usage), status, options, usage)
WAIT(wait4, (pid_t pid, int *status, int options, struct rusage *usage), pid, status, options,
     usage)

EXPORT int waitid(idtype_t kind, id_t id, siginfo_t *info, int options) {
  int result = NEXT(waitid)(kind, id, info, options);
  if (result || !info || !info->si_pid) return result;
  bool was_killed = info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED;
  if (was_killed) note_signal(info->si_pid, info->si_status);
  if (was_killed || info->si_code == CLD_EXITED) inherit_shm(info->si_pid);
  return result;
}

// These two wait inside the C library, and do not say for whom.
static int waited(int status) {
  inherit_shm(0);
  return status;
}

EXPORT int system(const char *command) { return waited(NEXT(system)(command)); }

EXPORT int pclose(FILE *stream) { return waited(NEXT(pclose)(stream)); }
