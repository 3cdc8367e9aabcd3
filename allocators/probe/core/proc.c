// Reads what the kernel knows of this process. Raw system calls keep clear of the probe's own hooks
// and of thread cancellation.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

// A program that leaks descriptors runs out of them just when the evidence matters most. The
// supervisor leaves the soft limit below the hard one, and the probe borrows the difference.
static long open_with_spare(const char *path, int flags) {
  long file = syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
  struct rlimit limit;
  if (file >= 0 || errno != EMFILE || getrlimit(RLIMIT_NOFILE, &limit)) return file;
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
  file = syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
  setrlimit(RLIMIT_NOFILE, &limit);
  return file;
}

// A worker may later change its user. What keeps others out is the spool's secret name.
long open_privately(const char *path, int flags) {
  long file = open_with_spare(path, flags);
  if (file >= 0 && flags & O_CREAT) syscall(SYS_fchmod, file, 0666);
  return file;
}

struct small_file {
  const char *path;
  char *text;
  size_t bytes;  // the room, and then the length
};

static void read_into_text(void *argument) {
  struct small_file *small = argument;
  long file = open_privately(small->path, O_RDONLY);
  long count = file < 0 ? 0 : syscall(SYS_read, file, small->text, small->bytes - 1);
  if (file >= 0) syscall(SYS_close, file);
  small->bytes = count > 0 ? (size_t)count : 0;
  small->text[small->bytes] = 0;
}

size_t read_small_file(const char *path, char *text, size_t capacity) {
  struct small_file small = {path, text, capacity};
  with_own_descriptors(read_into_text, &small);
  return small.bytes;
}

size_t lock_and_read_small_file(const char *path, char *text, size_t capacity) {
  enter_probe();
  lock_tables();
  unlock_in_service();
  size_t bytes = read_small_file(path, text, capacity);
  relock_in_service();
  unlock_tables();
  leave_probe();
  return bytes;
}

char *append_number(char *end, unsigned number) {
  if (number >= 10) end = append_number(end, number / 10);
  *end = (char)('0' + number % 10);
  return end + 1;
}

int64_t status_field(const char *status, const char *label) {
  const char *line = strstr(status, label);
  return line ? strtoll(line + strlen(label), NULL, 10) : 0;
}

static void count_by_listing(void *result) {
  long file = open_privately("/proc/self/fd", O_RDONLY | O_DIRECTORY);
  if (file < 0) return;
  struct entry {
    uint64_t inode, offset;
    uint16_t length;
  };
  _Alignas(struct entry) char entries[4096];
  int64_t count = self.has_own_descriptors ? -2 : -3;  // ".", ".." and the listing's own descriptor
  for (long bytes; (bytes = syscall(SYS_getdents64, file, entries, sizeof entries)) > 0;)
    for (long at = 0; at < bytes; at += ((struct entry *)(entries + at))->length) count++;
  syscall(SYS_close, file);
  *(int64_t *)result = count;
}

int64_t count_descriptors(void) {
  // Since Linux 6.2 the folder's size is the count.
  struct stat folder;
  if (stat("/proc/self/fd", &folder) == 0 && folder.st_size) return folder.st_size;
  int64_t count = 0;
  with_own_descriptors(count_by_listing, &count);
  return count;
}

int64_t resident_bytes(uintptr_t start, size_t bytes) {
  unsigned char flags[4096];
  size_t page_bytes = (size_t)getpagesize(), pages = bytes / page_bytes;
  int64_t resident = 0;
  start &= ~(page_bytes - 1);
  for (size_t done = 0; done < pages; done += sizeof flags) {
    size_t count = pages - done < sizeof flags ? pages - done : sizeof flags;
    if (mincore((void *)(start + done * page_bytes), count * page_bytes, flags)) break;
    for (size_t page = 0; page < count; page++) resident += flags[page] & 1;
  }
  return resident * (int64_t)page_bytes;
}

// Yields, and in the end sleeps, since a real-time thread yields to none of a lower priority.
void let_others_run(unsigned turn) {
  enum { YIELDS_BEFORE_SLEEP = 100, SLEEP_NS = 50000 };
  int saved_errno = errno;
  if (turn < YIELDS_BEFORE_SLEEP)
    sched_yield();
  else
    syscall(SYS_nanosleep, &(struct timespec){0, SLEEP_NS}, NULL);
  errno = saved_errno;
}

// Waits until the kernel has dropped a thread, which is a moment after it can be joined.
void await_thread_gone(pid_t thread_id) {
  int saved_errno = errno;
  for (unsigned turn = 0; !syscall(SYS_tgkill, getpid(), thread_id, 0);) let_others_run(turn++);
  errno = saved_errno;
}

// Passes the page as a signal set, which the kernel reads before it rejects the request.
bool page_is_readable(uintptr_t address) {
  return syscall(SYS_rt_sigprocmask, ~0, address, NULL, sizeof(uint64_t)) < 0 && errno == EINVAL;
}
