// Keeps the probe from waiting for the loader's list of libraries while the program has it locked.
//
// Before glibc 2.35, and on processors where libgcc walks the stack, taking a stack means a call of
// dl_iterate_phdr. That would hang if the lock's holder is waiting for the calling thread, and in
// the child of a fork at which the lock was held. So the program and the probe take turns, and
// the probe does without a stack when its turn does not come.
#include <link.h>

#include "probe.h"

// Some milliseconds. A program holds the lock for microseconds, unless it is waiting itself.
enum { PROBES_PATIENCE_TURNS = 150, PROGRAMS_PATIENCE_TURNS = 2000 };

// A forked child keeps both counts, as it keeps a lock that another thread held.
static int programs_turns, probes_turns;
static bool was_last_turn_missed;
static __thread int own_turns __attribute__((tls_model("initial-exec")));

// Each side counts itself before it looks at the other, so at least one of them sees the other.
#define ADD_IN_ORDER(place, value) __atomic_fetch_add(&(place), (value), __ATOMIC_SEQ_CST)
#define LOAD_IN_ORDER(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)

bool begin_probes_listing(void) {
  unsigned patience = LOAD(was_last_turn_missed) ? 0 : PROBES_PATIENCE_TURNS;
  for (unsigned turn = 0;; let_others_run(turn++)) {
    ADD_IN_ORDER(probes_turns, 1);
    // The lock is recursive, so a thread that has its turn already need not wait for another.
    bool has_turn = own_turns || !LOAD_IN_ORDER(programs_turns);
    if (!has_turn) ADD_IN_ORDER(probes_turns, -1);
    if (!has_turn && turn < patience) continue;
    own_turns += has_turn;
    STORE(was_last_turn_missed, !has_turn);
    return has_turn;
  }
}

void end_probes_listing(void) {
  own_turns--;
  ADD_IN_ORDER(probes_turns, -1);
}

void begin_programs_listing(void) {
  ADD_IN_ORDER(programs_turns, 1);
  for (unsigned turn = 0; LOAD_IN_ORDER(probes_turns) && turn < PROGRAMS_PATIENCE_TURNS;)
    let_others_run(turn++);
}

void end_programs_listing(void) { ADD_IN_ORDER(programs_turns, -1); }

// dlopen and dlclose take the lock too, while they change the list.
void end_listing_in_child(void) {
  bool may_be_held = LOAD(probes_turns) || _r_debug.r_state != RT_CONSISTENT;
  STORE(probes_turns, 0);
  if (!may_be_held) end_programs_listing();
}

struct listing {
  int (*visit)(struct dl_phdr_info *, size_t, void *);
  void *argument;
};

// Wraps the program's callback, during which this thread surely holds the loader's lock.
static int visit_with_lock(struct dl_phdr_info *module, size_t bytes, void *argument) {
  const struct listing *listing = argument;
  own_turns++;
  int result = listing->visit(module, bytes, listing->argument);
  own_turns--;
  return result;
}

EXPORT int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *argument) {
  if (own_turns) return NEXT(dl_iterate_phdr)(visit, argument);
  begin_programs_listing();
  int result = NEXT(dl_iterate_phdr)(visit_with_lock, &(struct listing){visit, argument});
  end_programs_listing();
  return result;
}
