// Asks the kernel whether each object of shared memory still exists, and how much it occupies.
//
// Only paths in a tmpfs are looked up, and no object is opened, so nothing here waits for a
// server or keeps an object alive.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "shm.h"

// Beyond this many, the files that did not change last time take turns at being looked up.
enum { LOOKED_UP_AT_ONCE = 4096 };

// Only shared memory has seals. Unlike fstat or fstatfs, asking for them calls no filesystem.
bool stat_if_shm(int descriptor, struct stat *status) {
  return syscall(SYS_fcntl, descriptor, F_GET_SEALS) >= 0 && !fstat(descriptor, status);
}

bool find_by_name(struct shm_object *object) {
  struct stat status;
  bool is_found = object->found_by == BY_NAME && !lstat(object->path, &status) &&
                  status.st_dev == object->device && status.st_ino == object->inode;
  if (is_found) object->bytes = status.st_blocks * STAT_BLOCK_BYTES;
  object->found_by = is_found ? BY_NAME : NOT_FOUND;
  return is_found;
}

// Returns how many it found.
static unsigned find_by_descriptors(unsigned wanted) {
  unsigned found = 0;
  struct stat status;
  for (int descriptor = 0; descriptor <= LOAD(highest_descriptor) && found < wanted; descriptor++) {
    if (!stat_if_shm(descriptor, &status)) continue;
    struct shm_object *object = find_shm(status.st_dev, status.st_ino);
    if (!object || object->found_by) continue;
    object->bytes = status.st_blocks * STAT_BLOCK_BYTES;
    object->found_by = BY_DESCRIPTOR;
    found++;
  }
  return found;
}

static char *after_fields(char *line, int count) {
  while (count--) {
    line += strspn(line, " ");
    line += strcspn(line, " ");
  }
  return line;
}

// A mapping keeps all of its object alive, even if it shows only a part.
static void take_mapping(char *line) {
  uintptr_t start = strtoull(line, &line, 16), end = strtoull(line + 1, &line, 16);
  unsigned major_number = (unsigned)strtoul(after_fields(line, 2), &line, 16);
  uint64_t device = makedev(major_number, (unsigned)strtoul(line + 1, &line, 16));
  struct shm_object *object = find_shm(device, strtoull(line, NULL, 10));
  if (!object || (object->found_by && object->found_by != BY_MAPPING)) return;
  object->found_by = BY_MAPPING;
  int64_t bytes = (int64_t)(end - start) > object->bytes ? resident_bytes(start, end - start) : 0;
  if (bytes > object->bytes) object->bytes = bytes;
}

static void take_segment(char *line) {
  enum { FIELDS_FROM_ID_TO_RSS = 12 };
  char *id = after_fields(line, 1);
  struct shm_object *object = find_shm(SYSTEM_V, strtoull(id, &line, 10));
  if (!object || line == id) return;  // the heading has no number
  object->bytes = strtoll(after_fields(line, FIELDS_FROM_ID_TO_RSS), &line, 10);
  object->bytes += strtoll(line, NULL, 10);  // in swap
  object->found_by = BY_NAME;
}

struct listing {
  const char *path;
  void (*take_line)(char *);
};

// A long line is cut short, since its numbers come first.
static void read_lines(void *argument) {
  const struct listing *listing = argument;
  static char chunk[4096], line[256];
  long file = open_privately(listing->path, O_RDONLY);
  if (file < 0) return;
  size_t length = 0;
  for (long bytes; (bytes = syscall(SYS_read, file, chunk, sizeof chunk)) > 0;)
    for (long at = 0; at < bytes; at++)
      if (chunk[at] == '\n') {
        line[length] = 0;
        length = 0;
        listing->take_line(line);
      } else if (length < sizeof line - 1) {
        line[length++] = chunk[at];
      }
  syscall(SYS_close, file);
}

void search_for_shm(bool is_thorough) {
  static unsigned turn;
  unsigned turns = is_thorough ? 1 : 1 + count_shm() / LOOKED_UP_AT_ONCE, nameless = 0;
  bool has_segments = false;
  turn++;
  FOR_EACH_SHM(object) {
    bool may_wait = object->found_by == BY_NAME && object->is_settled;
    if (object->device == SYSTEM_V) {
      object->found_by = NOT_FOUND;
      has_segments = true;
    } else if (!may_wait || (mix(0, object->inode) + turn) % turns == 0) {
      nameless += !find_by_name(object);
    }
  }
  if (find_by_descriptors(nameless) < nameless)
    with_own_descriptors(read_lines, &(struct listing){"/proc/self/maps", take_mapping});
  if (has_segments)
    with_own_descriptors(read_lines, &(struct listing){"/proc/sysvipc/shm", take_segment});
}
