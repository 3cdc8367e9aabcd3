// The model of mappings: what each page of a thread's own stretch of addresses holds, and a
// mapping that the kernel places, whose addresses go from thread to thread.
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "model.h"

enum { PAGES = 48, LONGEST_PAGES = 12, FILLING_PAGES = 70000 };
enum Page : uint16_t { UNCOUNTED, ANONYMOUS = CLASS_ANONYMOUS_MAPPING, OF_FILE };

static const size_t page_bytes = getpagesize();
static char *stretches, *filling;
static Page pages[MOST_THREADS][PAGES];
static struct {
  char *start;
  size_t bytes;
} roaming[MOST_THREADS];
static int file;
static size_t beyond_bytes;  // there are this many addresses, but not above any that is in use

// The kernel hands addresses out from either end of a gap, so the middle of a wide one stays free.
void start_mappings() {
  size_t gap_bytes = size_t{32} << 30;
  auto gap = (char *)mmap(nullptr, gap_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(gap != MAP_FAILED && munmap(gap, gap_bytes) == 0);
  stretches = gap + gap_bytes / 2;
  beyond_bytes = (size_t{2} << (63 - __builtin_clzl((uintptr_t)gap))) - page_bytes;
  // A processor with wider addresses than the kernel hands out unasked has room for that many.
  char *high = (char *)syscall(SYS_mmap, 2 * beyond_bytes, page_bytes, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if ((uintptr_t)high > beyond_bytes) beyond_bytes = PTRDIFF_MAX;
  CHECK((file = memfd_create("mapped", 0)) >= 0);
}

static size_t some_bytes_of(Random &random, size_t count) {
  return count * page_bytes - (random.below(2) ? 0 : random.below(page_bytes));
}

static void paint(Page *first, size_t count, Page page) {
  while (count--) first[count] = page;
}

static bool call_roaming(Random &random, unsigned thread) {
  auto &[start, bytes] = roaming[thread];
  size_t new_bytes = (1 + random.below(LONGEST_PAGES)) * page_bytes;
  if (!start) {
    start = (char *)HOOK(mmap)(nullptr, new_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  } else if (random.below(2)) {
    start = (char *)HOOK(mremap)(start, bytes, new_bytes, MREMAP_MAYMOVE);
  } else {
    CHECK(HOOK(munmap)(start, bytes) == 0);
    start = nullptr, new_bytes = 0;
  }
  CHECK(start != MAP_FAILED);
  bytes = new_bytes;
  return true;
}

static bool call_wrongly(Random &random, char *start) {
  size_t huge_bytes = SIZE_MAX - random.below(2 * page_bytes);
  switch (random.below(6)) {
    case 0: return HOOK(munmap)(start + 1, page_bytes) == 0;
    case 1: return HOOK(munmap)(start, 0) == 0;
    case 2: return HOOK(munmap)(start, huge_bytes) == 0;
    case 3: return HOOK(munmap)(start, beyond_bytes) == 0;
    case 4: return HOOK(mremap)(start, page_bytes, huge_bytes, 0) != MAP_FAILED;
    default:
      return HOOK(mmap)(start, page_bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) != MAP_FAILED;
  }
}

static bool map_over(Random &random, Page *first, char *start, size_t count) {
  Page page = random.below(3) ? ANONYMOUS : OF_FILE;
  int flags = MAP_FIXED | (page == ANONYMOUS ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  int protection = random.below(8) ? PROT_READ : PROT_NONE;
  CHECK(HOOK(mmap)(start, some_bytes_of(random, count), protection, flags,
                   page == ANONYMOUS ? -1 : file, 0) == start);
  paint(first, count, protection == PROT_NONE ? UNCOUNTED : page);
  return true;
}

static bool resize_in_place(Random &random, Page *first, char *start, size_t count) {
  size_t new_count = 1 + random.below(LONGEST_PAGES);
  if (HOOK(mremap)(start, some_bytes_of(random, count), some_bytes_of(random, new_count), 0) ==
      MAP_FAILED)
    return false;
  if (new_count < count) paint(first + new_count, count - new_count, UNCOUNTED);
  if (new_count > count) paint(first + count, new_count - count, *first);
  return true;
}

// A move, a move that leaves the old range mapped, or a second view of shared memory.
static bool move(Random &random, Page *first, char *start, Page *to_first, char *to) {
  size_t new_count = 1 + random.below(LONGEST_PAGES), old_count = 1;
  int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
  if (to <= start && start < to + new_count * page_bytes)
    to_first = first + 1, to = start + page_bytes;
  if (*first == ANONYMOUS && !random.below(3)) flags |= MREMAP_DONTUNMAP, new_count = 1;
  if (*first == OF_FILE && !random.below(3)) old_count = 0;
  // Some kernels unmap the target before they find that they must refuse.
  if (*first == UNCOUNTED) return HOOK(mremap)(start, page_bytes, 0, flags, to) != MAP_FAILED;
  if (HOOK(mremap)(start, old_count * page_bytes, new_count * page_bytes, flags, to) == MAP_FAILED)
    return false;
  paint(to_first, new_count, *first);
  if (!(flags & MREMAP_DONTUNMAP)) paint(first, old_count, UNCOUNTED);
  return true;
}

static bool call(Random &random, unsigned thread) {
  size_t at = random.below(PAGES - LONGEST_PAGES), to = random.below(PAGES - LONGEST_PAGES);
  size_t count = 1 + random.below(LONGEST_PAGES);
  char *own = stretches + thread * PAGES * page_bytes, *start = own + at * page_bytes;
  Page *first = pages[thread] + at;
  switch (random.below(9)) {
    case 0:
    case 1: return call_roaming(random, thread);
    case 2: CHECK(!call_wrongly(random, start)); return false;
    case 3: return resize_in_place(random, first, start, count);
    case 4: return move(random, first, start, pages[thread] + to, own + to * page_bytes);
    case 5:
      paint(first, count, UNCOUNTED);
      CHECK(HOOK(munmap)(start, some_bytes_of(random, count)) == 0);
      return true;
    default: return map_over(random, first, start, count);
  }
}

bool call_mappings(Random &random, unsigned thread) {
  errno = UNTOUCHED_ERRNO;
  bool has_succeeded = call(random, thread);
  CHECK(has_succeeded == (errno == UNTOUCHED_ERRNO));
  return has_succeeded;
}

// From two lines in turn, so that the kernel joins them and the probe would rather not.
void fill_mappings() {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  for (filling = stretches; filling > stretches - FILLING_PAGES * page_bytes;) {
    CHECK(HOOK(mmap)(filling -= page_bytes, page_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED);
    CHECK(HOOK(mmap)(filling -= page_bytes, page_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED);
  }
}

void release_mappings() {
  char *start = filling ?: stretches;
  CHECK(HOOK(munmap)(start, stretches - start + MOST_THREADS * PAGES * page_bytes) == 0);
  for (auto &each : roaming) CHECK(!each.start || HOOK(munmap)(each.start, each.bytes) == 0);
  memset(pages, 0, sizeof pages);
  memset(roaming, 0, sizeof roaming);
  filling = nullptr;
}

void check_mappings(const shared &tables) {
  static Page sampled[MOST_THREADS * PAGES];
  memset(sampled, 0, sizeof sampled);
  count in_samples[2] = {};
  for (int64_t i = 1; i < tables.header.samples_used; i++) {
    const sample &each = tables.samples[i];
    if (!each.address || (each.size_class != ANONYMOUS && each.size_class != OF_FILE)) continue;
    in_samples[each.size_class - ANONYMOUS].blocks++;
    in_samples[each.size_class - ANONYMOUS].bytes += each.bytes;
    for (size_t offset = 0; offset < each.bytes; offset += page_bytes) {
      size_t page = (each.address + offset - (uintptr_t)stretches) / page_bytes;
      if (page >= MOST_THREADS * PAGES) continue;
      CHECK(sampled[page] == UNCOUNTED);
      sampled[page] = (Page)each.size_class;
    }
  }
  CHECK(!memcmp(sampled, pages, sizeof pages));
  CHECK(!memcmp(in_samples, tables.totals + ANONYMOUS, sizeof in_samples));
  int64_t bytes[2] = {filling ? stretches - filling : 0, 0};
  for (Page page : sampled)
    if (page != UNCOUNTED) bytes[page - ANONYMOUS] += page_bytes;
  for (auto &each : roaming) bytes[0] += each.bytes;
  CHECK(bytes[0] == in_samples[0].bytes && bytes[1] == in_samples[1].bytes);
}
