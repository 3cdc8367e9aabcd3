// A library to load and unload. It is built twice, with another name and frame for its leak.
#include <fcntl.h>
#include <malloc.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/timerfd.h>

#include "hazard.h"

static __thread char scratch[4096];

void touch_thread_data(void) { observed(scratch); }

EXPORTED void LEAK_NAME(void) {
  char frame[FRAME_BYTES];
  observed(frame);
  observed(malloc(200));
}

LEAKS(leak_while_loader_is_locked)

// Python itself has no use for these, so this is the first call of each hook.
static void *start_up(void *unused) {
  close(timerfd_create(CLOCK_MONOTONIC, 0));
  close(inotify_init1(0));
  close(epoll_create(1));
  free(observed(memalign(64, 100)));
  leak_while_loader_is_locked();
  return unused;
}

// The loader's lock is held all the while.
__attribute__((constructor)) static void wait_for_a_thread(void) {
  if (WAITS_FOR_A_THREAD) join(start_thread(start_up, NULL));
}
