// The memory of the tables. It starts private, and becomes a file that the supervisor maps too.
//
// The probe's private tables lie in the same file as the shared ones. The file is sparse, and
// each chunk is made resident before it is used. So the probe's memory is known exactly, and is
// easily taken out of RSS.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

enum { PRIVATE_TABLE_BYTES = 4 << 20, CHUNK_BYTES = 64 << 10, EXEC_LIMIT = 1000 };
#define MAPPED_BYTES ((sizeof(struct shared) + PRIVATE_TABLE_BYTES + 0xffff) & ~0xffffull)
#define CHUNKS (MAPPED_BYTES / CHUNK_BYTES)

struct shared *shared;
char spool_folder[4096];
PER_RECORDING char file_stem[4160];
pid_t tables_pid;

PER_RECORDING static char path[4200];
PER_RECORDING static size_t reserved_bytes;
PER_RECORDING static bool is_shared, is_chunk_used[CHUNKS];

// A store to a page that a full disk cannot supply would be a SIGBUS. When the kernel makes the
// store, in any system call that has a result to write, it is only an error.
static bool make_resident(char *chunk) {
  for (char *page = chunk; page < chunk + CHUNK_BYTES; page += getpagesize()) {
    if (syscall(SYS_clock_getres, CLOCK_MONOTONIC, page)) return false;
    memset(page, 0, sizeof(struct timespec));
  }
  return true;
}

static void use_range(const void *start, size_t bytes) {
  size_t offset = (size_t)((const char *)start - (char *)shared);
  for (size_t chunk = offset / CHUNK_BYTES; chunk * CHUNK_BYTES < offset + bytes; chunk++) {
    if (is_chunk_used[chunk]) continue;
    is_chunk_used[chunk] = true;
    char *address = (char *)shared + chunk * CHUNK_BYTES;
    int saved_errno = errno;
    if (is_shared && !make_resident(address)) {
      // The recording ends here, as it does if the journal finds no room. The program goes on.
      shared->header.journal_broken = true;
      syscall(SYS_mmap, address, CHUNK_BYTES, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE, -1, 0);
    }
    errno = saved_errno;
    STORE(shared->header.probe_bytes, shared->header.probe_bytes + CHUNK_BYTES);
  }
}

void grow_table(void *table, size_t entry_bytes, int64_t count, int64_t *count_in_file) {
  use_range((char *)table + (size_t)(count - 1) * entry_bytes, entry_bytes);
  if (!shared->header.journal_broken) STORE_RELEASE(*count_in_file, count);
}

// Until they are shared, the tables have only the few pages that have been touched.
int64_t tables_resident_bytes(void) {
  return LOAD(is_shared) ? LOAD(shared->header.probe_bytes) : 0;
}

// In a forked child they replace the parent's, at the same address.
bool map_blank_tables(void) {
  long address = syscall(SYS_mmap, shared, MAPPED_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | (shared ? MAP_FIXED : 0), -1, 0);
  if (address == -1) return false;
  shared = (struct shared *)address;
  shared->header.slots_used = 1;
  return true;
}

void *reserve_table(size_t bytes) {
  size_t start = ((sizeof(struct shared) + 63) & ~(size_t)63) + reserved_bytes;
  reserved_bytes += (bytes + 63) & ~(size_t)63;
  if (start + bytes > MAPPED_BYTES) abort();  // the sizes are constants: any run shows this mistake
  use_range((char *)shared + start, bytes);
  return (char *)shared + start;
}

PER_PROCESS int64_t own_mapped_bytes;

static int64_t in_whole_pages(size_t bytes) {
  size_t page_mask = (size_t)getpagesize() - 1;
  return (int64_t)((bytes + page_mask) & ~page_mask);
}

void *map_own_memory(size_t bytes) {
  int saved_errno = errno;
  long address = syscall(SYS_mmap, NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (address != -1) {
    madvise((void *)address, bytes, MADV_DONTFORK);
    ADD(own_mapped_bytes, in_whole_pages(bytes));
  }
  errno = saved_errno;
  return address == -1 ? NULL : (void *)address;
}

void unmap_own_memory(void *start, size_t bytes) {
  syscall(SYS_munmap, start, bytes);
  ADD(own_mapped_bytes, -in_whole_pages(bytes));
}

// Files are named by process and exec, so that an exec does not overwrite what came before.
// The supervisor deletes those that it has read, and takes the next number's file for an exec.
bool claim_file(void) {
  long file = -1;
  for (int exec = 0; file < 0 && exec < EXEC_LIMIT; exec++) {
    snprintf(path, sizeof path, "%s/%d-%d.tables", spool_folder, getpid(), exec + 1);
    if (syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0) continue;
    snprintf(file_stem, sizeof file_stem, "%s/%d-%d", spool_folder, getpid(), exec);
    snprintf(path, sizeof path, "%s.tables", file_stem);
    file = open_privately(path, O_RDWR | O_CREAT | O_EXCL);
    if (file < 0 && errno != EEXIST) return false;
  }
  return file >= 0 && syscall(SYS_close, file) == 0;
}

// A write past the program's own limit on the size of a file would end it with SIGXFSZ.
bool may_write_file_of(size_t bytes) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur >= bytes;
}

