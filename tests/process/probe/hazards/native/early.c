// A preload of the user's, which therefore starts before the probe.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>

#include "hazard.h"

#ifdef __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#else
#define OLDEST_GLIBC "GLIBC_2.17"
#endif

static char *first_note;
static int early_look_ups;
static int has_started;

// Before glibc 2.34 dlsym allocates, as do the wrappers of it that tools preload.
void *dlsym(void *handle, const char *name) {
  void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
  if (!first_note) first_note = strcpy(malloc(8), "early");
  free(realloc(observed(calloc(1, 32)), 48));
  if (!strcmp(name, "malloc") && handle == RTLD_NEXT) early_look_ups += !has_started;
  return next(handle, name);  // a jump, so that RTLD_NEXT still means next after the caller
}

// As programs do that keep their own list of libraries, for faster exceptions.
int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *argument) {
  static __typeof__(&dl_iterate_phdr) next;
  if (!next) next = observed(dlsym(RTLD_NEXT, "dl_iterate_phdr"));
  int result = next(visit, argument);
  observed(&result);
  return result;
}

LEAKS(leak_after_early_look_ups)

// The note was allocated before there was an allocator to do it.
void dlsym_during_allocator_startup(void) {
  REQUIRE(early_look_ups > 0);
  first_note = realloc(first_note, 100);
  REQUIRE(!strcmp(first_note, "early"));
  leak_after_early_look_ups();
}

LEAKS(leak_in_child_handler)

// It runs before the probe's own handler has parted the child from its parent's tables.
static void in_child(void) {
  alarm(60);
  take_a_stack();
  close(open("/dev/null", O_RDONLY));
  leak_in_child_handler();
}

__attribute__((constructor)) static void start(void) {
  free(observed(malloc(1)));
  has_started = 1;
  pthread_atfork(NULL, NULL, in_child);
}
