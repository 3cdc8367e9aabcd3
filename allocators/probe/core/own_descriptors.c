// Lets the watcher use files without touching the program's table of descriptors.
//
// A program with one thread may count on getting the lowest free descriptor, or close one twice,
// as bash does. A descriptor that the watcher opened beside it could then be taken for the
// program's, and the program's for ours. The watcher also runs the program's finalizers, and so
// must share that table. It therefore hands each piece of file work to a brief thread that does
// not.
#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include "probe.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif

enum {
  AS_A_THREAD = CLONE_VM | CLONE_FS | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM |
      CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID,
  UNSHARE_FIRST = 1 << 1,  // CLOSE_RANGE_UNSHARE
  STACK_BYTES = 64 << 10,
};

struct task {
  void (*work)(void *);
  void *argument;
  bool starts_with_copy, is_done;
};

static bool lacks_close_range, was_last_on_own_thread;

// Older qemu holds a lock of its own while a thread starts or ends. A child that is forked just
// then inherits it, and hangs when it starts its watcher. So forks and brief threads take turns.
#define FORK_PATIENCE_NS (100 * MS)  // the fork may be waiting for the lock that the watcher holds
PER_PROCESS static int forks_under_way;
PER_PROCESS static bool has_brief_thread;

void begin_fork_without_brief_thread(void) {
  __atomic_add_fetch(&forks_under_way, 1, __ATOMIC_SEQ_CST);
  for (unsigned turn = 0; __atomic_load_n(&has_brief_thread, __ATOMIC_SEQ_CST);)
    let_others_run(turn++);
}

void end_fork_without_brief_thread(void) { ADD(forks_under_way, -1); }

static void await_turn(void) {
  int64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + FORK_PATIENCE_NS;
  for (unsigned turn = 0;; let_others_run(turn++)) {
    __atomic_store_n(&has_brief_thread, true, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&forks_under_way, __ATOMIC_SEQ_CST) ||
        clock_ns(CLOCK_MONOTONIC) > deadline_ns)
      return;
    STORE(has_brief_thread, false);
  }
}

// It shares the watcher's thread-local data, errno included, while the watcher waits.
static int run_task(void *argument) {
  struct task *task = argument;
  if (!task->starts_with_copy && syscall(SYS_close_range, 0, ~0u, UNSHARE_FIRST)) {
    lacks_close_range = true;
    return 0;
  }
  self.has_own_descriptors = true;
  task->work(task->argument);
  self.has_own_descriptors = false;
  task->is_done = true;
  return 0;
}

// Avoids pthread_create, which takes locks whose holders may be waiting for the tables' lock.
static bool run_on_new_thread(struct task *task) {
  static _Alignas(16) char stack[STACK_BYTES];
  pid_t running = 0;
  int flags = AS_A_THREAD | (task->starts_with_copy ? 0 : CLONE_FILES);
  pid_t thread = clone(run_task, stack + sizeof stack, flags, task, &running, NULL, &running);
  if (thread < 0) return false;
  while (LOAD_ACQUIRE(running)) syscall(SYS_futex, &running, FUTEX_WAIT, thread, NULL);
  await_thread_gone(thread);
  return task->is_done;
}

void with_own_descriptors(void (*work)(void *), void *argument) {
  if (!self.is_watcher || self.has_own_descriptors) return work(argument);
  await_turn();
  // Before Linux 5.9 the thread starts with a copy of the table, which costs more.
  bool is_done =
      (!lacks_close_range && run_on_new_thread(&(struct task){work, argument, false, false})) ||
      run_on_new_thread(&(struct task){work, argument, true, false});
  STORE_RELEASE(has_brief_thread, false);
  was_last_on_own_thread = is_done;
  if (!is_done) work(argument);  // the process may start no more threads
}

int64_t programs_threads_in(const char *status) {
  int own_threads = (policy.has_watcher != 0) + (self.is_watcher && was_last_on_own_thread);
  return status_field(status, "\nThreads:") - own_threads;
}
