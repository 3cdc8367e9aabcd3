/* A native service that guards itself in the way that its argument names, or else leaks. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <unistd.h>

#ifdef OWN_MALLOC
/* It never reuses memory, and ends the program if it is given a block that is not its own. */
static _Alignas(16) char arena[1 << 30];
static size_t used_bytes;

void *malloc(size_t bytes) {
  return arena + __atomic_fetch_add(&used_bytes, (bytes + 31) & ~15ul, __ATOMIC_RELAXED);
}

void free(void *block) {
  if (block && (size_t)((char *)block - arena) >= sizeof arena) _exit(5);
}

void *calloc(size_t count, size_t bytes) { return realloc(NULL, count * bytes); }

void *realloc(void *block, size_t bytes) {
  void *fresh = malloc(bytes);
  return block ? memmove(fresh, block, bytes) : fresh;
}
#endif

static char text[3000];

__attribute__((noinline)) static void lose_a_copy(void) {
  char *volatile copy = strdup(text);
  free(copy);
  copy = strdup(text);
}

int main(int count, char **arguments) {
  struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  const char *way = arguments[count - 1];
  if (!strcmp(way, "seccomp") &&
      (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
       prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow})))
    return 1;
  if (!strcmp(way, "traced") && ptrace(PTRACE_TRACEME, 0, 0, 0)) return 1;
  if (!strcmp(way, "undumpable") && prctl(PR_SET_DUMPABLE, 0)) return 1;
  memset(text, 'x', sizeof text - 1);
  puts("up");
  fflush(stdout);
  for (int round = 0; round < 60000; round++) {
    lose_a_copy();
    usleep(2000);
  }
}
