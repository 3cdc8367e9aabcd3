// Remembers the stack that opened each descriptor.
//
// The count itself comes from the kernel, so a call with no hook here only lacks a stack. There
// is no hook on close, which runs in signal handlers and between vfork and exec: checkpoints
// ask the kernel instead.
#undef _FORTIFY_SOURCE  // its inline wrappers of open would clash with these definitions
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "probe.h"

// No block has an odd address, so descriptors can share the table of samples.
#define KEY_OF(descriptor) ((uintptr_t)(descriptor) << 4 | 1)

int highest_descriptor = -1;

static int opened(int descriptor) {
  // The child of a vfork shares this memory, but its descriptors are its own.
  if (descriptor < 0 || getpid() != tables_pid) return descriptor;
  adopt_python_if_ready();
  if (descriptor > LOAD(highest_descriptor)) STORE(highest_descriptor, descriptor);
  take_sample(KEY_OF(descriptor), 0, CLASS_DESCRIPTOR, 1, NO_CALLER);
  return descriptor;
}

int opened_file(int descriptor, int flags) {
  if (opened(descriptor) >= 0) note_opened_file(descriptor, flags);
  return descriptor;
}

static int opened_pair(int result, const int *pair) {
  if (result == 0) opened(pair[0]), opened(pair[1]);
  return result;
}

static FILE *opened_stream(FILE *stream, const char *mode) {
  if (stream)
    opened_file(fileno(stream), *mode == 'a' ? O_CREAT | O_APPEND : *mode == 'w' ? O_CREAT : 0);
  return stream;
}

void forget_closed_descriptors(void) {
  struct pollfd batch[256];
  for (int next = 0; next <= LOAD(highest_descriptor);) {
    size_t count = 0;
    for (; count < sizeof batch / sizeof *batch && next <= LOAD(highest_descriptor); next++)
      if (find_sample(KEY_OF(next))) batch[count++] = (struct pollfd){.fd = next};
    syscall(SYS_ppoll, batch, count, &(struct timespec){0, 0}, NULL, 0);
    // poll also calls descriptors invalid that were opened with O_PATH, so each is asked about
    // again.
    for (size_t i = 0; i < count; i++)
      if (batch[i].revents & POLLNVAL && syscall(SYS_fcntl, batch[i].fd, F_GETFD) < 0)
        unlink_sample(KEY_OF(batch[i].fd));
  }
}

// The optional last argument is passed on whether or not the caller gave one, as glibc's own
// wrappers do: it travels in a register.
#define OPTIONAL_AFTER(last)              \
  ({                                      \
    va_list arguments;                    \
    va_start(arguments, last);            \
    long value = va_arg(arguments, long); \
    va_end(arguments);                    \
    value;                                \
  })

#define HOOK(name, parameters, ...) \
  EXPORT int name parameters { return opened(NEXT(name)(__VA_ARGS__)); }

#define FILE_HOOK(name, open_flags, parameters, ...) \
  EXPORT int name parameters { return opened_file(NEXT(name)(__VA_ARGS__), open_flags); }

FILE_HOOK(open, flags, (const char *path, int flags, ...), path, flags, OPTIONAL_AFTER(flags))
FILE_HOOK(open64, flags, (const char *path, int flags, ...), path, flags, OPTIONAL_AFTER(flags))
FILE_HOOK(openat, flags, (int at, const char *path, int flags, ...), at, path, flags,
          OPTIONAL_AFTER(flags))
FILE_HOOK(openat64, flags, (int at, const char *path, int flags, ...), at, path, flags,
          OPTIONAL_AFTER(flags))
FILE_HOOK(__open_2, flags, (const char *path, int flags), path, flags)
FILE_HOOK(__open64_2, flags, (const char *path, int flags), path, flags)
FILE_HOOK(creat, O_CREAT, (const char *path, mode_t mode), path, mode)
FILE_HOOK(creat64, O_CREAT, (const char *path, mode_t mode), path, mode)
FILE_HOOK(mkstemp, O_CREAT, (char *pattern), pattern)
FILE_HOOK(mkstemp64, O_CREAT, (char *pattern), pattern)
FILE_HOOK(mkostemp, O_CREAT, (char *pattern, int flags), pattern, flags)
FILE_HOOK(mkostemp64, O_CREAT, (char *pattern, int flags), pattern, flags)
FILE_HOOK(memfd_create, O_CREAT, (const char *name, unsigned flags), name, flags)
HOOK(socket, (int family, int type, int protocol), family, type, protocol)
HOOK(dup, (int original), original)
HOOK(eventfd, (unsigned count, int flags), count, flags)
HOOK(epoll_create, (int size), size)
HOOK(epoll_create1, (int flags), flags)
HOOK(inotify_init1, (int flags), flags)
HOOK(timerfd_create, (int clock, int flags), clock, flags)

static int accepted(int descriptor) {
  if (descriptor >= 0) note_accepted(descriptor);
  return opened(descriptor);
}

EXPORT int accept(int from, __SOCKADDR_ARG peer, socklen_t *bytes) {
  return accepted(NEXT(accept)(from, peer, bytes));
}

EXPORT int accept4(int from, __SOCKADDR_ARG peer, socklen_t *bytes, int flags) {
  return accepted(NEXT(accept4)(from, peer, bytes, flags));
}

static int controlled(int command, int result) {
  return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? opened(result) : result;
}

EXPORT int fcntl(int descriptor, int command, ...) {
  return controlled(command, NEXT(fcntl)(descriptor, command, OPTIONAL_AFTER(command)));
}

EXPORT int fcntl64(int descriptor, int command, ...) {
  return controlled(command, NEXT(fcntl64)(descriptor, command, OPTIONAL_AFTER(command)));
}

EXPORT int pipe(int pair[2]) { return opened_pair(NEXT(pipe)(pair), pair); }

EXPORT int pipe2(int pair[2], int flags) { return opened_pair(NEXT(pipe2)(pair, flags), pair); }

EXPORT int socketpair(int family, int type, int protocol, int pair[2]) {
  return opened_pair(NEXT(socketpair)(family, type, protocol, pair), pair);
}

// At each fork Python counts its threads, to warn if there are several.
static FILE *stat_for_python(const char *path, void *caller) {
  return is_interpreters(caller) && !strcmp(path, "/proc/self/stat") ? open_stat_without_watcher()
                                                                     : NULL;
}

EXPORT FILE *fopen(const char *path, const char *mode) {
  return stat_for_python(path, __builtin_return_address(0))
             ?: opened_stream(NEXT(fopen)(path, mode), mode);
}

EXPORT FILE *fopen64(const char *path, const char *mode) {
  return stat_for_python(path, __builtin_return_address(0))
             ?: opened_stream(NEXT(fopen64)(path, mode), mode);
}

EXPORT FILE *tmpfile(void) { return opened_stream(NEXT(tmpfile)(), "w"); }

EXPORT FILE *tmpfile64(void) { return opened_stream(NEXT(tmpfile64)(), "w"); }

EXPORT DIR *opendir(const char *path) {
  DIR *folder = NEXT(opendir)(path);
  if (folder) opened(dirfd(folder));
  return folder;
}
