// usage: EMPTY_FOLDER ALLOCATOR
//
// Calls every function that the probe wraps, and writes what each gave to EMPTY_FOLDER/calls.txt.
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <string.h>
#include <unistd.h>

#include "calls.h"

int main(int count, char **arguments) {
  if (count != 3 || chdir(arguments[1])) return 2;
  dup2(creat("calls.txt", 0600), STDOUT_FILENO);
  dup2(STDOUT_FILENO, STDERR_FILENO);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  alarm(120);
  usleep(200000);  // under `run`, the probe's own thread has then begun to take checkpoints
  SHOW_AS(std::string, gnu_get_libc_version());
  call_heap_functions();
  if (!strcmp(arguments[2], "jemalloc")) call_jemalloc_functions();
  call_operators(strcmp(arguments[2], "mimalloc"));
  call_descriptor_functions();
  call_path_functions();
  call_shared_memory_functions();
  call_mapping_functions();
  call_thread_functions();
  call_loader_functions();
  call_process_functions();
  puts("finished");
}
