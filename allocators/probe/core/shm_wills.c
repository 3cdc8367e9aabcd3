// Passes the shared memory that outlives a process to the one that waited for it.
//
// A process may be killed or run another program at any moment, so it lists each object as it makes
// it. The list, its "will", is a file in the spool that is named after its pid.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "shm.h"

enum {
  WILL_PATH_BYTES = 256,  // a signal handler may wait, and its stack may be small
  HEAD_BYTES = offsetof(struct shm_object, path),
  SLACK_BYTES = 64 << 10,
};

PER_PROCESS static size_t will_bytes;

// A pid of 0 gives the folder of all wills.
static bool find_will(char *path, pid_t pid) {
  if (!policy.follows_children || policy.spares_service ||
      strlen(spool_folder) + sizeof "/shm/4294967295" > WILL_PATH_BYTES)
    return false;
  char *end = stpcpy(stpcpy(path, spool_folder), "/shm/");
  if (pid) *append_number(end, (unsigned)pid) = 0;
  return true;
}

static bool has_will(pid_t pid) {
  char path[WILL_PATH_BYTES];
  return find_will(path, pid) && !syscall(SYS_faccessat, AT_FDCWD, path, F_OK);
}

struct writing {
  const void *records;
  size_t bytes;
  int flags;
};

static void write_will(void *argument) {
  const struct writing *writing = argument;
  char path[WILL_PATH_BYTES];
  if (!will_bytes && find_will(path, 0) && !syscall(SYS_mkdirat, AT_FDCWD, path, 0700))
    syscall(SYS_fchmodat, AT_FDCWD, path, 0777);  // a worker may be another user
  will_bytes = (writing->flags == O_APPEND ? will_bytes : 0) + writing->bytes;
  if (!find_will(path, tables_pid) || !may_write_file_of(will_bytes)) return;
  long file = open_privately(path, O_WRONLY | O_CREAT | writing->flags);
  if (file < 0) return;
  syscall(SYS_write, file, writing->records, writing->bytes);
  syscall(SYS_close, file);
}

// A scenario's own process has no heir.
void add_to_will(const struct shm_object *object) {
  if (policy.counter != BY_LOOP)
    with_own_descriptors(write_will, &(struct writing){object, object->record_bytes, O_APPEND});
}

// Writes the will anew, from the objects that are left, once most of it is out of date.
void shorten_will(const char *records, size_t bytes) {
  if (will_bytes > 2 * bytes + SLACK_BYTES)
    with_own_descriptors(write_will, &(struct writing){records, bytes, O_TRUNC});
}

static bool read_object(long file, struct shm_object *object) {
  if (syscall(SYS_read, file, object, HEAD_BYTES) != HEAD_BYTES) return false;
  long path_bytes = object->record_bytes - HEAD_BYTES;
  return path_bytes > 0 && object->record_bytes <= sizeof *object &&
         syscall(SYS_read, file, object->path, path_bytes) == path_bytes &&
         strnlen(object->path, SHM_PATH_BYTES) < SHM_PATH_BYTES;
}

struct inheritance {
  pid_t pid;
  int64_t site;  // -1 for one without a stack
};

static void read_will(void *argument) {
  const struct inheritance *from = argument;
  static struct shm_object object;
  char path[WILL_PATH_BYTES];
  long file = find_will(path, from->pid) ? open_privately(path, O_RDONLY) : -1;
  if (file < 0) return;
  // Of two heirs, only one can remove it.
  bool is_ours = !syscall(SYS_unlinkat, AT_FDCWD, path, 0);
  while (is_ours && read_object(file, &object)) {
    if (object.device != SYSTEM_V && !find_by_name(&object)) continue;
    const struct shm_object *known = find_shm(object.device, object.inode);
    if (known)
      move_shm(known, object.path, "");
    else
      add_shm(&object, from->site < 0 ? site_without_stack(DOMAIN_SHM) : (uint32_t)from->site);
  }
  syscall(SYS_close, file);
}

static void read_wills_of_ended(void *argument) {
  struct inheritance *from = argument;
  static _Alignas(struct dirent64) char entries[4096];
  char path[WILL_PATH_BYTES];
  long folder = find_will(path, 0) ? open_privately(path, O_RDONLY | O_DIRECTORY) : -1;
  if (folder < 0) return;
  for (long bytes; (bytes = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
    for (long at = 0; at < bytes; at += ((struct dirent64 *)(entries + at))->d_reclen) {
      from->pid = atoi(((struct dirent64 *)(entries + at))->d_name);
      if (from->pid > 0 && kill(from->pid, 0) && errno == ESRCH) read_will(from);
    }
  syscall(SYS_close, folder);
}

// The root takes what no hook passed on, such as the files of a daemon that has ended.
void inherit_from_orphans(void) {
  if (tables_pid == LOAD(board->root_pid) && has_will(0))
    with_own_descriptors(read_wills_of_ended, &(struct inheritance){0, -1});
}

// Blames the caller's stack for what a process left. A pid of 0 stands for any that has ended.
void inherit_shm(pid_t pid) {
  int saved_errno = errno;
  if (has_will(pid) && getpid() == tables_pid && observing()) {
    enter_probe();
    struct inheritance from = {pid, lock_and_find_site(DOMAIN_SHM)};
    measure_shm_if_due();
    with_own_descriptors(pid ? read_will : read_wills_of_ended, &from);
    unlock_tables();
    leave_probe();
  }
  errno = saved_errno;
}
