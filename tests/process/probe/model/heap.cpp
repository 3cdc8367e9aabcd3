// The model of the heap: a list of the blocks that are live. Any thread may take any of them.
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { SHARED_PLACES = 4096, PLACES = SHARED_PLACES + SAMPLE_CAPACITY, SURELY_SAMPLED = 64 << 10 };

static struct Place {
  bool is_taken;
  char *block;
  size_t asked_bytes;
  char mark;  // in its first byte
} places[PLACES];

static size_t random_size(Random &random) {
  if (!random.below(50)) return SIZE_MAX - random.below(5000);
  if (!random.below(50)) return HOLLOW_BYTES + random.below(size_t{1} << (20 + random.below(24)));
  return random.below(size_t{2} << random.below(random.below(8) ? 11 : 18));
}

// Sometimes two factors whose product overflows to the same size.
static size_t factor(Random &random, size_t *bytes, size_t *count) {
  *bytes += *bytes % 2 && *bytes != SIZE_MAX;
  *count = *bytes / 2 + (random.below(20) ? 0 : SIZE_MAX / 2 + 1);
  if (*count > SIZE_MAX / 2) *bytes = SIZE_MAX;
  return 2;
}

static void *new_block(Random &random, size_t bytes, size_t alignment) try {
  switch (random.below(3)) {
    case 0: return HOOK_AS(void *(*)(size_t), "_Znwm")(bytes);
    case 1: return HOOK_AS(void *(*)(size_t), "_Znam")(bytes);
    default: return HOOK_AS(void *(*)(size_t, size_t), "_ZnwmSt11align_val_t")(bytes, alignment);
  }
} catch (...) {
  return errno = ENOMEM, nullptr;
}

static void *allocate(Random &random, size_t *bytes) {
  size_t alignment = size_t{8} << random.below(8), count, page_bytes = getpagesize();
  void *block = nullptr;
  switch (random.below(12)) {
    case 0: {
      size_t each = factor(random, bytes, &count);
      block = HOOK(calloc)(count, each);
      CHECK(!block || !*(char *)block);
      return block;
    }
    case 1: return HOOK(realloc)(nullptr, *bytes);
    case 2: block = HOOK(aligned_alloc)(alignment, *bytes); break;
    case 3: block = HOOK(memalign)(alignment, *bytes); break;
    case 4:
      if (int error = HOOK(posix_memalign)(&block, alignment, *bytes)) errno = error;
      break;
    case 5:
      block = HOOK(pvalloc)(*bytes);
      *bytes = (*bytes + page_bytes - 1) / page_bytes * page_bytes;
      alignment = page_bytes;
      break;
    case 6:
      block = HOOK_AS(void *(*)(size_t, int), "mallocx")(*bytes, __builtin_ctzl(alignment));
      break;
    case 7: return new_block(random, *bytes = *bytes ?: 1, alignment);
    case 8: return *bytes = sizeof "text", HOOK(strdup)("text");
    default: return HOOK(malloc)(*bytes);
  }
  CHECK((uintptr_t)block % alignment == 0);
  return block;
}

static void *resize(Random &random, const Place &place, size_t *bytes) {
  size_t count;
  if (!random.below(4)) {
    size_t each = factor(random, bytes, &count);
    return HOOK(reallocarray)(place.block, count, each);
  }
  // Without jemalloc the probe copies the block itself, so all of it has to exist.
  if (!random.below(4) && *bytes && usable_bytes(place.block) < HOLLOW_BYTES &&
      (*bytes < HOLLOW_BYTES || *bytes > PTRDIFF_MAX))
    return HOOK_AS(void *(*)(void *, size_t, int), "rallocx")(place.block, *bytes, 0);
  return HOOK(realloc)(place.block, *bytes);
}

