// Makes seeded random calls to every allocation function, keeps its own account of what is live,
// and prints that account at each checkpoint: blocks, their usable bytes, and mapped bytes.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <random>
#include <thread>

namespace {

constexpr std::align_val_t wide{64};
constexpr size_t page = 4096, pages = 64;
volatile size_t impossible = SIZE_MAX - 4096;

struct Form {
  void *(*make)(size_t);
  void (*release)(void *, size_t);
};

template <typename Function>
Function find(const char *name) {
  return reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
}

void plain_free(void *block, size_t) { free(block); }

const Form forms[] = {
    {malloc, plain_free},
    {[](size_t n) { return calloc(n, 1); }, plain_free},
    {[](size_t n) { return realloc(malloc(n / 2 + 1), n); }, plain_free},
    {[](size_t n) { return realloc(malloc(3 * n), n); }, plain_free},
    {[](size_t n) { return reallocarray(nullptr, n, 1); }, plain_free},
    {[](size_t n) { return aligned_alloc(64, (n + 63) & ~size_t{63}); }, plain_free},
    {[](size_t n) { return memalign(256, n); }, plain_free},
    {valloc, plain_free},
    {pvalloc, plain_free},
    {[](size_t n) {
       void *block;
       return posix_memalign(&block, 32, n) ? nullptr : block;
     },
     plain_free},
    {[](size_t) -> void * { return strdup("a copy"); }, plain_free},
    {[](size_t n) -> void * { return strndup("a shorter copy", n); }, plain_free},
    {[](size_t) -> void * { return realpath("/", nullptr); }, plain_free},
    {[](size_t n) {  // a resize that fails must leave its block counted
       void *block = malloc(n);
       return realloc(block, impossible) || calloc(impossible, 8) ? nullptr : block;
     },
     plain_free},
    {[](size_t n) { return find<void *(*)(size_t, int)>("mallocx")(n, 0); },
     [](void *b, size_t n) { find<void (*)(void *, size_t, int)>("sdallocx")(b, n, 0); }},
    {malloc, [](void *b, size_t n) { find<void (*)(void *, size_t)>("free_sized")(b, n); }},
    {[](size_t n) { return operator new(n); }, [](void *b, size_t) { operator delete(b); }},
    {[](size_t n) { return operator new[](n); }, [](void *b, size_t) { operator delete[](b); }},
    {[](size_t n) { return operator new(n); }, [](void *b, size_t n) { operator delete(b, n); }},
    {[](size_t n) { return operator new[](n); },
     [](void *b, size_t n) { operator delete[](b, n); }},
    {[](size_t n) { return operator new(n, std::nothrow); },
     [](void *b, size_t) { operator delete(b, std::nothrow); }},
    {[](size_t n) { return operator new[](n, std::nothrow); },
     [](void *b, size_t) { operator delete[](b, std::nothrow); }},
    {[](size_t n) { return operator new(n, wide); },
     [](void *b, size_t) { operator delete(b, wide); }},
    {[](size_t n) { return operator new[](n, wide); },
     [](void *b, size_t) { operator delete[](b, wide); }},
    {[](size_t n) { return operator new(n, wide); },
     [](void *b, size_t n) { operator delete(b, n, wide); }},
    {[](size_t n) { return operator new[](n, wide); },
     [](void *b, size_t n) { operator delete[](b, n, wide); }},
    {[](size_t n) { return operator new(n, wide, std::nothrow); },
     [](void *b, size_t) { operator delete(b, wide, std::nothrow); }},
    {[](size_t n) { return operator new[](n, wide, std::nothrow); },
     [](void *b, size_t) { operator delete[](b, wide, std::nothrow); }},
};

struct Held {
  void *block;
  size_t bytes, form;
} held[4][500];

std::atomic<long> live_blocks, live_bytes;

void churn(Held (&slots)[500], unsigned seed) {
  std::minstd_rand random(seed);
  for (int call = 0; call < 20000; call++) {
    Held &slot = slots[random() % 500];
    long sign = slot.block ? -1 : 1;
    if (!slot.block) {
      slot.bytes = 1 + random() % (size_t{1} << random() % 19);
      slot.form = random() % (sizeof forms / sizeof *forms);
      if (!(slot.block = forms[slot.form].make(slot.bytes))) abort();
    }
    live_blocks += sign;
    live_bytes += sign * static_cast<long>(malloc_usable_size(slot.block));
    if (sign > 0) continue;
    forms[slot.form].release(slot.block, slot.bytes);
    slot.block = nullptr;
  }
}

// Ranges are mapped, replaced and released at random inside one reservation, so that they trim,
// split and span each other. Returns the bytes that are mapped.
long remap(unsigned seed) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  static char *base = static_cast<char *>(mmap(nullptr, pages * page, PROT_NONE, flags, -1, 0));
  static void *growing = mmap(nullptr, page, PROT_READ | PROT_WRITE, flags, -1, 0);
  static size_t growing_pages = 1;
  static bool mapped[pages];
  std::minstd_rand random(seed);
  for (int call = 0; call < 200; call++) {
    size_t first = random() % pages, count = 1 + random() % (pages - first);
    bool map = random() % 2;
    if (!map) munmap(base + first * page, count * page);
    int protection = map ? PROT_READ | PROT_WRITE : PROT_NONE;
    mmap(base + first * page, count * page - random() % page, protection, flags | MAP_FIXED, -1, 0);
    memset(mapped + first, map, count);
    growing = mremap(growing, growing_pages * page, count * page, MREMAP_MAYMOVE);
    growing_pages = count;
  }
  long total = growing_pages;
  for (bool each : mapped) total += each;
  return total * page;
}

}  // namespace

int main() {
  auto checkpoint = find<void (*)(int)>("leakhunt_checkpoint");
  auto header = find<int64_t *(*)()>("leakhunt_header")();
  for (unsigned round = 1; round <= 6; round++) {
    // Each round's threads take over another's slots, so blocks are freed across threads.
    std::thread threads[4];
    for (unsigned i = 0; i < 4; i++)
      threads[i] = std::thread(churn, std::ref(held[(i + round) % 4]), 10 * round + i);
    for (auto &thread : threads) thread.join();
    long mapped_bytes = remap(round);
    char line[100];
    int length = snprintf(line, sizeof line, "%ld %ld %ld\n", live_blocks.load(), live_bytes.load(),
                          mapped_bytes);
    header[3] = round;  // iterations begun
    checkpoint(0);
    if (write(1, line, length) != length) return 1;
  }
}
