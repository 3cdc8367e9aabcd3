// Native structures that hold blocks, of which some have a bound and some only seem to.
#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <vector>

static void *written(size_t bytes) { return std::memset(std::malloc(bytes), 1, bytes); }

static size_t slot_of(size_t key, size_t slots) {
  key = (key + 1) * 0x9e3779b97f4a7c15;
  key = (key ^ key >> 31) * 0xbf58476d1ce4e5b9;
  return (key >> 32) % slots;
}

struct Storage {
  size_t bytes;
  void *data;
};

struct Tensor {
  size_t shape[5];
  Storage *storage;
};

extern "C" {

Tensor *new_tensor(size_t bytes) { return new Tensor{{}, new Storage{bytes, written(bytes)}}; }

void replace_in_table(size_t key, size_t slots) {
  static auto &table = *new std::vector<void *>(slots);
  void *&slot = table[slot_of(key, slots)];
  std::free(slot);
  slot = written(200);
}

// It never replaces an entry, and would be enlarged when it is full.
void add_to_open_table(size_t key, size_t slots) {
  static auto &table = *new std::vector<void *>(slots);
  size_t slot = slot_of(key, slots);
  while (table[slot]) slot = (slot + 1) % slots;
  table[slot] = written(200);
}

void add_to_reserved_vector(size_t, size_t slots) {
  static auto &blocks = *new std::vector<void *>;
  blocks.reserve(slots);
  blocks.push_back(written(200));
}

void add_to_reserved_map(size_t key, size_t slots) {
  static auto &map = *new std::unordered_map<size_t, Tensor>(slots);
  map[slot_of(key, 1ul << 32)] = {};
}
}
