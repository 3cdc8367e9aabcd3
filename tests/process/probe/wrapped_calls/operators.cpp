// With REPLACED defined, the program has its own operators for arrays, and the forms that derive
// from those must reach them.
#include <stdint.h>
#include <stdlib.h>

#include <new>

#include "calls.h"

using std::nothrow;

static const std::align_val_t wide{256};
static int own_calls, handler_calls;

#ifdef REPLACED
void *operator new[](size_t bytes) { return own_calls++, operator new(bytes); }
void *operator new[](size_t bytes, std::align_val_t alignment) {
  return own_calls++, operator new(bytes, alignment);
}
void operator delete[](void *block) noexcept { own_calls++, operator delete(block); }
void operator delete[](void *block, std::align_val_t alignment) noexcept {
  own_calls++, operator delete(block, alignment);
}
#endif

template <class Allocate, class Release>
static std::string attempt(Allocate allocate, Release release, size_t alignment) {
  own_calls = handler_calls = 0;
  std::string outcome;
  try {
    void *block = allocate();
    outcome = !block ? "null" : (uintptr_t)block % alignment ? "misaligned" : "a block";
    release(block);
  } catch (const std::bad_alloc &) {
    outcome = "bad_alloc";
  }
  return outcome + " after " + std::to_string(own_calls) + " own calls and " +
         std::to_string(handler_calls) + " of the handler";
}

// The standard says nothing of errno here, and each allocator's operators leave another.
#define PAIR(alignment, allocation, release)    \
  printf("%s, %s: %s\n", #allocation, #release, \
         attempt([&] { return allocation; }, [&](void *block) { release; }, alignment).c_str())

static void call_each_form(size_t bytes) {
  printf("%zu bytes\n", bytes);
  PAIR(8, operator new(bytes), operator delete(block));
  PAIR(8, operator new(bytes), operator delete(block, bytes));
  PAIR(8, operator new(bytes, nothrow), operator delete(block, nothrow));
  PAIR(8, operator new[](bytes), operator delete[](block));
  PAIR(8, operator new[](bytes), operator delete[](block, bytes));
  PAIR(8, operator new[](bytes, nothrow), operator delete[](block, nothrow));
  PAIR(256, operator new(bytes, wide), operator delete(block, wide));
  PAIR(256, operator new(bytes, wide), operator delete(block, bytes, wide));
  PAIR(256, operator new(bytes, wide, nothrow), operator delete(block, wide, nothrow));
  PAIR(256, operator new[](bytes, wide), operator delete[](block, wide));
  PAIR(256, operator new[](bytes, wide), operator delete[](block, bytes, wide));
  PAIR(256, operator new[](bytes, wide, nothrow), operator delete[](block, wide, nothrow));
}

static void give_up_at_the_second_call() {
  if (++handler_calls == 2) throw std::bad_alloc();
}

void call_operators(bool may_fail) {
  for (size_t bytes : {0, 100, 100000}) call_each_form(bytes);
  if (!may_fail) return;
  call_each_form(opaque(SIZE_MAX / 2));
  std::set_new_handler(give_up_at_the_second_call);
  call_each_form(opaque(SIZE_MAX / 2));
  std::set_new_handler(nullptr);
}
