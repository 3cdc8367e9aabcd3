/* A threaded service that is hard to enter, in the way that its argument names. It answers each
   line of input once every worker has made a round since. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static __thread volatile char thread_data[4096];
static void (*jobs[2])(void);
static volatile long rounds[2];
static sem_t asked, answered;

static void rest(void) { thread_data[0]++, usleep(300); }

static int spin(struct dl_phdr_info *library, size_t size, void *unused) {
  for (volatile int i = 0; i < 20000; i++) continue;
  return 0;
}

static int ask(struct dl_phdr_info *library, size_t size, void *unused) {
  return sem_post(&asked), sem_wait(&answered), 1;
}

static void list_slowly(void) { dl_iterate_phdr(spin, NULL), rest(); }
static void unload(void) { dlclose(dlopen("libm.so.6", RTLD_NOW)), rest(); }
static void list_and_ask(void) { dl_iterate_phdr(ask, NULL), rest(); }
static void answer(void) { sem_wait(&asked), sem_post(&answered); }

static void *work(void *which) {
  for (;; rounds[(long)which]++) jobs[(long)which]();
}

static void *serve(void *unused) {
  for (char line[16]; fread(line, 1, 1, stdin);) {
    if (*line != '\n') continue;
    for (int i = 0; i < 2; i++)
      for (long before = rounds[i]; rounds[i] < before + 2;) usleep(1000);
    puts("done");
  }
  _exit(0);
}

int main(int count, char **arguments) {
  const char *way = arguments[1];
  pthread_t thread;
  pthread_attr_t small;
  sem_init(&asked, 0, 0), sem_init(&answered, 0, 0);
  jobs[0] = jobs[1] = rest;
  if (!strcmp(way, "handshakes")) jobs[0] = list_and_ask, jobs[1] = answer;
  if (!strcmp(way, "unloads")) jobs[0] = list_slowly, jobs[1] = unload;
  for (long i = 0; i < 2; i++) pthread_create(&thread, NULL, work, (void *)i);
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 16 << 10);
  pthread_create(&thread, NULL, serve, NULL);
  if (!strcmp(way, "small-stacks")) pthread_setattr_default_np(&small);
  setlinebuf(stdout);
  puts("up");
  if (!strcmp(way, "headless")) pthread_exit(NULL);
  pthread_join(thread, NULL);
}
