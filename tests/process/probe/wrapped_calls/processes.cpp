#include <dlfcn.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "calls.h"

static int gate[2];

static void *echo(void *argument) { return argument; }

static void *leave_early(void *argument) { pthread_exit(argument); }

static void *read_gate(void *) {
  char byte;
  return (void *)read(gate[0], &byte, 1);
}

// The cancellation is already pending, so the thread ends at its first cancellation point.
template <void (*call)()>
static void *cancel_before(void *) {
  pthread_cancel(pthread_self());
  call();
  return nullptr;
}

static void open_a_file() { open("file", O_RDONLY); }
static void wait_for_a_child() { waitpid(-1, nullptr, 0); }
static void change_group() { (void)!setgid(getgid()); }
static void allocate_much() { free(malloc(1 << 20)); }

static void run_thread(void *(*routine)(void *)) {
  pthread_t thread;
  void *result;
  SHOW(pthread_create(&thread, nullptr, routine, (void *)7));
  SHOW(pthread_join(thread, &result));
  SHOW((intptr_t)result);
}

void call_thread_functions() {
  for (auto routine :
       {echo, leave_early, cancel_before<open_a_file>, cancel_before<wait_for_a_child>,
        cancel_before<change_group>, cancel_before<allocate_much>})
    run_thread(routine);
  pthread_t thread;
  void *result;
  timespec past = {1, 0}, future = {time(nullptr) + 1000, 0};
  SHOW(pipe(gate));
  SHOW(pthread_join(pthread_self(), nullptr));
  SHOW(pthread_create(&thread, nullptr, read_gate, nullptr));
  SHOW(pthread_tryjoin_np(thread, &result));
  SHOW(pthread_timedjoin_np(thread, &result, &past));
  SHOW(write(gate[1], "x", 1));
  SHOW(pthread_timedjoin_np(thread, &result, &future));
  SHOW((intptr_t)result);
  SHOW(pthread_create(&thread, nullptr, read_gate, nullptr));
  SHOW(pthread_detach(thread));
  SHOW(pthread_detach(thread));
  SHOW(pthread_join(thread, nullptr));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
  SHOW(pthread_create(&thread, &attributes, echo, nullptr));
  pthread_attr_setstacksize(&attributes, SIZE_MAX / 4);
  SHOW(pthread_create(&thread, &attributes, echo, nullptr));
}

// Another thread holds the loader's list for as long as `work` takes.
static void beside_a_listing(void (*work)()) {
  static sem_t is_listing, may_go_on;
  sem_init(&is_listing, 0, 0), sem_init(&may_go_on, 0, 0);
  dlclose(dlopen("libutil.so.1", RTLD_NOW));  // the probe must then look up each address anew
  std::thread lister([] {
    SHOW(dl_iterate_phdr(
        [](dl_phdr_info *, size_t, void *) {
          allocate_much();
          return sem_post(&is_listing), sem_wait(&may_go_on), 7;
        },
        nullptr));
  });
  sem_wait(&is_listing);
  work();
  sem_post(&may_go_on);
  lister.join();
}

static void allocate_in_a_child() {
  int status;
  pid_t child = fork();
  if (!child) alarm(10), allocate_much(), _exit(0);
  waitpid(child, &status, 0);
  SHOW(status);
}

void call_loader_functions() {
  SHOW(dlclose(dlopen("libutil.so.1", RTLD_NOW)));
  SHOW(dlerror() == nullptr);
  SHOW(dl_iterate_phdr([](dl_phdr_info *, size_t, void *) { return 0; }, nullptr));
  beside_a_listing(allocate_much);
  beside_a_listing(allocate_in_a_child);
}

static pid_t child;

static std::string which(pid_t pid) { return pid == child ? "the child" : std::to_string(pid); }

static void start_child(int signal_number) {
  if ((child = fork())) return;
  if (signal_number) raise(signal_number);
  _exit(259);
}

#define WAITED(signal_number, call)               \
  ({                                              \
    int status = -7;                              \
    start_child(signal_number);                   \
    SHOW_AS(which, call), SHOW(status);           \
    SHOW_AS(which, call); /* now there is none */ \
  })

static void wait_for_children(int ending) {
  rusage usage;
  siginfo_t info = {};
  WAITED(ending, wait(&status));
  WAITED(ending, wait(nullptr));
  WAITED(ending, waitpid(child, &status, 0));
  WAITED(ending, waitpid(child, opaque((int *)8), 0));
  WAITED(ending, wait3(&status, 0, &usage));
  WAITED(ending, wait4(child, nullptr, 0, nullptr));
  WAITED(ending, waitid(P_PID, child, &info, WEXITED));
  WAITED(ending, waitid(P_ALL, 0, nullptr, WEXITED));
  SHOW(waitpid(-1, nullptr, 1 << 20));
  SHOW(waitid(P_ALL, 0, &info, 0));
}

// As root most of these succeed, and as another user they fail.
static void change_identity() {
  gid_t group = getgid();
  SHOW(unshare(0));
  SHOW(unshare(-1));
  SHOW(unshare(CLONE_THREAD));  // which only a process with one thread may do
  SHOW(setns(-1, 0));
  SHOW(setns(STDERR_FILENO, 0));
  SHOW(setgroups(1, &group));
  SHOW(setgroups(opaque(1 << 20), &group));
  SHOW(initgroups("nobody", group));
  SHOW(setgid(-1));
  SHOW(setuid(-1));
  SHOW(setregid(-1, -1));
  SHOW(setreuid(-1, -1));
  SHOW(setresgid(1, 2, 3));
  SHOW(setgid(1));
  SHOW(setresuid(1, 1, 1));
  SHOW(setuid(0));
  SHOW(geteuid());
}

// On one core, the new thread runs until it blocks. Only root may give it such a priority.
static void start_an_urgent_thread() {
  cpu_set_t one_core;
  CPU_ZERO(&one_core);
  CPU_SET(sched_getcpu(), &one_core);
  sched_setaffinity(0, sizeof one_core, &one_core);
  sched_param low = {1}, high = {2};
  SHOW(sched_setscheduler(0, SCHED_FIFO, &low));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
  pthread_attr_setschedpolicy(&attributes, SCHED_FIFO);
  pthread_attr_setschedparam(&attributes, &high);
  pthread_t thread;
  if (!SHOW(pthread_create(&thread, &attributes, echo, nullptr))) pthread_join(thread, nullptr);
}

void call_process_functions() {
  for (int ending : {0, SIGKILL}) wait_for_children(ending);
  for (auto in_a_child : {change_identity, start_an_urgent_thread}) {
    if (!(child = fork())) alarm(30), in_a_child(), _exit(0);
    int status;
    waitpid(child, &status, 0);
    SHOW(status);
  }
}
