// Shared memory: files in a tmpfs, memfds and System V segments. Each is an "object" here.
#pragma once

#include <sys/stat.h>

#include "probe.h"

#pragma GCC visibility push(hidden)

enum { SHM_PATH_BYTES = 1024, STAT_BLOCK_BYTES = 512 };

#define SYSTEM_V UINT64_MAX  // stands for a segment's device, and its id for its inode

enum found_by { NOT_FOUND, BY_NAME, BY_DESCRIPTOR, BY_MAPPING };

// In the table and in a will, an object is cut off after the end of its path.
struct shm_object {
  uint64_t device, inode;
  int64_t bytes;          // that it occupied when it was last found
  int64_t foreign_bytes;  // those that it had before this process opened it
  int64_t iteration;
  uint32_t site, weight, thread_id;
  uint32_t sample;  // 0 while it occupies nothing
  uint16_t record_bytes, request;
  uint8_t counted_by;  // what `iteration` is a count of
  uint8_t found_by, route;
  bool is_settled, is_replaced, was_missed;
  char path[SHM_PATH_BYTES];
};

// ---- shm_table.c, with the lock held

#define FOR_EACH_SHM(object) \
  for (struct shm_object *object = next_shm(NULL); object; object = next_shm(object))

extern int shm_moves_under_way;

struct shm_object *next_shm(struct shm_object *object);
struct shm_object *find_shm(uint64_t device, uint64_t inode);
unsigned count_shm(void);
void add_shm(struct shm_object *object, uint32_t site);
void move_shm(const struct shm_object *object, const char *start, const char *rest);
bool is_from_start_up(const struct shm_object *object);
void measure_shm_if_due(void);

// ---- shm_search.c

bool stat_if_shm(int descriptor, struct stat *status);
bool find_by_name(struct shm_object *object);
void search_for_shm(bool is_thorough);  // with the lock held

// ---- shm_wills.c, with the lock held

void add_to_will(const struct shm_object *object);
void shorten_will(const char *records, size_t bytes);
void inherit_from_orphans(void);

#pragma GCC visibility pop