static bool write_used_chunks(long file) {
  for (size_t at = 0; at < MAPPED_BYTES; at += CHUNK_BYTES)
    if (is_chunk_used[at / CHUNK_BYTES] &&
        syscall(SYS_pwrite64, file, (char *)shared + at, CHUNK_BYTES, at) != CHUNK_BYTES)
      return false;
  return !syscall(SYS_ftruncate, file, MAPPED_BYTES);
}

// Counts that other threads change meanwhile are lost, which only shifts their level.
static void move_to_file(void *result) {
  long file = may_write_file_of(MAPPED_BYTES) ? open_privately(path, O_RDWR) : -1;
  if (file < 0) return;
  use_range(shared, offsetof(struct shared, sites));
  bool is_moved =
      write_used_chunks(file) && syscall(SYS_mmap, shared, MAPPED_BYTES, PROT_READ | PROT_WRITE,
                                         MAP_SHARED | MAP_FIXED, file, 0) != -1;
  if (!is_moved) syscall(SYS_ftruncate, file, 0);
  syscall(SYS_close, file);
  *(bool *)result = is_moved;
  if (!is_moved) return;
  madvise(shared, MAPPED_BYTES, MADV_NOHUGEPAGE);
  for (size_t at = 0; at < MAPPED_BYTES; at += (size_t)getpagesize())
    if (is_chunk_used[at / CHUNK_BYTES]) (void)LOAD(((char *)shared)[at]);
}

// Names and maps a live service's file, and gives it the pages that are in use so far.
static void prepare_file(void *result) {
  long file = may_write_file_of(MAPPED_BYTES) && claim_file() ? open_privately(path, O_RDWR) : -1;
  if (file < 0) return;
  long address =
      syscall(SYS_ftruncate, file, MAPPED_BYTES)
          ?: syscall(SYS_mmap, NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  syscall(SYS_close, file);
  if (address == -1) return;
  char *copy = *(char **)result = (char *)address;
  madvise(copy, MAPPED_BYTES, MADV_NOHUGEPAGE);
  for (size_t at = 0; at < MAPPED_BYTES; at += CHUNK_BYTES)
    if (LOAD(is_chunk_used[at / CHUNK_BYTES]) && !make_resident(copy + at)) break;
}

// With the lock held. A few more chunks may have come into use since the file was prepared.
static bool copy_used_chunks(char *copy) {
  unsigned char is_touched[CHUNK_BYTES / 4096];
  size_t page_bytes = (size_t)getpagesize();
  for (size_t at = 0; at < MAPPED_BYTES; at += CHUNK_BYTES) {
    if (!is_chunk_used[at / CHUNK_BYTES]) continue;
    bool is_ready = !mincore(copy + at, CHUNK_BYTES, is_touched) &&
                    is_touched[CHUNK_BYTES / page_bytes - 1] & 1;
    if (!is_ready && !make_resident(copy + at)) return false;
    memcpy(copy + at, (char *)shared + at, CHUNK_BYTES);
  }
  return syscall(SYS_mremap, copy, MAPPED_BYTES, MAPPED_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED,
                 shared) != -1;
}

// Does all that could wait for a disk before it takes the lock.
static bool share_services_tables(void) {
  char *copy = NULL;
  enter_probe();
  lock_tables();
  use_range(shared, offsetof(struct shared, sites));
  unlock_tables();
  if (!LOAD(board->is_full)) with_own_descriptors(prepare_file, &copy);
  lock_tables();
  STORE(is_shared, copy && copy_used_chunks(copy));
  if (is_shared) {
    recount_slots();
    flush_journal();
  }
  bool is_ready = is_shared && !shared->header.journal_broken;
  unlock_tables();
  if (copy && !is_shared) syscall(SYS_munmap, copy, MAPPED_BYTES);
  if (is_ready)
    STORE_RELEASE(shared->header.layout_checksum, LAYOUT_CHECKSUM);
  else if (*path)
    syscall(SYS_unlinkat, AT_FDCWD, path, 0);
  leave_probe();
  if (!is_ready) stop_recording();
  return is_ready;
}

// Moves the tables into the shared file. If there is no room, the process goes on unrecorded.
bool share_tables(void) {
  if (LOAD(is_shared) || !recording) return recording;
  if (policy.spares_service) return self.is_watcher && share_services_tables();
  int saved_errno = errno;
  enter_probe();
  lock_tables();
  bool is_moved = false;
  if (!is_shared && !LOAD(board->is_full)) with_own_descriptors(move_to_file, &is_moved);
  if (!is_shared && (recording = is_moved)) {
    STORE(is_shared, true);
    recount_slots();
    flush_journal();
    // Tables mean nothing without the facts that the journal begins with.
    if ((recording = !shared->header.journal_broken))
      STORE_RELEASE(shared->header.layout_checksum, LAYOUT_CHECKSUM);
  }
  unlock_tables();
  leave_probe();
  errno = saved_errno;
  return recording;
}
