// mmap, munmap and mremap. Every mapping that the program makes is a sample, kept in address
// order because one munmap can trim, split or span any number of them.
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4  // before glibc 2.32
#endif

enum {
  MAPPING_CAPACITY = 1 << 16,
  // Beyond this many, neighbours from one site and window are joined, as the kernel joins them.
  JOINED_FROM = 4096,
};

// A JVM commits its heap, metaspace and code cache piece by piece. They are measured apart.
// The last stands for no owner: the range is being given back.
enum { PROGRAMS, JVMS_DATA, JVMS_CODE, JVMS_SHARED, UNMAPPED };

static uint32_t *order;  // by descending address, as the kernel hands them out
PER_RECORDING static size_t mapping_count;
PER_RECORDING static struct count live[2];  // anonymous, of files
PER_RECORDING static int64_t unknown_bytes;

void start_mappings(void) { order = reserve_table((MAPPING_CAPACITY + 1) * sizeof *order); }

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

static void remove_between(size_t first, size_t end) {
  for (size_t position = first; position < end; position++) {
    tally(mapping_at(position), -1);
    release_sample(order[position]);
  }
  memmove(order + first, order + end, (mapping_count - end) * sizeof *order);
  mapping_count -= end - first;
}

static struct sample remove_at(size_t position) {
  struct sample mapping = *mapping_at(position);
  remove_between(position, position + 1);
  return mapping;
}

static uintptr_t end_of(const struct sample *mapping) { return mapping->address + mapping->bytes; }

static void insert_at(size_t position, const struct sample *mapping) {
  uint32_t index = store_sample(mapping);
  if (!index) return;
  tally(mapping, 1);
  memmove(order + position + 1, order + position, (mapping_count++ - position) * sizeof *order);
  order[position] = index;
}

static bool can_join(const struct sample *lower, const struct sample *upper) {
  return upper->address == end_of(lower) && upper->size_class == lower->size_class &&
         upper->flags == lower->flags;
}

// Two neighbours give up their stacks and become one, so that no byte goes uncounted. The kernel
// allows fewer mappings than the table holds, so there are such, unless its limit was raised.
static void make_room(size_t newest) {
  note_dropped_sample();
  for (size_t step = 0; step < mapping_count; step++) {
    size_t lower = (newest + step) % mapping_count;
    if (!lower || !can_join(mapping_at(lower), mapping_at(lower - 1))) continue;
    struct sample joined = remove_at(lower);
    joined.bytes += remove_at(lower - 1).bytes;
    joined.site = site_without_stack(DOMAIN_MMAP);
    return insert_at(lower - 1, &joined);
  }
  remove_at(newest);
}

static void insert(struct sample mapping) {
  size_t position = first_starting_below(mapping.address);
  if (mapping_count >= JOINED_FROM && position) {
    const struct sample *above = mapping_at(position - 1);
    if (can_join(&mapping, above) && above->site == mapping.site &&
        above->occasion == mapping.occasion)
      mapping.bytes += remove_at(--position).bytes;
  }
  free_an_entry();
  insert_at(position, &mapping);
  if (mapping_count > MAPPING_CAPACITY) make_room(position);
}

static const struct sample *mapping_around(uintptr_t address) {
  size_t position = first_starting_below(address + 1);
  const struct sample *mapping = position < mapping_count ? mapping_at(position) : NULL;
  return mapping && address < end_of(mapping) ? mapping : NULL;
}

static void remove_range(uintptr_t start, size_t bytes) {
  uintptr_t end = start + bytes;
  size_t first = first_starting_below(end), next = first;
  while (bytes && next < mapping_count && end_of(mapping_at(next)) > start)
    note_death(mapping_at(next++));
  if (next == first) return;
  struct sample upper = *mapping_at(first), lower = *mapping_at(next - 1);
  remove_between(first, next);
  if (end_of(&upper) > end) {
    upper.bytes = end_of(&upper) - end;
    upper.address = end;
    insert(upper);
  }
  if (lower.address < start) {
    lower.bytes = start - lower.address;
    insert(lower);
  }
}

static size_t whole_pages(size_t bytes) {
  size_t page_mask = (size_t)getpagesize() - 1;
  return (bytes + page_mask) & ~page_mask;
}

// The allocator's own mappings hold the blocks that are already counted.
static bool is_programs(void *caller) { return !is_within(real.code, caller) && observing(); }

static uint16_t owner_of(void *caller, int protection, int flags) {
  if (!has_jvm() || !is_within(libjvm, caller)) return PROGRAMS;
  return protection & PROT_EXEC ? JVMS_CODE : flags & MAP_SHARED ? JVMS_SHARED : JVMS_DATA;
}

static void record_mapping(void *start, size_t bytes, unsigned size_class, uint16_t owner) {
  int saved_errno = errno;
  enter_probe();
  uint32_t site = 0;
  if (size_class)
    site = lock_and_find_site(DOMAIN_MMAP);
  else
    lock_tables();
  if (owner == UNMAPPED && !mapping_around((uintptr_t)start))
    unknown_bytes += (int64_t)whole_pages(bytes);
  remove_range((uintptr_t)start, whole_pages(bytes));  // MAP_FIXED replaces what was there
  struct sample mapping = describe_sample(site, (uintptr_t)start, whole_pages(bytes), size_class);
  mapping.flags = owner;
  if (size_class) insert(mapping);
  unlock_tables();
  leave_probe();
  errno = saved_errno;
}

