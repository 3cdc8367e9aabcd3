// Each call prints one line: its text, what it gave and errno. Addresses and the numbers of
// descriptors and processes differ from run to run, so they are printed as what they are.
#pragma once

#include <errno.h>
#include <stdio.h>

#include <string>

// No call sets this, so a line shows whether errno was left alone.
enum { UNTOUCHED_ERRNO = 4242 };

#define SHOW_AS(describe, call)                                                  \
  ({                                                                             \
    errno = UNTOUCHED_ERRNO;                                                     \
    auto outcome = (call);                                                       \
    int errno_after = errno;                                                     \
    printf("%s: %s, errno %d\n", #call, describe(outcome).c_str(), errno_after); \
    outcome;                                                                     \
  })
#define SHOW(call) SHOW_AS(std::to_string, call)
#define SHOW_VOID(call) SHOW(((call), 0))

// Keeps the compiler from judging, or removing, a call that is wrong on purpose.
template <class Value>
Value opaque(Value value) {
  volatile Value copy = value;
  return copy;
}

void call_heap_functions();
void call_jemalloc_functions();
void call_operators(bool may_fail);
void call_descriptor_functions();
void call_path_functions();
void call_shared_memory_functions();
void call_mapping_functions();
void call_thread_functions();
void call_loader_functions();
void call_process_functions();
