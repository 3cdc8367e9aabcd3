// Asks the allocator how much memory it holds, in use or not.
#include <dlfcn.h>

#include "probe.h"

// Asking can take seconds on a fragmented heap, so it may take this share of the time.
enum { COST_RATIO = 1000, UNKNOWN = -1 };

// This is struct mallinfo2, as glibc 2.33 declares it.
struct heap_totals {
  size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};

static struct heap_totals (*ask_glibc)(void);
static int (*ask_jemalloc)(const char *, void *, size_t *, void *, size_t);
static int (*ask_tcmalloc)(const char *, size_t *);

void start_held_bytes(void) {
  if (real.is_overridden) return;
  if (real.is_glibc) {
    ask_glibc = next_function("mallinfo2");
  } else {
    ask_jemalloc = next_function("mallctl");
    ask_tcmalloc = next_function("MallocExtension_GetNumericProperty");
  }
}

// Release builds of mimalloc keep no figure that can be trusted.
static int64_t ask_allocator(void) {
  size_t bytes = 1, size = sizeof bytes;
  if (ask_glibc && policy.spares_service) return UNKNOWN;  // it locks each arena, and walks it
  if (ask_glibc) {
    struct heap_totals totals = ask_glibc();
    return (int64_t)(totals.arena + totals.hblkhd);
  }
  if (ask_jemalloc) {
    // Its statistics are a snapshot, which writing the epoch refreshes.
    ask_jemalloc("epoch", NULL, NULL, &bytes, size);
    return ask_jemalloc("stats.resident", &bytes, &size, NULL, 0) ? UNKNOWN : (int64_t)bytes;
  }
  bool is_known = ask_tcmalloc && ask_tcmalloc("generic.total_physical_bytes", &bytes) & 0xff;
  return is_known ? (int64_t)bytes : UNKNOWN;
}

// Returns a recent figure. Call it without the tables' lock, since the allocator takes its own.
int64_t allocator_held_bytes(bool is_forced) {
  PER_PROCESS static int64_t due_ns, held_bytes;
  int64_t began_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
  if (is_forced || began_ns >= LOAD(due_ns)) {
    int64_t own_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    STORE(held_bytes, ask_allocator());
    STORE(due_ns, began_ns + (clock_ns(CLOCK_THREAD_CPUTIME_ID) - own_ns) * COST_RATIO);
  }
  return LOAD(held_bytes);
}
