// Counts and samples the blocks inside private pools, such as ONNX Runtime's arena.
//
// A release need not say how large its block is, and may be of a block from before the hook. So
// every live block has an entry in a table, which also lets a hook prove itself: a pool that gives
// out an address which is still in the table has a way of releasing that the hook does not see.
#include "pools.h"

#include <errno.h>
#include <string.h>

#define LEAKHUNT_POOL_FUNCTION EXPORT
#include "leakhunt_pool.h"

enum {
  SHARD_BITS = 5,
  FIRST_ENTRIES = 256,
  NAME_BYTES = 48,
  // A pool reuses a freed block within a few calls, so this many distinct ones were not freed.
  DISTINCT_BLOCKS_AS_PROOF = 32,
  // A thread may go on for a while with a function's address that it read before the hook was in.
  ALLOWED_CONFLICTS = 16,
  RELEASES_PER_ALLOWED_CONFLICT = 16,
};

// The key is stored inverted, or the search for pointers would find every block held by this table.
struct entry {
  uint64_t inverted_key, bytes;
};

struct tally {
  int64_t added, removed, conflicts, bytes, unknown;
};

PER_PROCESS static struct shard {
  _Alignas(64) bool is_locked;
  struct entry *entries;
  size_t capacity, used;
  struct tally tallies[POOL_CAPACITY];
  struct count classes[HEAP_CLASSES];
} shards[1 << SHARD_BITS];

// A forked child keeps these, as it keeps the hooks.
static struct {
  char name[NAME_BYTES];
  bool is_hooked, is_disproved;
} pools[POOL_CAPACITY];
static unsigned pool_count = 1;

static void journal_pool(uint64_t pool) {
  begin_record(RECORD_POOL, sizeof pool + strlen(pools[pool].name));
  journal_bytes(&pool, sizeof pool);
  journal_bytes(pools[pool].name, strlen(pools[pool].name));
}

void start_pools(void) {
  for (unsigned pool = 1; pool < pool_count; pool++) journal_pool(pool);
}

// Returns 0 if there is no room for another. It is also called from inside the probe.
unsigned number_pool(const char *name, bool is_hooked) {
  unsigned pool = 1;
  enter_probe();
  lock_tables();
  while (pool < pool_count && strncmp(pools[pool].name, name, NAME_BYTES - 1)) pool++;
  if (pool == pool_count && pool < POOL_CAPACITY) {
    strncpy(pools[pool].name, name, NAME_BYTES - 1);
    STORE_RELEASE(pool_count, pool + 1);
    journal_pool(pool);
  }
  pool %= POOL_CAPACITY;
  pools[pool].is_hooked |= is_hooked;
  unlock_tables();
  leave_probe();
  return pool;
}

static uint64_t key_of(unsigned pool, const void *block) {
  return ((uintptr_t)block & ((1ull << POOL_SHIFT) - 1)) | (uint64_t)pool << POOL_SHIFT;
}

static uint64_t hash_of(uint64_t key) { return mix(0, key); }

static struct shard *lock_shard(struct shard *shard) {
  for (unsigned turn = 0; __atomic_exchange_n(&shard->is_locked, true, __ATOMIC_ACQUIRE);)
    let_others_run(turn++);
  return shard;
}

static struct shard *shard_of(uint64_t key) { return &shards[hash_of(key) >> (64 - SHARD_BITS)]; }

void empty_pools(void) {
  for (struct shard *shard = shards; shard < shards + (1 << SHARD_BITS); shard++) {
    lock_shard(shard);
    if (shard->entries) unmap_own_memory(shard->entries, shard->capacity * sizeof *shard->entries);
    memset(&shard->entries, 0, sizeof *shard - offsetof(struct shard, entries));
    STORE_RELEASE(shard->is_locked, false);
  }
  for (unsigned pool = 0; pool < POOL_CAPACITY; pool++) STORE(pools[pool].is_disproved, false);
}

// Returns the key's entry, or the empty one where it belongs.
static struct entry *entry_for(const struct shard *shard, uint64_t key) {
  size_t mask = shard->capacity - 1, at = hash_of(key) & mask;
  while (shard->entries[at].inverted_key && shard->entries[at].inverted_key != ~key)
    at = (at + 1) & mask;
  return &shard->entries[at];
}

static bool make_room(struct shard *shard) {
  if (4 * shard->used < 3 * shard->capacity) return true;
  struct entry *old = shard->entries;
  size_t old_capacity = shard->capacity, capacity = 2 * old_capacity ?: FIRST_ENTRIES;
  struct entry *entries = map_own_memory(capacity * sizeof *entries);
  if (!entries) return false;
  shard->entries = entries;
  shard->capacity = capacity;
  for (size_t at = 0; at < old_capacity; at++)
    if (old[at].inverted_key) *entry_for(shard, ~old[at].inverted_key) = old[at];
  if (old) unmap_own_memory(old, old_capacity * sizeof *old);
  return true;
}

// Moves later entries back into the gap, so that no search ends too soon.
static void erase(struct shard *shard, struct entry *entry) {
  size_t mask = shard->capacity - 1, gap = (size_t)(entry - shard->entries);
  for (size_t at = (gap + 1) & mask; shard->entries[at].inverted_key; at = (at + 1) & mask) {
    size_t home = hash_of(~shard->entries[at].inverted_key) & mask;
    if (((at - home) & mask) < ((at - gap) & mask)) continue;
    shard->entries[gap] = shard->entries[at];
    gap = at;
  }
  shard->entries[gap] = (struct entry){0};
}

