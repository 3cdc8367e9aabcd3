// Hazards of the dynamic loader. The plugins lie in the folder that HAZARD_FOLDER names.
#include <dlfcn.h>
#include <link.h>
#include <semaphore.h>
#include <sys/eventfd.h>

#include "hazard.h"

namespace {

void *load(const char *name, int copy = 0) {
  char path[4096];
  snprintf(path, sizeof path, "%s/lib%s-%d.so", getenv("HAZARD_FOLDER"), name, copy);
  void *library = dlopen(path, RTLD_NOW);
  REQUIRE(library);
  return library;
}

void call(void *library, const char *name) { ((void (*)())dlsym(library, name))(); }

sem_t arrived, may_go_on;

void start_semaphores() { sem_init(&arrived, 0, 0), sem_init(&may_go_on, 0, 0); }

}  // namespace

EXPORTED void dlopen_races_tracing() {
  pthread_t loader = start_thread(
      [](void *) -> void * {
        for (int i = 0; i < 3; i++) dlclose(load("second"));
        return nullptr;
      },
      nullptr);
  for (int i = 0; i < 200; i++) take_a_stack();
  join(loader);
  // A look-up inside a hook would also wipe the program's error.
  REQUIRE(!dlopen("/no/such/library.so", RTLD_NOW));
  close(eventfd(0, 0));
  REQUIRE(dlerror());
}

// The second takes the addresses of the first.
EXPORTED void library_already_unloaded() {
  void *library = load("first");
  call(library, "leak_in_first_plugin");
  dlclose(library);
  library = load("second");
  call(library, "leak_in_second_plugin");
  dlclose(library);
}

LEAKS(leak_while_libraries_are_listed)

// One thread holds the loader's list and waits for another, which allocates.
EXPORTED void loader_and_allocator_locks_invert() {
  dlclose(load("first"));  // so that no return address is known any more
  start_semaphores();
  pthread_t lister = start_thread(
      [](void *) -> void * {
        dl_iterate_phdr(
            [](dl_phdr_info *, size_t, void *) {
              take_a_stack();
              sem_post(&arrived);
              sem_wait(&may_go_on);
              return 1;
            },
            nullptr);
        return nullptr;
      },
      nullptr);
  sem_wait(&arrived);
  leak_while_libraries_are_listed();
  sem_post(&may_go_on);
  join(lister);
}

LEAKS(leak_after_thread_data_grew)

// A thread's table of thread-local blocks has 14 spare entries. Beyond those it is reallocated,
// and is in no fit state to be used until that call has returned.
EXPORTED void dynamic_tls_allocates() {
  static void *libraries[20];
  static void (*touch)();
  alignas(4096) static char stack[1 << 20];  // a cached one would come with a table that has grown
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, stack, sizeof stack);
  start_semaphores();
  auto use_them = [](void *) -> void * {
    take_a_stack();
    sem_post(&arrived);
    sem_wait(&may_go_on);
    touch();
    leak_after_thread_data_grew();
    return nullptr;
  };
  pthread_t thread;
  REQUIRE(pthread_create(&thread, &attributes, use_them, nullptr) == 0);
  sem_wait(&arrived);
  int copy = 0;
  for (void *&library : libraries) library = load("first", copy++);
  touch = (void (*)())dlsym(libraries[copy - 1], "touch_thread_data");
  sem_post(&may_go_on);
  join(thread);
  for (void *library : libraries) dlclose(library);
}