// A library that the user preloads may wrap these calls too. But an allocator maps memory as it
// starts, when dlsym must not be called, and until then the kernel is asked directly.
#define PASS_ON(name, system_call, ...)                 \
  (are_next_functions_known() ? NEXT(name)(__VA_ARGS__) \
                              : (__typeof__(name(__VA_ARGS__)))syscall(system_call, __VA_ARGS__))

static void *mapped(void *caller, void *start, size_t bytes, int protection, int flags, int file) {
  if (start == MAP_FAILED || !is_programs(caller)) return start;
  unsigned size_class = flags & MAP_ANONYMOUS ? CLASS_ANONYMOUS_MAPPING : CLASS_FILE_MAPPING;
  uint16_t owner = owner_of(caller, protection, flags);
  if (size_class == CLASS_FILE_MAPPING && owner == PROGRAMS) note_mapped_file(file);
  // A bare reservation costs no memory. What is later committed inside it shows in RSS.
  record_mapping(start, bytes, protection == PROT_NONE ? 0 : size_class, owner);
  return start;
}

EXPORT void *mmap(void *hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  void *start = PASS_ON(mmap, SYS_mmap, hint, bytes, protection, flags, file, offset);
  return mapped(__builtin_return_address(0), start, bytes, protection, flags, file);
}

EXPORT void *mmap64(void *hint, size_t bytes, int protection, int flags, int file, off64_t offset) {
  void *start = PASS_ON(mmap64, SYS_mmap, hint, bytes, protection, flags, file, offset);
  return mapped(__builtin_return_address(0), start, bytes, protection, flags, file);
}

// The lock is held across a call that may fail, and the table changes afterwards.
static int unmap_if_possible(void *start, size_t bytes) {
  enter_probe();
  lock_tables();
  int result = PASS_ON(munmap, SYS_munmap, start, bytes), saved_errno = errno;
  if (!result) remove_range((uintptr_t)start, whole_pages(bytes));
  unlock_tables();
  leave_probe();
  errno = saved_errno;
  return result;
}

// The range is forgotten first, while no other thread can be given its addresses. The kernel
// refuses only ranges that are misaligned or out of bounds, and none below the main stack is that.
EXPORT int munmap(void *start, size_t bytes) {
  extern void *__libc_stack_end;
  if (is_programs(__builtin_return_address(0))) {
    uintptr_t first = (uintptr_t)start, bound = (uintptr_t)__libc_stack_end;
    if (first % (size_t)getpagesize() || first > bound || bytes > bound - first)
      return unmap_if_possible(start, bytes);
    record_mapping(start, bytes, 0, UNMAPPED);
  }
  return PASS_ON(munmap, SYS_munmap, start, bytes);
}

static void record_remapping(uint32_t site, uintptr_t start, size_t old_bytes, uintptr_t moved,
                             size_t new_bytes, bool keeps_old) {
  // What is left of a range that shrinks may be several mappings, and holes.
  if (moved == start && new_bytes <= old_bytes)
    return remove_range(start + new_bytes, old_bytes - new_bytes);
  const struct sample *old = mapping_around(start);
  struct sample mapping = describe_sample(site, moved, new_bytes, old ? old->size_class : 0);
  mapping.flags = old ? old->flags : PROGRAMS;
  if (!keeps_old) remove_range(start, old_bytes);
  remove_range(moved, new_bytes);
  if (mapping.size_class) insert(mapping);
}

EXPORT void *mremap(void *start, size_t old_bytes, size_t new_bytes, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  void *target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
  va_end(arguments);
  if (!is_programs(__builtin_return_address(0)))
    return PASS_ON(mremap, SYS_mremap, start, old_bytes, new_bytes, flags, target);
  // This can fail in many ways, so the lock is held across it and the table changes afterwards.
  int saved_errno = errno;
  enter_probe();
  uint32_t site = lock_and_find_site(DOMAIN_MMAP);
  void *moved = PASS_ON(mremap, SYS_mremap, start, old_bytes, new_bytes, flags, target);
  if (moved == MAP_FAILED)
    saved_errno = errno;
  else
    record_remapping(site, (uintptr_t)start, whole_pages(old_bytes), (uintptr_t)moved,
                     whole_pages(new_bytes), flags & MREMAP_DONTUNMAP);
  unlock_tables();
  leave_probe();
  errno = saved_errno;
  return moved;
}

void count_mappings(struct checkpoint *checkpoint) {
  memcpy(checkpoint->totals + CLASS_ANONYMOUS_MAPPING, live, sizeof live);
  checkpoint->unknown_mapped_bytes = unknown_bytes;
}

int64_t resident_mapping_bytes(struct jvm_sizes *jvms_share) {
  int64_t bytes[JVMS_SHARED + 1] = {0};
  for (size_t position = 0; position < mapping_count;) {
    struct sample mapping = *mapping_at(position);
    unlock_in_service();
    if (mapping.size_class == CLASS_ANONYMOUS_MAPPING || mapping.flags == JVMS_SHARED)
      bytes[mapping.flags] += resident_bytes(mapping.address, mapping.bytes);
    relock_in_service();
    position = first_starting_below(mapping.address);
  }
  jvms_share->data_resident = bytes[JVMS_DATA];
  jvms_share->code_resident = bytes[JVMS_CODE];
  jvms_share->shared_resident = bytes[JVMS_SHARED];
  return bytes[PROGRAMS] + bytes[JVMS_DATA] + bytes[JVMS_CODE];
}
