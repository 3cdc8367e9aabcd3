// Tells the supervisor which signal ended a process. Only that process's parent is ever told.
//
// Programs wait inside their handlers of SIGCHLD, so nothing here takes a lock or allocates.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "probe.h"

static char *append_number(char *end, unsigned number) {
  if (number >= 10) end = append_number(end, number / 10);
  *end = (char)('0' + number % 10);
  return end + 1;
}

// The name says it all, so this needs neither a descriptor nor room for content.
static void note_signal(pid_t child, int number) {
  char path[256];  // a handler's stack may be small
  if (!board || strlen(spool_folder) + sizeof "/4294967295.127.ended" > sizeof path) return;
  int saved_errno = errno;
  char *end = append_number(stpcpy(stpcpy(path, spool_folder), "/"), (unsigned)child);
  strcpy(append_number(stpcpy(end, "."), (unsigned)number), ".ended");
  syscall(SYS_symlinkat, "board", AT_FDCWD, path);
  errno = saved_errno;
}

static pid_t wait_and_note(pid_t pid, int *status, int options, struct rusage *usage) {
  int unwanted;
  if (!status) status = &unwanted;
  pid_t child = NEXT(wait4)(pid, status, options, usage);
  if (child > 0 && WIFSIGNALED(*status)) note_signal(child, WTERMSIG(*status));
  return child;
}

EXPORT pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage) {
  return wait_and_note(pid, status, options, usage);
}

EXPORT pid_t wait3(int *status, int options, struct rusage *usage) {
  return wait_and_note(-1, status, options, usage);
}

EXPORT pid_t waitpid(pid_t pid, int *status, int options) {
  return wait_and_note(pid, status, options, NULL);
}

EXPORT pid_t wait(int *status) { return wait_and_note(-1, status, 0, NULL); }

EXPORT int waitid(idtype_t kind, id_t id, siginfo_t *info, int options) {
  int result = NEXT(waitid)(kind, id, info, options);
  if (!result && info && info->si_pid &&
      (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED))
    note_signal(info->si_pid, info->si_status);
  return result;
}
