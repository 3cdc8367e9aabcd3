/* A service in which a second thread holds one of the loader's locks until the first lets it go on.
   The first thread answers each line of input, and lets the second go on after an empty one.
   The lock is that of the list of libraries, or with an argument, that of loading this library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>

#ifdef LIBRARY
void keep_lock(void);

__attribute__((constructor)) static void start_library(void) { keep_lock(); }
#else
/* Waiting for a mutex is no safe point, so only the first thread can be borrowed. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

void keep_lock(void) {
  puts("up");
  pthread_mutex_lock(&gate);
}

static int visit(struct dl_phdr_info *library, size_t size, void *unused) { return keep_lock(), 1; }

static void *use_loader(void *path) {
  path ? (void)dlopen(path, RTLD_NOW) : (void)dl_iterate_phdr(visit, NULL);
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t holder;
  setlinebuf(stdout);
  pthread_mutex_lock(&gate);
  pthread_create(&holder, NULL, use_loader, arguments[1]);
  for (char line[16]; fgets(line, sizeof line, stdin); puts("done")) {
    Dl_info found;
    /* This takes the lock of loading, which a dlopen would hold while it waited for the list. */
    if (count == 1) dladdr(main, &found);
    if (*line == '\n') pthread_mutex_unlock(&gate);
  }
}
#endif