static void release(Random &random, const Place &place) {
  using Sized = void (*)(void *, size_t);
  switch (random.below(6)) {
    case 0: return HOOK_AS(void (*)(void *), "_ZdlPv")(place.block);
    case 1: return HOOK_AS(Sized, "_ZdaPvm")(place.block, place.asked_bytes);
    case 2: return HOOK_AS(Sized, "free_sized")(place.block, place.asked_bytes);
    case 3: return HOOK_AS(void (*)(void *, int), "dallocx")(place.block, 0);
    default: return HOOK(free)(place.block);
  }
}

static bool change(Random &random, Place &place) {
  size_t bytes = random_size(random);
  void *block = nullptr;
  CHECK(!place.block || *place.block == place.mark);
  set_failing(!random.below(16));
  errno = UNTOUCHED_ERRNO;
  bool has_failed = false;
  if (!place.block) {
    has_failed = !(block = allocate(random, &bytes));
  } else if (random.below(3)) {
    release(random, place);
  } else {
    has_failed = !(block = resize(random, place, &bytes)) && bytes;
    CHECK(!block || *(char *)block == place.mark);
  }
  CHECK(errno == (has_failed ? ENOMEM : UNTOUCHED_ERRNO));
  set_failing(false);
  if (has_failed) return false;
  place.block = (char *)block;
  place.asked_bytes = bytes;
  if (block) *place.block = place.mark = (char)random.below(256);
  return true;
}

bool call_heap(Random &random) {
  Place *place;
  do place = &places[random.below(SHARED_PLACES)];
  while (__atomic_exchange_n(&place->is_taken, true, __ATOMIC_ACQUIRE));
  bool has_succeeded = change(random, *place);
  __atomic_store_n(&place->is_taken, false, __ATOMIC_RELEASE);
  return has_succeeded;
}

void fill_samples() {
  for (Place *place = places + SHARED_PLACES; place < places + PLACES; place++)
    *place = {false, (char *)HOOK(malloc)(HOLLOW_BYTES), HOLLOW_BYTES, 0};
}

void release_heap() {
  for (Place &place : places) HOOK(free)(place.block), place = {};
}

// Steps of 16 bytes below 1 KiB, then four to each doubling.
static unsigned class_by_search(size_t bytes) {
  if (bytes < 1024) return bytes / 16;
  unsigned size_class = 64;
  for (size_t power = 1024;; power *= 2)
    for (size_t quarters = 5; quarters <= 8; quarters++, size_class++)
      if (bytes < power / 4 * quarters || size_class == HEAP_CLASSES - 1) return size_class;
}

static const sample *&entry_for(const sample **index, size_t entries, uintptr_t address) {
  size_t at = address * 0x9e3779b97f4a7c15 >> 32;
  while (index[at % entries] && index[at % entries]->address != address) at++;
  return index[at % entries];
}

void check_heap(const shared &tables) {
  size_t entries = 2 * tables.header.samples_used, unmatched = 0;
  auto index = (const sample **)calloc(entries, sizeof(sample *));
  for (int64_t i = 1; i < tables.header.samples_used; i++) {
    const sample &each = tables.samples[i];
    if (!each.address || each.size_class >= HEAP_CLASSES) continue;
    entry_for(index, entries, each.address) = &each;
    unmatched++;
  }
  count expected[HEAP_CLASSES] = {};
  long blocks = 0;
  for (const Place &place : places) {
    if (!place.block) continue;
    unsigned size_class = class_by_search(usable_bytes(place.block));
    expected[size_class].blocks++, blocks++;
    expected[size_class].bytes += usable_bytes(place.block);
    const sample *found = entry_for(index, entries, (uintptr_t)place.block);
    CHECK(found || place.asked_bytes < SURELY_SAMPLED || tables.header.samples_dropped);
    CHECK(!found || (found->bytes == place.asked_bytes && found->size_class == size_class));
    unmatched -= found != nullptr;
  }
  free(index);
  CHECK(unmatched == 0);
  CHECK(blocks == backing_blocks());
  CHECK(!memcmp(expected, tables.totals + CLASS_NATIVE, sizeof expected));
}
