// Notices the objects of shared memory that the program makes, and the new names that it gives
// them.
#include "core/shm.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

// The child of a vfork shares this memory, but must leave the tables alone.
static bool is_followed(void) { return observing() && getpid() == tables_pid; }

// Reads an open file's path from the root, which has no links in it.
static bool read_path(long descriptor, char *path) {
  char link[40];
  *append_number(stpcpy(link, "/proc/self/fd/"), (unsigned)descriptor) = 0;
  long bytes = syscall(SYS_readlinkat, AT_FDCWD, link, path, SHM_PATH_BYTES - 1);
  path[bytes > 0 ? bytes : 0] = 0;
  // The agent's messages are not the user's. The spool's name is random, wherever it is mounted.
  return bytes > 0 && !strstr(path, strrchr(spool_folder, '/') ?: spool_folder);
}

enum claim {
  MAKES,    // its line is to blame, unless an earlier one is
  APPENDS,  // the same, but it takes the place of a line of start-up
  RENAMES,  // the same as MAKES, and it has a new path
  LINKS,    // it has a new path, but adds no memory if it is another's
};

static void claim(struct shm_object *object, enum claim how) {
  enter_probe();
  lock_tables();
  measure_shm_if_due();
  struct shm_object *known = find_shm(object->device, object->inode);
  bool needs_site =
      known ? how == APPENDS && is_from_start_up(known) && current_iteration() >= 0 : how != LINKS;
  if (known) known->is_settled = false;
  if (known && how >= RENAMES) move_shm(known, object->path, "");
  unlock_tables();
  if (needs_site) {
    add_shm(object, lock_and_find_site(DOMAIN_SHM));
    unlock_tables();
  }
  leave_probe();
}

static COLD void claim_file_at(long descriptor, const struct stat *status, enum claim how) {
  int64_t bytes = status->st_blocks * STAT_BLOCK_BYTES;
  struct shm_object object = {.device = status->st_dev,
                              .inode = status->st_ino,
                              .bytes = bytes,
                              .foreign_bytes = status->st_nlink && how != RENAMES ? bytes : 0,
                              .weight = 1,
                              .found_by = status->st_nlink ? BY_NAME : BY_DESCRIPTOR};
  if (!read_path(descriptor, object.path)) return;
  char *ending = status->st_nlink ? NULL : strrchr(object.path, ' ');
  if (ending) *ending = 0;  // the kernel adds " (deleted)"
  claim(&object, how);
}

// Opening a file to read it, or to attach to another's segment, makes nothing ours.
void note_opened_file(int descriptor, int flags) {
  if (!(flags & (O_CREAT | O_WRONLY)) && (flags & O_TMPFILE) != O_TMPFILE) return;
  int saved_errno = errno;
  struct stat status;
  if (stat_if_shm(descriptor, &status) && is_followed())
    claim_file_at(descriptor, &status, flags & O_APPEND ? APPENDS : MAKES);
  errno = saved_errno;
}

// An object with no name lives as long as its mappings do, whichever process made it.
void note_mapped_file(int descriptor) {
  int saved_errno = errno;
  struct stat status;
  if (stat_if_shm(descriptor, &status) && !status.st_nlink && is_followed())
    claim_file_at(descriptor, &status, MAKES);
  errno = saved_errno;
}

// Before glibc 2.34 it is in librt, which an extension may load where RTLD_NEXT does not look.
EXPORT int shm_open(const char *name, int flags, mode_t mode) {
  __typeof__(&shm_open) original = NEXT(shm_open);
  if (!original) original = dlsym(dlopen("librt.so.1", RTLD_LAZY), "shm_open");
  return opened_file(original(name, flags, mode), flags);
}

static COLD void claim_segment(int id) {
  struct shmid_ds status;
  if (shmctl(id, IPC_STAT, &status) || status.shm_cpid != tables_pid) return;
  struct shm_object object = {
      .device = SYSTEM_V, .inode = (uint64_t)id, .weight = 1, .path = "System V segments"};
  claim(&object, MAKES);
}

EXPORT int shmget(key_t key, size_t bytes, int flags) {
  int id = NEXT(shmget)(key, bytes, flags), saved_errno = errno;
  if (id >= 0 && is_followed()) claim_segment(id);
  errno = saved_errno;
  return id;
}

