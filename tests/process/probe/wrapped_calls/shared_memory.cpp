#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "calls.h"

static std::string closed(int descriptor) {
  return descriptor < 0 ? std::to_string(descriptor) : (close(descriptor), "a descriptor");
}

static std::string closed_stream(FILE *stream) {
  return stream ? (fclose(stream), "a stream") : "null";
}

static std::string removed(int segment) {
  return segment < 0 ? std::to_string(segment) : (shmctl(segment, IPC_RMID, nullptr), "a segment");
}

// Under an emulator the shell is another processor's, whose loader complains of each preload.
static void run_shells() {
  int errors = dup(STDERR_FILENO), nowhere = open("/dev/null", O_WRONLY);
  dup2(nowhere, STDERR_FILENO);
  SHOW(system("echo left > left; exit 3"));
  SHOW(system(nullptr));
  SHOW(pclose(popen("echo left > piped; exit 4", "w")));
  dup2(errors, STDERR_FILENO);
  close(nowhere);
  close(errors);
}

static void move_files() {
  const char *nowhere = opaque((const char *)8);
  std::string too_long(8192, 'x');
  char pattern[] = "aXXXXXX", large_pattern[] = "bXXXXXX", bad_pattern[] = "c";
  SHOW_AS(closed, mkostemp(pattern, O_CLOEXEC));
  SHOW_AS(closed, mkostemp64(large_pattern, O_APPEND));
  SHOW_AS(closed, mkostemp(bad_pattern, 0));
  SHOW(mkdir("inner", 0700));
  SHOW_AS(closed, creat64("inner/made", 0600));
  SHOW_AS(closed_stream, fopen("inner/made", "a"));
  SHOW(rename("inner", "outer"));
  SHOW(renameat(AT_FDCWD, "outer/made", AT_FDCWD, "moved"));
  SHOW(link("moved", "linked"));
  SHOW(linkat(AT_FDCWD, "moved", AT_FDCWD, "linked", 0));
  SHOW(renameat2(AT_FDCWD, pattern, AT_FDCWD, "moved", RENAME_NOREPLACE));
  SHOW(renameat2(AT_FDCWD, pattern, AT_FDCWD, "moved", RENAME_EXCHANGE));
  SHOW(renameat(-1, "moved", -1, "other"));
  for (const char *path : {"", "missing/file", "outer", too_long.c_str(), nowhere}) {
    SHOW(rename("moved", path));
    SHOW(rename(path, "linked"));
    SHOW(link("moved", path));
  }
  run_shells();
  // The lowest free descriptor shows whether the probe has kept one.
  int lowest = dup(STDOUT_FILENO);
  close(lowest);
  SHOW(rename("left", "right"));
  SHOW(fcntl(lowest, F_GETFD));
}

void call_shared_memory_functions() {
  move_files();
  auto home = std::filesystem::current_path();
  char folder[] = "/dev/shm/leakhunt-test-XXXXXX";
  SHOW(chdir(mkdtemp(folder)));
  move_files();
  std::filesystem::current_path(home);
  std::filesystem::remove_all(folder);

  const char *name = folder + sizeof "/dev/shm" - 1;
  SHOW_AS(closed, shm_open(name, O_RDWR, 0));
  for (int i = 0; i < 2; i++) SHOW_AS(closed, shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600));
  SHOW_AS(closed, shm_open("a/b", O_RDWR | O_CREAT, 0600));
  shm_unlink(name);
  SHOW_AS(closed_stream, tmpfile());
  SHOW_AS(closed_stream, tmpfile64());
  SHOW_AS(removed, shmget(IPC_PRIVATE, 4096, 0600));
  SHOW_AS(removed, shmget(IPC_PRIVATE, 0, 0600));
}