// Only the holder of a shard's lock writes to it, and a checkpoint tolerates a stale value.
#define RAISE(place, amount) STORE(place, (place) + (amount))

static void count(struct shard *shard, unsigned pool, size_t bytes, int64_t sign) {
  struct count *class = &shard->classes[class_of(bytes)];
  RAISE(class->blocks, sign);
  RAISE(class->bytes, sign * (int64_t)bytes);
  RAISE(shard->tallies[pool].bytes, sign * (int64_t)bytes);
  shard->used += (size_t)sign;
}

static bool is_counted(unsigned pool) {
  return pool && pool < LOAD_ACQUIRE(pool_count) && !LOAD(pools[pool].is_disproved) && observing();
}

void add_pool_block(unsigned pool, const void *block, size_t bytes, void *call_point) {
  if (!block || !bytes || !is_counted(pool)) return;
  uint64_t key = key_of(pool, block);
  struct shard *shard = lock_shard(shard_of(key));
  bool is_conflict = false;
  if (make_room(shard)) {
    struct entry *entry = entry_for(shard, key);
    if ((is_conflict = entry->inverted_key)) count(shard, pool, entry->bytes, -1);
    *entry = (struct entry){~key, bytes};
    count(shard, pool, bytes, 1);
    RAISE(shard->tallies[pool].added, 1);
    RAISE(shard->tallies[pool].conflicts, is_conflict);
  } else {
    STORE(pools[pool].is_disproved, true);
  }
  STORE_RELEASE(shard->is_locked, false);
  if (is_conflict && maybe_sampled((void *)key)) forget_sample(key, NULL);
  unsigned size_class = CLASS_POOL + class_of(bytes);
  if (next_random(&self.random) >= LOAD(thresholds[size_class])) return;
  uint8_t growing_pool = self.pool;
  self.pool = (uint8_t)pool;
  consider_sample((void *)key, bytes, size_class, (uintptr_t)call_point);
  self.pool = growing_pool;
}

size_t remove_pool_block(unsigned pool, const void *block) {
  if (!block || !is_counted(pool)) return 0;
  uint64_t key = key_of(pool, block);
  struct shard *shard = lock_shard(shard_of(key));
  struct entry *entry = shard->capacity ? entry_for(shard, key) : NULL;
  size_t bytes = entry ? entry->bytes : 0;
  if (bytes) {
    erase(shard, entry);
    count(shard, pool, bytes, -1);
    RAISE(shard->tallies[pool].removed, 1);
  } else {
    RAISE(shard->tallies[pool].unknown, 1);
  }
  STORE_RELEASE(shard->is_locked, false);
  if (bytes && maybe_sampled((void *)key)) forget_sample(key, NULL);
  return bytes;
}

static enum pool_state judge_hook(unsigned pool, const struct tally *total) {
  if (total->conflicts > ALLOWED_CONFLICTS + total->removed / RELEASES_PER_ALLOWED_CONFLICT)
    STORE(pools[pool].is_disproved, true);
  if (LOAD(pools[pool].is_disproved)) return POOL_DISPROVED;
  if (!pools[pool].is_hooked) return POOL_UNKNOWN;
  bool are_distinct = !total->conflicts && total->added >= DISTINCT_BLOCKS_AS_PROOF;
  return total->removed > total->conflicts || are_distinct ? POOL_PROVEN : POOL_UNPROVEN;
}

// Fills in the pools' share of a checkpoint, and says which are trusted. The lock must be held.
void count_pools(struct checkpoint *checkpoint) {
  if (pool_count == 1) return;
  struct tally totals[POOL_CAPACITY] = {0};
  for (const struct shard *shard = shards; shard < shards + (1 << SHARD_BITS); shard++) {
    for (unsigned size_class = 0; size_class < HEAP_CLASSES; size_class++) {
      checkpoint->totals[CLASS_POOL + size_class].blocks += LOAD(shard->classes[size_class].blocks);
      checkpoint->totals[CLASS_POOL + size_class].bytes += LOAD(shard->classes[size_class].bytes);
    }
    for (unsigned pool = 1; pool < pool_count; pool++) {
      totals[pool].added += LOAD(shard->tallies[pool].added);
      totals[pool].removed += LOAD(shard->tallies[pool].removed);
      totals[pool].conflicts += LOAD(shard->tallies[pool].conflicts);
      checkpoint->unknown_pool_blocks += LOAD(shard->tallies[pool].unknown);
      checkpoint->pool_bytes[pool] += LOAD(shard->tallies[pool].bytes);
    }
  }
  for (unsigned pool = 1; pool < pool_count; pool++)
    shared->header.pool_states[pool] = judge_hook(pool, &totals[pool]);
}

int leakhunt_pool_named(const char *name) {
  int saved_errno = errno;
  unsigned pool = name && *name && observing() ? number_pool(name, true) : 0;
  errno = saved_errno;
  return (int)pool;
}

void leakhunt_pool_add_block(int pool, const void *block, size_t bytes) {
  add_pool_block((unsigned)pool, block, bytes, __builtin_return_address(0));
}

void leakhunt_pool_remove_block(int pool, const void *block) {
  remove_pool_block((unsigned)pool, block);
}

void leakhunt_pool_begin_growth(int pool) {
  self.pool = (unsigned)pool < LOAD_ACQUIRE(pool_count) ? (uint8_t)pool : 0;
  self.pool_frame = 0;
}

void leakhunt_pool_end_growth(void) { self.pool = 0; }
