// What the hazards share. Each leaks from a function of its own, by which the tests know that
// stacks were being taken just there.
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __cplusplus
#define EXPORTED extern "C" __attribute__((noinline))
#else
#define EXPORTED __attribute__((noinline))
#endif

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (dprintf(2, "%s: failed: %s\n", __func__, #condition), abort()))

// The compiler may remove an allocation that nothing could observe.
static inline void *observed(void *block) {
  __asm__ volatile("" : : "r"(block) : "memory");
  return block;
}

#define LEAKS(name) \
  EXPORTED void name(void) { observed(malloc(200)); }

// Blocks of this size always get a stack, and so take the probe's lock.
static inline void take_a_stack(void) { free(observed(malloc(64 << 10))); }

static inline pthread_t start_thread(void *(*routine)(void *), void *argument) {
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, routine, argument) == 0);
  return thread;
}

static inline void join(pthread_t thread) { REQUIRE(pthread_join(thread, NULL) == 0); }
