#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "calls.h"

extern "C" {
__attribute__((weak)) void free_sized(void *, size_t) noexcept;
__attribute__((weak)) void free_aligned_sized(void *, size_t, size_t) noexcept;
__attribute__((weak)) void *mallocx(size_t, int);
__attribute__((weak)) void *rallocx(void *, size_t, int);
__attribute__((weak)) size_t xallocx(void *, size_t, size_t, int);
__attribute__((weak)) void dallocx(void *, int);
__attribute__((weak)) void sdallocx(void *, size_t, int);
}

static const size_t too_many = opaque(SIZE_MAX - 4096 * 64), most = opaque(SIZE_MAX);
static const size_t page = (size_t)getpagesize();

static auto aligned_to(size_t alignment) {
  return [=](const void *block) -> std::string {
    return !block ? "null" : (uintptr_t)block % alignment ? "misaligned" : "a block";
  };
}

static std::string text(const char *copy) { return copy ? copy : "null"; }

#define BLOCK(call) SHOW_AS(aligned_to(8), call)
#define ALIGNED(alignment, call) SHOW_AS(aligned_to(alignment), call)

static bool is_filled(const void *block, size_t bytes, char letter) {
  return std::count((const char *)block, (const char *)block + bytes, letter) == (long)bytes;
}

static void allocate_and_resize(size_t bytes) {
  printf("%zu bytes\n", bytes);
  void *block = memset(BLOCK(malloc(bytes)), 'x', bytes);
  BLOCK(realloc(opaque(block), too_many));
  BLOCK(reallocarray(opaque(block), most, 2));
  block = BLOCK(realloc(block, 3 * bytes + 1));
  block = BLOCK(reallocarray(block, 2, bytes + 1));
  SHOW(is_filled(block, bytes, 'x'));
  SHOW_VOID(free(block));
  block = BLOCK(calloc(bytes, 1));
  SHOW(is_filled(block, bytes, 0));
  free(BLOCK(realloc(block, 0)));
  free(BLOCK(realloc(opaque((void *)nullptr), bytes)));
  free(BLOCK(reallocarray(nullptr, bytes, 1)));
  free(ALIGNED(64, memalign(64, bytes)));
  free(ALIGNED(64, aligned_alloc(64, bytes)));
  free(ALIGNED(page, valloc(bytes)));
  SHOW(posix_memalign(&block, 4096, bytes));
  free(ALIGNED(4096, block));
}

void call_heap_functions() {
  for (size_t bytes : {0, 1, 24, 1000, 5000, 70000, 3 << 20}) allocate_and_resize(bytes);
  SHOW_VOID(free(opaque((void *)nullptr)));
  for (size_t bytes : {too_many, most}) {
    void *untouched = &bytes;
    BLOCK(malloc(bytes));
    BLOCK(calloc(bytes, 1));
    BLOCK(calloc(bytes, bytes));
    BLOCK(realloc(opaque((void *)nullptr), bytes));
    BLOCK(memalign(64, bytes));
    BLOCK(aligned_alloc(64, bytes));
    BLOCK(valloc(bytes));
    SHOW(posix_memalign(&untouched, 64, bytes));
    SHOW(untouched == &bytes);
  }
  for (size_t alignment : {(size_t)1, (size_t)3, (size_t)24, most / 2 + 1, most}) {
    void *block = nullptr;
    printf("alignment %zu\n", alignment);
    free(SHOW_AS(aligned_to(1), memalign(alignment, 48)));
    free(SHOW_AS(aligned_to(1), aligned_alloc(alignment, 48)));
    SHOW(posix_memalign(&block, alignment, 48));
    free(block);
  }
  // jemalloc has no pvalloc, and would crash in freeing the block that glibc's gives.
  ALIGNED(page, pvalloc(0));
  ALIGNED(page, pvalloc(page + 1));
  BLOCK(pvalloc(too_many));
  free(SHOW_AS(text, strdup("")));
  free(SHOW_AS(text, strdup("a whole text")));
  for (size_t limit : {(size_t)0, (size_t)4, most})
    free(SHOW_AS(text, strndup("cut short", limit)));
  // These two came with glibc 2.43.
  void *block = malloc(100), *aligned = aligned_alloc(64, 128);
  SHOW_VOID(free_sized ? free_sized(block, 100) : free(block));
  SHOW_VOID(free_aligned_sized ? free_aligned_sized(aligned, 64, 128) : free(aligned));
}

void call_jemalloc_functions() {
  enum { ALIGNED_TO_256 = 8, ZEROED = 0x40 };
  void *block = ALIGNED(256, mallocx(1000, ALIGNED_TO_256 | ZEROED));
  BLOCK(mallocx(too_many, 0));
  BLOCK(rallocx(block, too_many, 0));
  block = BLOCK(rallocx(block, 9000, ZEROED));
  SHOW(is_filled(block, 9000, 0));
  SHOW(xallocx(block, 9001, 0, 0));
  SHOW(xallocx(block, too_many, 0, 0));
  SHOW_VOID(dallocx(block, 0));
  SHOW_VOID(sdallocx(mallocx(64, 0), 64, 0));
}
