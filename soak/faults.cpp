// Native leaks and look-alikes of known size, for the tests and the benchmarks.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#define FAULT extern "C" __attribute__((noinline))

namespace {

// The compiler may remove an allocation that nothing could observe.
void *observed(void *block) {
  asm volatile("" : : "r"(block) : "memory");
  return block;
}

void *written(size_t bytes) { return observed(std::memset(std::malloc(bytes), 7, bytes)); }

inline __attribute__((always_inline)) char *inlined_helper(size_t bytes) { return new char[bytes]; }

}  // namespace

namespace audio {
struct Decoder {
  __attribute__((noinline)) void open(size_t bytes, bool release) {
    char *scratch = inlined_helper(bytes);
    observed(scratch);
    if (release) delete[] scratch;
  }
};
}  // namespace audio

// Each of these leaks unless `release` is set, so every fault has its clean twin.

FAULT void allocate(size_t bytes, int release) {
  void *block = written(bytes);
  if (release) std::free(block);
}

FAULT void allocate_untouched(size_t bytes, int release) {
  void *block = observed(std::malloc(bytes));
  if (release) std::free(block);
}

FAULT void allocate_with_new(size_t bytes, int release) { audio::Decoder().open(bytes, release); }

FAULT void allocate_aligned(size_t bytes, int release) {
  void *block = observed(::operator new(bytes, std::align_val_t{128}));
  if (release) ::operator delete(block, std::align_val_t{128});
}

FAULT void allocate_recursively(size_t bytes, int release, unsigned path, int depth) {
  if (!depth)
    allocate(bytes, release);
  else if (path & 1)
    observed((allocate_recursively(bytes, release, path / 2, depth - 1), &path));
  else
    observed((allocate_recursively(bytes, release, path / 2, depth - 1), &depth)), observed(&path);
}

FAULT void map_pages(size_t bytes, int release) {
  void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(pages, 7, bytes);
  if (release) munmap(pages, bytes);
}

FAULT void open_descriptor(int release) {
  int descriptor = open("/dev/zero", O_RDONLY);
  if (release) close(descriptor);
}

FAULT void run_brief_thread(int release) {
  pthread_t thread;
  pthread_create(&thread, nullptr, observed, nullptr);
  if (release) pthread_join(thread, nullptr);
}

FAULT void append_to_log(size_t bytes, int release) {
  static std::vector<char> log;
  if (release) log.clear();
  log.insert(log.end(), bytes, 'x');
}

// Hands out bytes of a slab, and takes another when that is full, each `factor` times the last.
// With `release` set, it uses the same slab again. Returns whether the pool grew after its first.
FAULT int take_from_pool(size_t bytes, size_t first_bytes, int factor, int is_mapped, int release) {
  static char *slab;
  static size_t slab_bytes, used_bytes;
  if (release) used_bytes = 0;
  bool is_full = slab && used_bytes + bytes > slab_bytes;
  if (!slab || is_full) {
    slab_bytes = slab ? slab_bytes * factor : first_bytes;
    slab = static_cast<char *>(is_mapped ? mmap(nullptr, slab_bytes, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                         : std::malloc(slab_bytes));
    used_bytes = 0;
  }
  observed(std::memset(slab + used_bytes, 7, bytes));
  used_bytes += bytes;
  return is_full;
}

FAULT void register_name(long key, int release) {
  static std::map<long, std::string> names;
  names[key].assign(80, 'n');
  if (release) names.erase(key);
}

FAULT void allocate_on_worker(size_t bytes, int release) {
  static auto &lock = *new std::mutex;
  static auto &changed = *new std::condition_variable;
  static size_t wanted_bytes;
  static int releases;
  static bool started = (std::thread([] {
                           pthread_setname_np(pthread_self(), "fault-worker");
                           for (std::unique_lock<std::mutex> held(lock);; changed.notify_all()) {
                             changed.wait(held, [] { return wanted_bytes; });
                             allocate(wanted_bytes, releases);
                             wanted_bytes = 0;
                           }
                         }).detach(),
                         true);
  std::unique_lock<std::mutex> held(lock);
  wanted_bytes = started ? bytes : 0;
  releases = release;
  changed.notify_all();
  changed.wait(held, [] { return !wanted_bytes; });
}

// Keeps the newest `capacity` blocks. With `release` unset, the oldest is dropped and not freed.
FAULT void keep_newest(size_t bytes, size_t capacity, int release) {
  static std::deque<void *> newest;
  newest.push_back(written(bytes));
  if (newest.size() <= capacity) return;
  if (release) std::free(newest.front());
  newest.pop_front();
}

// Keeps blocks until `flush` is set, and then frees them all.
FAULT void keep_until_flush(size_t bytes, int flush) {
  static std::vector<void *> batch;
  batch.push_back(written(bytes));
  if (!flush) return;
  for (void *block : batch) std::free(block);
  batch.clear();
}

// One buffer that is as large as the largest request so far.
FAULT void reserve_at_least(size_t bytes) {
  static std::vector<char> buffer;
  if (bytes > buffer.size()) buffer.resize(bytes);
}

// Frees all but one block in a hundred, and those pin the heap's pages.
FAULT void scatter(size_t bytes, size_t count) {
  std::vector<void *> blocks(count);
  for (void *&block : blocks) block = written(bytes);
  for (size_t i = 0; i < count; i++)
    if (i % 100 != 99) std::free(blocks[i]);
}

// Returns how many of an ordinary exception and a failed `new` were caught.
FAULT int throw_and_catch() {
  int caught = 0;
  try {
    throw std::runtime_error(std::string(200, 'e'));
  } catch (const std::runtime_error &) {
    caught++;
  }
  try {
    volatile size_t too_much = size_t{1} << 60;
    observed(new char[too_much]);
  } catch (const std::bad_alloc &) {
    caught++;
  }
  return caught;
}

// Allocation and nothing else: `pairs` of new and delete on each of `threads`.
FAULT void churn(size_t pairs, int threads) {
  auto work = [pairs] {
    char *held[64] = {};
    for (size_t i = 0; i < pairs; i++) {
      delete[] held[i % 64];
      observed(held[i % 64] = new char[16 + i * 40 % 496]);
    }
    for (char *block : held) delete[] block;
  };
  std::vector<std::thread> others;
  for (int i = 1; i < threads; i++) others.emplace_back(work);
  work();
  for (auto &other : others) other.join();
}
