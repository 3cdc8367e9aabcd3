// What the parts of the model check share.
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "backing.h"
#include "shared.h"

#define CHECK(condition)                                                              \
  do {                                                                                \
    if (condition) break;                                                             \
    fprintf(stderr, "%s:%d: it is not so that %s\n", __FILE__, __LINE__, #condition); \
    _exit(1);                                                                         \
  } while (0)

// The probe is loaded privately, so that only the calls that the model makes go through it.
inline void *probe;

// With no guarded static, since waiting for one may change errno.
inline void *look_up(void **cached, const char *symbol) {
  if (!__atomic_load_n(cached, __ATOMIC_RELAXED))
    __atomic_store_n(cached, dlsym(probe, symbol), __ATOMIC_RELAXED);
  return __atomic_load_n(cached, __ATOMIC_RELAXED);
}

#define HOOK_AS(type, symbol)        \
  ({                                 \
    static void *cached;             \
    (type) look_up(&cached, symbol); \
  })
#define HOOK(name) HOOK_AS(decltype(&name), #name)

enum { UNTOUCHED_ERRNO = EDOM, MOST_THREADS = 300 };

struct Random {
  uint64_t state;

  size_t below(size_t limit) {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % limit;
  }
};

// Each makes one random call, and returns whether it succeeded.
bool call_heap(Random &random);
bool call_mappings(Random &random, unsigned thread);
bool call_descriptors(Random &random, unsigned thread);

// With no other thread running, just after a checkpoint.
void check_heap(const shared &tables);
void check_mappings(const shared &tables);
void check_descriptors(const shared &tables);

void start_mappings();
void fill_samples();
void fill_mappings();
void release_heap();
void release_mappings();