// Asks about each device only once in a while, since a network filesystem would ask its server.
static bool is_in_tmpfs(long descriptor, dev_t device) {
  static uint64_t answers[16];  // a device, and the answer in the lowest bit
  if (major(device)) return false;
  uint64_t *place = &answers[minor(device) % 16], answer = LOAD(*place);
  if (answer >> 1 != device) {
    struct statfs filesystem;
    answer =
        device << 1 | (!fstatfs((int)descriptor, &filesystem) && filesystem.f_type == TMPFS_MAGIC);
    STORE(*place, answer);
  }
  return answer & 1;
}

// Returns a descriptor that only names it, or -1 if it is not in a tmpfs. No lock is held, and the
// program's own call looks up the same path, so this waits for no server that that would not.
// Unlike any other, such a descriptor can be closed without releasing the program's file locks.
static long open_if_in_tmpfs(int at, const char *path, struct stat *status) {
  long file = syscall(SYS_openat, at, path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
  if (file < 0 || (!fstat((int)file, status) && is_in_tmpfs(file, status->st_dev))) return file;
  syscall(SYS_close, file);
  return -1;
}

struct move {
  bool is_followed;
  char folder[SHM_PATH_BYTES];  // the old path, if it is a folder that moves
};

static void begin_move(struct move *move, int at, const char *path) {
  int saved_errno = errno;
  struct stat status;
  long file = is_followed() ? open_if_in_tmpfs(at, path, &status) : -1;
  if ((move->is_followed = file >= 0)) {
    if (!S_ISDIR(status.st_mode) || !read_path(file, move->folder)) move->folder[0] = 0;
    syscall(SYS_close, file);
    ADD(shm_moves_under_way, 1);
  }
  errno = saved_errno;
}

static COLD void move_folder(const char *from, long descriptor) {
  char to[SHM_PATH_BYTES];
  size_t length = strlen(from);
  if (!read_path(descriptor, to) || !strcmp(from, to)) return;
  enter_probe();
  lock_tables();
  FOR_EACH_SHM(object) {
    if (!strncmp(object->path, from, length) && object->path[length] == '/')
      move_shm(object, to, object->path + length);
  }
  measure_shm_if_due();
  unlock_tables();
  leave_probe();
}

// Whoever made a file loses sight of it when another process renames it, so that one takes it on.
static int end_move(struct move *move, int result, int at, const char *path) {
  if (!move->is_followed) return result;
  int saved_errno = errno;
  struct stat status;
  long file = result ? -1 : open_if_in_tmpfs(at, path, &status);
  if (file >= 0) {
    if (*move->folder) move_folder(move->folder, file);
    if (S_ISREG(status.st_mode)) claim_file_at(file, &status, RENAMES);
    syscall(SYS_close, file);
  }
  ADD(shm_moves_under_way, -1);
  errno = saved_errno;
  return result;
}

#define MOVE(name, parameters, from_at, to_at, ...)             \
  EXPORT int name parameters {                                  \
    struct move move;                                           \
    begin_move(&move, from_at, from);                           \
    return end_move(&move, NEXT(name)(__VA_ARGS__), to_at, to); \
  }

MOVE(rename, (const char *from, const char *to), AT_FDCWD, AT_FDCWD, from, to)
MOVE(renameat, (int from_at, const char *from, int to_at, const char *to), from_at, to_at, from_at,
     from, to_at, to)
MOVE(renameat2, (int from_at, const char *from, int to_at, const char *to, unsigned flags), from_at,
     to_at, from_at, from, to_at, to, flags)

// A new link is most often the name that a finished file keeps.
static int linked(int result, int at, const char *path) {
  int saved_errno = errno;
  struct stat status;
  long file = !result && count_shm() && is_followed() ? open_if_in_tmpfs(at, path, &status) : -1;
  if (file >= 0) {
    claim_file_at(file, &status, LINKS);
    syscall(SYS_close, file);
  }
  errno = saved_errno;
  return result;
}

EXPORT int link(const char *from, const char *to) {
  return linked(NEXT(link)(from, to), AT_FDCWD, to);
}

EXPORT int linkat(int from_at, const char *from, int to_at, const char *to, int flags) {
  return linked(NEXT(linkat)(from_at, from, to_at, to, flags), to_at, to);
}
