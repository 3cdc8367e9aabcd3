// Starts the probe in a process that is already running, and takes it out again.
//
// The supervisor has the process load this library, and later makes one of its threads call
// `leakhunt_attach`. That only starts the watcher, which does all the rest. The library is never
// unloaded, since a thread may be inside a hook, or may have kept a hook's address.
#include <dlfcn.h>
#include <string.h>

#include "probe.h"

// The supervisor gives its copy this name.
#define INJECTED_NAME "/libleakhunt-attached.so"

enum attachment leakhunt_attachment;

static bool is_prepared;

__attribute__((constructor(102))) static void notice_injection(void) {
  Dl_info own;
  is_injected = dladdr(notice_injection, &own) && strstr(own.dli_fname, INJECTED_NAME);
  if (is_injected) STORE_RELEASE(leakhunt_attachment, DETACHED);
}

EXPORT void leakhunt_attach(const char *spool) {
  enum attachment detached = DETACHED;
  if (!__atomic_compare_exchange_n(&leakhunt_attachment, &detached, ATTACHED, false,
                                   __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
    return;
  *stpncpy(spool_folder, spool, sizeof spool_folder - 1) = 0;
  is_prepared = false;
  if (!start_watcher()) STORE_RELEASE(leakhunt_attachment, DETACHED);
}

static void map_board_privately(void *result) { *(bool *)result = map_board(false); }

bool prepare_service(void) {
  if (!is_injected || is_prepared) return true;
  char agent_path[sizeof spool_folder + 64];
  snprintf(agent_path, sizeof agent_path, "%s/leakhunt/_internal/agent/boot.py", spool_folder);
  enter_probe();
  start_probe();
  with_own_descriptors(map_board_privately, &is_prepared);
  if (is_prepared) {
    policy = board->for_others;
    prepare_process(agent_path);
    is_prepared = discard_recording();
  }
  leave_probe();
  if (!is_prepared) STORE_RELEASE(leakhunt_attachment, DETACHED);
  return is_prepared;
}

void enter_process(void) {
  enter_probe();
  adopt_live_python();
  if (is_python_adopted()) while_python_lives(hook_python_heap, true);
  set_pool_hooks(true);
  redirect_imports();
  leave_probe();
}

void leave_process(void) {
  stop_recording();
  enter_probe();
  restore_imports();
  set_pool_hooks(false);
  if (is_python_adopted()) while_python_lives(hook_python_heap, false);
  discard_recording();
  leave_jvm();
  remove_labels();
  policy.follows_children = false;
  leave_probe();
  STORE_RELEASE(leakhunt_attachment, DETACHED);
}
