// Wraps the calls that a second thread would break, and stops the watcher while they run.
//
// glibc repeats a change of user on every thread, and aborts if they fare differently, as they do
// when capabilities were kept on one alone. The kernel lets only a lone thread enter some
// namespaces.
#include <errno.h>
#include <grp.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "probe.h"

// Joining a thread sets errno and is a cancellation point. The program must notice neither.
static bool step_aside(void) {
  int saved_errno = errno, cancel_state;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  bool was_stopped = stop_watcher();
  pthread_setcancelstate(cancel_state, NULL);
  errno = saved_errno;
  return was_stopped;
}

#define ALONE(name, parameters, ...)                           \
  EXPORT int name parameters {                                 \
    bool was_stopped = step_aside();                           \
    int result = NEXT(name)(__VA_ARGS__), saved_errno = errno; \
    if (was_stopped) resume_watcher();                         \
    errno = saved_errno;                                       \
    return result;                                             \
  }

ALONE(setuid, (uid_t user), user)
ALONE(setgid, (gid_t group), group)
ALONE(setreuid, (uid_t user, uid_t effective), user, effective)
ALONE(setregid, (gid_t group, gid_t effective), group, effective)
ALONE(setresuid, (uid_t user, uid_t effective, uid_t saved), user, effective, saved)
ALONE(setresgid, (gid_t group, gid_t effective, gid_t saved), group, effective, saved)
ALONE(setgroups, (size_t count, const gid_t *groups), count, groups)
ALONE(initgroups, (const char *user, gid_t group), user, group)
ALONE(unshare, (int flags), flags)
ALONE(setns, (int descriptor, int kind), descriptor, kind)
