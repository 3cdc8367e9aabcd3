// Remembers the stack that started each thread.
//
// A thread counts as live until it has ended and is also joined or detached: one that is
// never joined is gone from /proc, but keeps its stack for ever.
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "probe.h"

enum { ENDED = 1, LET_GO = 2 };  // the second once it is joined or detached

// No block has such an address, so threads can share the table of samples.
#define KEY_OF(thread) ((uintptr_t)(thread) | 2)

struct launch {
  void *(*routine)(void *);
  void *argument;
  size_t stack_bytes;
  bool recorded;
};

static void advance(pthread_t thread, uint16_t flags) {
  if (!observing()) return;
  enter_probe();
  lock_tables();
  struct sample *sample = find_sample(KEY_OF(thread));
  if (sample) {
    if (flags & ENDED) sample->thread_id = 0;
    if ((sample->flags |= flags) == (ENDED | LET_GO)) unlink_sample(KEY_OF(thread));
  }
  unlock_tables();
  leave_probe();
}

// A key's destructor notes the end. A cleanup handler crashes pthread_exit if libunwind is loaded.
static pthread_key_t end_key;

static void end_thread(void *unused) {
  (void)unused;
  advance(pthread_self(), ENDED);
}

// Runs before the recording starts, and before the program can have used up the keys.
__attribute__((constructor(101))) static void create_end_key(void) {
  pthread_key_create(&end_key, end_thread);
}

static void *run_thread(void *argument) {
  struct launch *pending = argument;
  // The creator files the sample; until then there is nothing to mark as ended.
  for (unsigned turn = 0; !LOAD_ACQUIRE(pending->recorded);) let_others_run(turn++);
  struct launch launch = *pending;
  note_own_stack((uintptr_t)pthread_self(), launch.stack_bytes);
  free(pending);
  if (observing()) {
    enter_probe();
    lock_tables();
    struct sample *sample = find_sample(KEY_OF(pthread_self()));
    if (sample) sample->thread_id = self.id;  // its own, by which its name is found
    unlock_tables();
    leave_probe();
  }
  pthread_setspecific(end_key, &end_key);
  return launch.routine(launch.argument);
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*routine)(void *), void *argument) {
  // An allocator starts its background threads while it holds its own locks.
  if (is_within(real.code, __builtin_return_address(0)) || !observing())
    return NEXT(pthread_create)(thread, attributes, routine, argument);
  struct launch *launch = malloc(sizeof *launch);
  if (!launch) return EAGAIN;
  *launch = (struct launch){.routine = routine, .argument = argument};
  int detach_state = PTHREAD_CREATE_JOINABLE;
  if (attributes) pthread_attr_getdetachstate(attributes, &detach_state);
  int error = NEXT(pthread_create)(thread, attributes, run_thread, launch);
  if (error) {
    free(launch);
    return error;
  }
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(attributes ? attributes : &defaults, &launch->stack_bytes);
  take_sample(KEY_OF(*thread), launch->stack_bytes, CLASS_THREAD, 1, NO_CALLER);
  if (detach_state == PTHREAD_CREATE_DETACHED) advance(*thread, LET_GO);
  STORE_RELEASE(launch->recorded, true);
  return 0;
}

// Marked first: once the call returns, a new thread may be given the same handle.
EXPORT int pthread_detach(pthread_t thread) {
  advance(thread, LET_GO);
  return NEXT(pthread_detach)(thread);
}

EXPORT int pthread_join(pthread_t thread, void **result) {
  advance(thread, LET_GO);
  return NEXT(pthread_join)(thread, result);
}

// Marks a thread after a join that may give up. At worst a newer thread's leak is missed.
static int joined(pthread_t thread, int error) {
  if (!error) advance(thread, LET_GO);
  return error;
}

EXPORT int pthread_tryjoin_np(pthread_t thread, void **result) {
  return joined(thread, NEXT(pthread_tryjoin_np)(thread, result));
}

EXPORT int pthread_timedjoin_np(pthread_t thread, void **result, const struct timespec *deadline) {
  return joined(thread, NEXT(pthread_timedjoin_np)(thread, result, deadline));
}

// The lock must be held. This relies on glibc putting a thread's handle at the top of its stack.
int64_t resident_stack_bytes(void) {
  int64_t bytes = 0;
  for (int64_t index = 1; index < shared->header.samples_used; index++) {
    const struct sample *sample = &shared->samples[index];
    if (!sample->address || sample->size_class != CLASS_THREAD) continue;
    struct sample thread = *sample;
    unlock_in_service();
    bytes += resident_bytes(thread.address - thread.bytes + getpagesize(), thread.bytes);
    relock_in_service();
  }
  return bytes;
}
