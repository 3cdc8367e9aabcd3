#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "calls.h"

enum { WRITABLE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, DONT_UNMAP = 4 };

static char *area;
static const size_t page = (size_t)getpagesize(), area_bytes = 64 * page;

static std::string mapping(void *start) { return start == MAP_FAILED ? "failed" : "a mapping"; }

static std::string place(void *start) {
  size_t offset = (uintptr_t)start - (uintptr_t)area;
  return offset < area_bytes ? "page " + std::to_string(offset / page) : mapping(start);
}

#define MAPPED(call) (char *)SHOW_AS(mapping, call)
#define PLACED(call) (char *)SHOW_AS(place, call)

static void map_and_unmap(void *(*map)(void *, size_t, int, int, int, off_t)) {
  int file = open("file", O_RDWR);
  SHOW(pwrite(file, "x", 1, (off_t)page));
  char *start = MAPPED(map(nullptr, page, PROT_READ, MAP_SHARED, file, (off_t)page));
  SHOW(*start);
  SHOW(munmap(start, page));
  SHOW(munmap(start, page));
  MAPPED(map(nullptr, page, PROT_READ, MAP_SHARED, file, 1));
  MAPPED(map(nullptr, page, PROT_READ, MAP_SHARED, file, -(off_t)page));
  MAPPED(map(nullptr, page, PROT_READ, MAP_SHARED, -1, 0));
  MAPPED(map(nullptr, page, PROT_READ, 0, file, 0));
  MAPPED(map(nullptr, 0, WRITABLE, ANONYMOUS, -1, 0));
  MAPPED(map(nullptr, SIZE_MAX / 2, WRITABLE, ANONYMOUS, -1, 0));
  MAPPED(map(area + 1, page, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0));
  close(file);
}

void call_mapping_functions() {
  area = MAPPED(mmap(nullptr, area_bytes, PROT_NONE, ANONYMOUS, -1, 0));
  map_and_unmap(mmap);
  map_and_unmap(mmap64);
  char *start = PLACED(mmap(area + page, 4 * page, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0));
  *start = 7;
  SHOW(munmap(start + 1, page));
  SHOW(munmap(start, 0));
  SHOW(munmap(start, SIZE_MAX));
  PLACED(mremap(start, 4 * page, 8 * page, 0));
  PLACED(mremap(start + 1, page, page, 0));
  PLACED(mremap(start, page, 0, 0));
  PLACED(mremap(start, page, page, 1 << 20));
  PLACED(mremap(start, page, page, MREMAP_FIXED, area + 16 * page));
  start =
      PLACED(mremap(start, 4 * page, 8 * page, MREMAP_MAYMOVE | MREMAP_FIXED, area + 16 * page));
  start = PLACED(mremap(start, 8 * page, 2 * page, 0));
  SHOW(*start);
  // With this flag the last argument is a hint, and one that is misaligned is refused.
  MAPPED(mremap(start, page, page, MREMAP_MAYMOVE | DONT_UNMAP, area + 1));
  start = MAPPED(mremap(start, 2 * page, 1000 * page, MREMAP_MAYMOVE));
  SHOW(munmap(start, 1000 * page));
}
