#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "calls.h"

extern "C" int __open_2(const char *, int), __open64_2(const char *, int);

static const char *const nowhere = opaque((const char *)8);

static std::string describe_and_close(int descriptor) {
  struct stat file;
  if (descriptor < 0 || fstat(descriptor, &file)) return std::to_string(descriptor);
  char text[96];
  snprintf(text, sizeof text, "a descriptor of mode %o with flags %o and %d", file.st_mode,
           fcntl(descriptor, F_GETFL), fcntl(descriptor, F_GETFD));
  close(descriptor);
  return text;
}

static std::string describe_stream(FILE *stream) {
  if (!stream) return "null";
  std::string text = describe_and_close(dup(fileno(stream)));
  return fclose(stream), text;
}

static std::string describe_folder(DIR *folder) {
  return folder ? (closedir(folder), "a folder") : "null";
}

#define OPENED(call) SHOW_AS(describe_and_close, call)
#define OPENED_PAIR(call)                         \
  ({                                              \
    int pair[2] = {-7, -7};                       \
    SHOW(call), OPENED(pair[0]), OPENED(pair[1]); \
  })

static void open_path(const char *path) {
  printf("path %.20s\n", path == nowhere ? "in no mapping" : path);
  OPENED(open(path, O_RDONLY));
  OPENED(open64(path, O_WRONLY | O_APPEND | O_CLOEXEC));
  OPENED(open(path, O_PATH));
  OPENED(openat(AT_FDCWD, path, O_RDONLY | O_DIRECTORY));
  OPENED(openat64(-1, path, O_RDONLY));
  OPENED(__open_2(path, O_RDONLY));
  OPENED(__open64_2(path, O_RDONLY | O_NONBLOCK));
  SHOW_AS(describe_stream, fopen(path, "r"));
  SHOW_AS(describe_stream, fopen64(path, "r+e"));
  SHOW_AS(describe_stream, fopen(path, "no such mode"));
  if (path != nowhere) SHOW_AS(describe_folder, opendir(path));
}

static void create_files() {
  umask(0);
  OPENED(open("file", O_CREAT | O_EXCL | O_WRONLY, 0641));
  OPENED(open("file", O_CREAT | O_EXCL | O_WRONLY, 0641));
  OPENED(open64("second", O_CREAT | O_RDWR, 0604));
  OPENED(openat(AT_FDCWD, "third", O_CREAT | O_RDWR, 0460));
  OPENED(openat64(AT_FDCWD, "fourth", O_CREAT | O_RDWR, 0705));
  OPENED(open(".", O_TMPFILE | O_RDWR, 0651));
  OPENED(creat("fifth", 0622));
  OPENED(creat("missing/file", 0622));
  char patterns[][16] = {"aXXXXXX", "bXXXXXX", "too fewXX"};
  OPENED(mkstemp(patterns[0]));
  OPENED(mkstemp64(patterns[1]));
  OPENED(mkstemp(patterns[2]));
}

static void open_kernel_objects(int flags) {
  printf("flags %o\n", flags);
  OPENED(socket(AF_UNIX, SOCK_STREAM | flags, 0));
  OPENED(socket(-1, SOCK_STREAM, 0));
  OPENED(dup(STDERR_FILENO));
  OPENED(dup(-1));
  OPENED(eventfd(1, flags));
  OPENED(epoll_create(flags));
  OPENED(epoll_create1(flags));
  OPENED(inotify_init1(flags));
  OPENED(memfd_create("name", flags ? ~0u : MFD_CLOEXEC));
  OPENED(timerfd_create(CLOCK_MONOTONIC, flags));
  OPENED_PAIR(pipe(pair));
  OPENED_PAIR(pipe2(pair, flags));
  OPENED_PAIR(socketpair(AF_UNIX, SOCK_DGRAM | flags, 0, pair));
}

static void accept_connections() {
  sockaddr_un address = {AF_UNIX, "socket"}, peer;
  int server = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  OPENED(accept(server, nullptr, nullptr));
  SHOW(bind(server, (sockaddr *)&address, sizeof address) || listen(server, 2));
  OPENED(accept4(server, nullptr, nullptr, 0));
  for (int i = 0; i < 2; i++)
    SHOW(connect(socket(AF_UNIX, SOCK_STREAM, 0), (sockaddr *)&address, sizeof address));
  socklen_t bytes = sizeof peer;
  OPENED(accept4(server, nullptr, nullptr, -1));
  OPENED(accept(server, (sockaddr *)&peer, &bytes));
  SHOW(bytes);
  OPENED(accept4(server, nullptr, nullptr, SOCK_CLOEXEC));
  OPENED(accept(-1, nullptr, nullptr));
}

static void control(int (*call)(int, int, ...), int first_copy) {
  int file = open("file", O_RDWR);
  struct flock lock = {F_WRLCK, SEEK_SET, 1ll << 40, 1, 0};
  OPENED(SHOW(call(file, F_DUPFD, first_copy)));
  OPENED(call(file, F_DUPFD_CLOEXEC, 0));
  SHOW(call(file, F_DUPFD, -1));
  SHOW(call(file, F_SETFL, O_APPEND));
  SHOW(call(file, F_GETFL));
  SHOW(call(file, F_SETLK, &lock));
  SHOW(call(file, F_SETLKW, &lock));
  SHOW(call(file, F_GETLK, &lock));
  SHOW(lock.l_type);
  SHOW(call(file, F_GETLK, nowhere));
  // A group's id is returned as a negative number, which is no error.
  SHOW(call(file, F_SETOWN, -getpgrp()));
  SHOW(call(file, F_GETOWN) == -getpgrp());
  SHOW(call(file, -1));
  SHOW(call(-1, F_GETFD));
  close(file);
}

void call_descriptor_functions() {
  create_files();
  std::string too_long(2 * PATH_MAX, 'x');
  for (const char *path : {"file", ".", "", "missing", "file/below", too_long.c_str(), nowhere})
    open_path(path);
  for (int flags : {0, O_CLOEXEC, 1 << 30}) open_kernel_objects(flags);
  accept_connections();
  control(fcntl, 100);
  control(fcntl64, 200);
  if (int child = fork()) {
    waitpid(child, nullptr, 0);
    return;
  }
  rlimit none = {0, 0};
  setrlimit(RLIMIT_NOFILE, &none);
  puts("with no descriptor left");
  open_path("file");
  open_kernel_objects(0);
  _exit(0);
}

static std::string relative(const char *path) {
  if (!path) return "null";
  std::string here = std::filesystem::current_path(), whole = path;
  return whole.compare(0, here.size(), here) ? "elsewhere" : "here" + whole.substr(here.size());
}

void call_path_functions() {
  SHOW(symlink("file", "link") || symlink("loop", "loop"));
  std::string too_long(2 * PATH_MAX, 'x');
  for (const char *path : {"link", "./", "/", "", "missing", "loop", "file/", too_long.c_str()}) {
    char resolved[PATH_MAX];
    printf("path %.20s\n", path);
    SHOW_AS(relative, realpath(path, resolved));
    free(SHOW_AS(relative, realpath(path, nullptr)));
    std::error_code error;
    SHOW_AS([](auto found) { return relative(found.c_str()); },
            std::filesystem::canonical(path, error));
    SHOW(error.value());
  }
  SHOW_AS(relative, realpath(opaque((const char *)nullptr), nullptr));
}
