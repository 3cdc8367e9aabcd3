// Closes a window: sums the counters, journals them, and plans the next window's sampling.
#include <errno.h>
#include <string.h>

#include "probe.h"

// Asking the kernel which pages are resident may take this share of the time, and no more.
// A JVM gets more, since its heap is most of RSS and swings from one window to the next.
enum { RESIDENCY_COST_RATIO = 500, JVM_RESIDENCY_COST_RATIO = 10, KIB = 1024 };

enum { WAITING_DISCOUNT = 10 };

PER_PROCESS bool tracing_densely;
uint16_t window_serial;

void sum_slots(struct count *totals) {
  for (int64_t slot = 0; slot < LOAD(shared->header.slots_used); slot++)
    for (unsigned size_class = 0; size_class < 2 * HEAP_CLASSES; size_class++) {
      totals[size_class].blocks += LOAD(shared->slots[slot][size_class].blocks);
      totals[size_class].bytes += LOAD(shared->slots[slot][size_class].bytes);
    }
}

static void read_status(struct checkpoint *checkpoint) {
  static char status[8192];
  unlock_in_service();
  read_small_file("/proc/self/status", status, sizeof status);
  checkpoint->rss_anonymous = KIB * status_field(status, "\nRssAnon:") - LOAD(own_mapped_bytes);
  checkpoint->rss_files = KIB * status_field(status, "\nRssFile:");
  checkpoint->rss_shared = KIB * status_field(status, "\nRssShmem:") - tables_resident_bytes();
  checkpoint->rss_high =
      KIB * status_field(status, "\nVmHWM:") - LOAD(own_mapped_bytes) - tables_resident_bytes();
  checkpoint->totals[CLASS_THREAD].blocks = programs_threads_in(status);
  checkpoint->totals[CLASS_DESCRIPTOR].blocks = count_descriptors();
  relock_in_service();
}

static void read_residency(struct checkpoint *checkpoint, bool final) {
  PER_RECORDING static int64_t due_ns, mappings, stacks;
  PER_RECORDING static struct jvm_sizes jvms_share;
  if (final || checkpoint->time_ns >= due_ns) {
    int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    mappings = resident_mapping_bytes(&jvms_share);
    stacks = resident_stack_bytes();
    int64_t ratio =
        has_jvm() && !policy.is_monitored ? JVM_RESIDENCY_COST_RATIO : RESIDENCY_COST_RATIO;
    due_ns = checkpoint->time_ns + (clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns) * ratio;
  }
  checkpoint->mappings_resident = mappings;
  checkpoint->stacks_resident = stacks;
  checkpoint->jvm = jvms_share;
  describe_jvm(&checkpoint->jvm);
}

// Fills in and journals `checkpoint`, which still holds the previous one. The lock must be held.
static void record(struct checkpoint *checkpoint, int64_t held_bytes, bool final) {
  int64_t previous_ns = checkpoint->time_ns, previous_cpu_ns = checkpoint->cpu_ns;
  *checkpoint =
      (struct checkpoint){.iteration = LOAD(shared->header.started),
                          .time_ns = clock_ns(CLOCK_MONOTONIC),
                          .cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID),
                          .allocator_held = held_bytes,
                          .allocations = checkpoint->allocations + count_window_allocations(),
                          .routed_requests = LOAD(shared->header.routed_requests),
                          .dense = tracing_densely,
                          .ends_pause = shared->header.phase != RUNNING};
  collect_stage_times(checkpoint->stage_ns);
  sum_slots(checkpoint->totals);
  checkpoint->pymalloc_bytes = count_pymalloc(checkpoint->totals + CLASS_PYTHON_SMALL);
  count_mappings(checkpoint);
  count_pools(checkpoint);
  read_status(checkpoint);
  checkpoint->totals[CLASS_SHM] = measure_shm(final || checkpoint->ends_pause);
  read_residency(checkpoint, final || checkpoint->ends_pause);
  note_heap_level(checkpoint);
  note_growth(checkpoint);
  forget_closed_descriptors();
  look_for_peak();
  journal_site_levels();
  start_window_of_samples();
  begin_record(RECORD_CHECKPOINT, sizeof *checkpoint);
  journal_bytes(checkpoint, sizeof *checkpoint);
  flush_journal();
  memcpy(shared->totals, checkpoint->totals, sizeof checkpoint->totals);
  if (!previous_ns) shared->header.released_bytes = shared->header.released_large_bytes = 0;
  window_serial++;
  // Time spent waiting, for a core or for input, earns little budget. With none, a service that
  // mostly waits would have too few stacks to catch a rare loss.
  int64_t window_ns = previous_ns ? checkpoint->time_ns - previous_ns : 0;
  int64_t cpu_ns = checkpoint->cpu_ns - previous_cpu_ns;
  if (cpu_ns < window_ns)
    window_ns = cpu_ns > window_ns / WAITING_DISCOUNT ? cpu_ns : window_ns / WAITING_DISCOUNT;
  if (checkpoint->ends_pause) window_ns = 0;
  if (!final) tracing_densely = plan_next_window(checkpoint, window_ns);
  STORE_RELEASE(shared->header.phase, final ? MEASURED : RUNNING);
}

enum occasion { WINDOW, FINAL, RESUMPTION };

static void take_checkpoint(enum occasion occasion) {
  PER_RECORDING static struct checkpoint checkpoint;
  struct header *header = &shared->header;
  if (!observing() || !share_tables()) return;
  int saved_errno = errno;
  enter_probe();
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  if (occasion == FINAL) stop_sampling();
  int64_t held_bytes = allocator_held_bytes(occasion != WINDOW);
  lock_tables();
  bool resumes = occasion == RESUMPTION && !LOAD(header->is_exiting);
  if (resumes) {
    rewind_iterations(checkpoint.iteration);
    resume_sampling();
  }
  if (resumes || header->phase == RUNNING) record(&checkpoint, held_bytes, occasion == FINAL);
  unlock_tables();
  if (occasion == WINDOW && !policy.spares_service) note_pause(began_ns);
  // Without the GIL this races with Python's allocations, which only blurs one countdown.
  restart_small_countdowns();
  leave_probe();
  errno = saved_errno;
}

// Takes a checkpoint. After a final one no stack is taken, but releases are still followed.
EXPORT void leakhunt_checkpoint(int final) { take_checkpoint(final ? FINAL : WINDOW); }

// Takes the measurement up again after a final checkpoint, as the order RESUME asks.
EXPORT void leakhunt_resume(void) {
  STORE(shared->header.order, CARRY_ON);
  take_checkpoint(RESUMPTION);
}
