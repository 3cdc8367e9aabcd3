// usage: LEAKED_BYTES. Works for ever, on a thread of its own.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *volatile last;

static void *work(void *argument) {
  for (size_t leaked_bytes = (size_t)argument;; usleep(1000)) {
    last = malloc(300);
    free(last);
    if (leaked_bytes) last = malloc(leaked_bytes);
  }
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t thread;
  pthread_create(&thread, NULL, work, (void *)atol(arguments[count - 1]));
  return pthread_join(thread, NULL);
}
