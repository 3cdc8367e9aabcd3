// Hazards of locks, threads and forks.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

#include "hazard.h"

namespace {

// While it lives, another thread is nearly always inside the probe, and often has its lock.
class Busy {
 public:
  Busy() : thread(start_thread(spin, this)) {
    while (!__atomic_load_n(&has_begun, __ATOMIC_RELAXED)) usleep(50);
  }
  ~Busy() {
    __atomic_store_n(&is_over, true, __ATOMIC_RELAXED);
    join(thread);
  }

 private:
  static void *spin(void *argument) {
    Busy *self = (Busy *)argument;
    void *page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // Bounded, so that a wait for a core does not cost as much CPU time.
    for (int i = 0; i < 2000 && !__atomic_load_n(&self->is_over, __ATOMIC_RELAXED); i++) {
      take_a_stack();
      page = mremap(page, 4096, 4096, 0);
      __atomic_store_n(&self->has_begun, true, __ATOMIC_RELAXED);
    }
    munmap(page, 4096);
    return nullptr;
  }

  bool has_begun = false, is_over = false;
  pthread_t thread;
};

void await_child(pid_t child) {
  int status;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

}  // namespace

LEAKS(plant)

EXPORTED void allocate_for_ever(unsigned pause_microseconds) {
  for (;; pause_microseconds && usleep(pause_microseconds)) take_a_stack();
}

EXPORTED void leak_that_makes_the_allocator_map() { observed(malloc(300 << 10)); }

// A new thread gets a new arena, and blocks this large get mappings of their own.
EXPORTED void allocator_calls_mmap_while_locked() {
  Busy busy;
  free(observed(malloc(40 << 20)));
  leak_that_makes_the_allocator_map();
}

LEAKS(leak_in_thread_local_destructor)
LEAKS(leak_in_last_key_destructor)

EXPORTED void tls_destructors_allocate() {
  struct Leaky {
    ~Leaky() { leak_in_thread_local_destructor(); }
  };
  static pthread_key_t key;
  // Setting it again earns another turn, long after the probe's own destructors have run.
  auto destroy = [](void *turn) {
    take_a_stack();
    if ((size_t)turn < PTHREAD_DESTRUCTOR_ITERATIONS)
      pthread_setspecific(key, (char *)turn + 1);
    else
      leak_in_last_key_destructor();
  };
  pthread_key_create(&key, destroy);
  join(start_thread(
      [](void *) -> void * {
        thread_local Leaky leaky;
        pthread_setspecific(key, (void *)1);
        return observed(&leaky);
      },
      nullptr));
  pthread_key_delete(key);
}

LEAKS(leak_beside_forks)

EXPORTED void leak_in_child() {
  observed(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  open("/dev/null", O_RDONLY);
}

// The second child is made as sandboxes make theirs, and no fork handler hears of it.
EXPORTED void fork_while_another_thread_allocates() {
  pid_t children[2];
  {
    Busy busy;
    for (pid_t &child : children) {
      child = &child == children ? fork() : (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
      if (child) continue;
      alarm(60);
      leak_in_child();
      _exit(7);
    }
    leak_beside_forks();
  }
  for (pid_t child : children) await_child(child);
}

LEAKS(leak_on_forking_thread)

// The thread that forks has not allocated yet, and the child's threads reuse its parent's stacks.
EXPORTED void tls_crash_after_fork() {
  Busy busy;
  join(start_thread(
      [](void *) -> void * {
        pid_t child = fork();
        if (!child) {
          tls_destructors_allocate();
          _exit(7);
        }
        leak_on_forking_thread();
        await_child(child);
        return nullptr;
      },
      nullptr));
}

LEAKS(leak_while_stderr_is_locked)

// A logger needs the lock of the time zone, under which glibc allocates, and that of stderr.
EXPORTED void logging_inside_hooks() {
  static int round;
  setenv("TZ", round++ % 2 ? "UTC" : "EST5EDT", true);
  tzset();
  flockfile(stderr);
  join(start_thread(
      [](void *) -> void * {
        errno = EDOM;
        leak_while_stderr_is_locked();
        close(open("/dev/null", O_RDONLY));
        REQUIRE(errno == EDOM);
        return nullptr;
      },
      nullptr));
  funlockfile(stderr);
}
