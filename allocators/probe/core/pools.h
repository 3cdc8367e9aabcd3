// What the table of pools shares with the hooks into other libraries' pools.
#pragma once

#include <link.h>

#include "probe.h"

#pragma GCC visibility push(hidden)

// ---- pools.c

unsigned number_pool(const char *name, bool is_hooked);
void add_pool_block(unsigned pool, const void *block, size_t bytes, void *call_point);
size_t remove_pool_block(unsigned pool, const void *block);  // returns its bytes, or 0 if unknown

// ---- patching.c

// A loaded library or program, as its program headers describe it.
struct image {
  uintptr_t bias;
  const char *path;
  const ElfW(Phdr) * segments;
  size_t segment_count;
  struct span relocated;  // the data that the loader fills in and then makes read-only
};

struct image image_of(const struct dl_phdr_info *info);
bool find_image(uintptr_t address, struct image *image);
void **find_vtable(const struct image *image, const char *type_name, unsigned *slot_count);
void find_local_functions(const struct image *image, const char *prefix, const char *const *names,
                          void **functions, size_t count);
void **next_slot_with(const struct image *image, const void *function, void **after);
bool write_slot(const struct image *image, void **slot, void *function);

#pragma GCC visibility pop
