// mmap, munmap and mremap. Every mapping that the program makes is a sample, kept in address
// order because one munmap can trim, split or span any number of them.
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

enum {
  MAPPING_CAPACITY = 1 << 16,
  // Beyond this many, neighbours from one site and window are joined, as the kernel joins them.
  JOINED_FROM = 4096,
};

// A JVM commits its heap, metaspace and code cache piece by piece. They are measured apart.
enum { PROGRAMS, JVMS_DATA, JVMS_CODE, JVMS_SHARED };

static uint32_t *order;  // by descending address, as the kernel hands them out
PER_PROCESS static size_t mapping_count;
PER_PROCESS static struct count live[2];  // anonymous, of files

void start_mappings(void) { order = reserve_table(MAPPING_CAPACITY * sizeof *order); }

static struct sample *mapping_at(size_t position) { return &shared->samples[order[position]]; }

static size_t first_starting_below(uintptr_t address) {
  size_t low = 0, high = mapping_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (mapping_at(middle)->address >= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void tally(const struct sample *mapping, int64_t sign) {
  if (mapping->flags != PROGRAMS) return;
  struct count *count = &live[mapping->size_class - CLASS_ANONYMOUS_MAPPING];
  count->blocks += sign;
  count->bytes += sign * (int64_t)mapping->bytes;
}

static struct sample remove_at(size_t position) {
  struct sample mapping = *mapping_at(position);
  tally(&mapping, -1);
  release_sample(order[position]);
  memmove(order + position, order + position + 1, (--mapping_count - position) * sizeof *order);
  return mapping;
}

static void insert(struct sample mapping) {
  size_t position = first_starting_below(mapping.address);
  if (mapping_count >= JOINED_FROM && position) {
    const struct sample *above = mapping_at(position - 1);
    if (above->address == mapping.address + mapping.bytes && above->site == mapping.site &&
        above->window == mapping.window && above->size_class == mapping.size_class &&
        above->flags == mapping.flags)
      mapping.bytes += remove_at(--position).bytes;
  }
  if (mapping_count == MAPPING_CAPACITY) mapping.site = NO_SITE;
  uint32_t index = store_sample(&mapping);
  if (!index) return;
  tally(&mapping, 1);
  memmove(order + position + 1, order + position, (mapping_count++ - position) * sizeof *order);
  order[position] = index;
}

// Returns the class of what was there, or 0.
static unsigned remove_range(uintptr_t start, size_t bytes) {
  uintptr_t end = start + bytes;
  unsigned size_class = 0;
  for (;;) {
    size_t position = first_starting_below(end);
    if (position == mapping_count) return size_class;
    uintptr_t old_end = mapping_at(position)->address + mapping_at(position)->bytes;
    if (old_end <= start) return size_class;
    struct sample old = remove_at(position), part = old;
    note_death(&old);
    size_class = old.size_class;
    if (old_end > end) {
      part.address = end;
      part.bytes = old_end - end;
      insert(part);
    }
    if (old.address < start) {
      old.bytes = start - old.address;
      insert(old);
    }
  }
}

static size_t whole_pages(size_t bytes) {
  size_t page_mask = (size_t)getpagesize() - 1;
  return (bytes + page_mask) & ~page_mask;
}

// The allocator's own mappings hold the blocks that are already counted.
static bool is_programs(void *caller) { return !is_within(real.code, caller) && observing(); }

static uint16_t owner_of(void *caller, int protection, int flags) {
  if (!is_within(libjvm, caller)) return PROGRAMS;
  return protection & PROT_EXEC ? JVMS_CODE : flags & MAP_SHARED ? JVMS_SHARED : JVMS_DATA;
}

static void record_mapping(void *start, size_t bytes, unsigned size_class, uint16_t owner) {
  int saved_errno = errno;
  enter_probe();
  uint32_t site = NO_SITE;
  if (size_class)
    site = lock_and_find_site(DOMAIN_MAPPING);
  else
    lock_tables();
  remove_range((uintptr_t)start, whole_pages(bytes));  // MAP_FIXED replaces what was there
  struct sample mapping = describe_sample(site, (uintptr_t)start, whole_pages(bytes), size_class);
  mapping.flags = owner;
  if (size_class) insert(mapping);
  unlock_tables();
  leave_probe();
  errno = saved_errno;
}

static void *map(void *caller, void *hint, size_t bytes, int protection, int flags, int file,
                 off_t offset) {
  void *start = (void *)syscall(SYS_mmap, hint, bytes, protection, flags, file, offset);
  if (start == MAP_FAILED || !is_programs(caller)) return start;
  unsigned size_class = flags & MAP_ANONYMOUS ? CLASS_ANONYMOUS_MAPPING : CLASS_FILE_MAPPING;
  // A bare reservation costs no memory. What is later committed inside it shows in RSS.
  record_mapping(start, bytes, protection == PROT_NONE ? 0 : size_class,
                 owner_of(caller, protection, flags));
  return start;
}

EXPORT void *mmap(void *hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  return map(__builtin_return_address(0), hint, bytes, protection, flags, file, offset);
}

EXPORT void *mmap64(void *hint, size_t bytes, int protection, int flags, int file, off64_t offset) {
  return map(__builtin_return_address(0), hint, bytes, protection, flags, file, offset);
}

// The range is forgotten first, while no other thread can be given its addresses. The kernel
// refuses only ranges that are misaligned or out of bounds, and those are left alone.
EXPORT int munmap(void *start, size_t bytes) {
  bool valid = (uintptr_t)start % (size_t)getpagesize() == 0 && bytes && bytes < 1ull << 47;
  if (valid && is_programs(__builtin_return_address(0))) record_mapping(start, bytes, 0, PROGRAMS);
  return (int)syscall(SYS_munmap, start, bytes);
}

EXPORT void *mremap(void *start, size_t old_bytes, size_t new_bytes, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  void *target = flags & MREMAP_FIXED ? va_arg(arguments, void *) : NULL;
  va_end(arguments);
  if (!is_programs(__builtin_return_address(0)))
    return (void *)syscall(SYS_mremap, start, old_bytes, new_bytes, flags, target);
  // This can fail in many ways, so the lock is held across it and the table changes afterwards.
  int saved_errno = errno;
  enter_probe();
  uint32_t site = lock_and_find_site(DOMAIN_MAPPING);
  void *moved = (void *)syscall(SYS_mremap, start, old_bytes, new_bytes, flags, target);
  if (moved == MAP_FAILED) {
    saved_errno = errno;
  } else {
    unsigned size_class = remove_range((uintptr_t)start, whole_pages(old_bytes));
    remove_range((uintptr_t)moved, whole_pages(new_bytes));
    if (size_class)
      insert(describe_sample(site, (uintptr_t)moved, whole_pages(new_bytes), size_class));
  }
  unlock_tables();
  leave_probe();
  errno = saved_errno;
  return moved;
}

void count_mappings(struct count *totals) {
  memcpy(totals + CLASS_ANONYMOUS_MAPPING, live, sizeof live);
}

int64_t resident_mapping_bytes(struct jvm_sizes *jvms_share) {
  int64_t bytes[JVMS_SHARED + 1] = {0};
  for (size_t position = 0; position < mapping_count; position++) {
    const struct sample *mapping = mapping_at(position);
    if (mapping->size_class == CLASS_ANONYMOUS_MAPPING || mapping->flags == JVMS_SHARED)
      bytes[mapping->flags] += resident_bytes(mapping->address, mapping->bytes);
  }
  jvms_share->data_resident = bytes[JVMS_DATA];
  jvms_share->code_resident = bytes[JVMS_CODE];
  jvms_share->shared_resident = bytes[JVMS_SHARED];
  return bytes[PROGRAMS] + bytes[JVMS_DATA] + bytes[JVMS_CODE];
}
