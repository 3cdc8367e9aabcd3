/* Fails if a register, errno or a system call is disturbed while it computes and waits. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *compute(void *unused) {
  for (;;) {
    double sum = 0;
    errno = EDOM;
    for (int i = 1; i <= 1000000; i++) sum += i;
    if (sum != 500000500000.0 || *(volatile int *)&errno != EDOM) _exit(3);
    void *volatile block = malloc(100);
    free(block);
    if (poll(NULL, 0, 2) != 0) _exit(4);
  }
  return unused;
}

int main(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, compute, NULL);
  puts("up");
  fflush(stdout);
  compute(NULL);
}
