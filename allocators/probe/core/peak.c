// Notices the moment at which RSS is highest, however brief, so that sites can be read as they
// were then. Raising the serial is the whole snapshot: a site saves its level on its next change.
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "probe.h"

// RSS falls only after memory is released, so it is read just before a release, and only if
// this much has been allocated since the last reading.
enum { RISE_WORTH_A_LOOK_BYTES = 1 << 20 };

PER_RECORDING static int64_t sampled_bytes, low_bytes;

void look_for_peak(void) {
  PER_RECORDING static int64_t inherited_high_kib, last_high_kib;
  struct header *header = &shared->header;
  low_bytes = sampled_bytes;
  if (header->phase != RUNNING) return;
  // The kernel's high-water mark is far cheaper to read than /proc, but an exec inherits it.
  struct rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  if (!inherited_high_kib) inherited_high_kib = usage.ru_maxrss;
  if (usage.ru_maxrss > inherited_high_kib && usage.ru_maxrss == last_high_kib) return;
  last_high_kib = usage.ru_maxrss;
  char statm[128], *rest;
  unlock_in_service();
  bool is_read = read_small_file("/proc/self/statm", statm, sizeof statm);
  relock_in_service();
  if (!is_read) return;
  strtoll(statm, &rest, 10);
  int64_t rss =
      strtoll(rest, NULL, 10) * getpagesize() - LOAD(own_mapped_bytes) - tables_resident_bytes();
  // An allocator may keep the peak's pages, and the crumbs added later must not take its place.
  if (rss <= header->peak_rss + header->peak_rss / 128) return;
  header->peak_rss = rss;
  header->peak_iteration = current_iteration();
  header->peak_stage = current_stage();
  header->peak_serial++;
}

void note_sampled_bytes(int64_t change) {
  if (policy.spares_service) return;  // its own threads read no files for us
  if (change < 0 && sampled_bytes - low_bytes >= RISE_WORTH_A_LOOK_BYTES) look_for_peak();
  sampled_bytes += change;
  if (sampled_bytes < low_bytes) low_bytes = sampled_bytes;
}
