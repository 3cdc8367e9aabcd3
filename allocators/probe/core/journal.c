// Writes the journal, which carries stacks, modules and checkpoints to the supervisor.
//
// The file is opened anew for each write, since a program may close any descriptor that it
// finds. It comes in numbered segments, so that the supervisor can delete what it has read.
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

enum {
  BUFFER_BYTES = 64 << 10,
  // A live service fills one of two such buffers while its watcher writes the other out.
  SERVICE_BUFFER_BYTES = 384 << 10,
  SEGMENT_BYTES = 1 << 20,
  // The spool is memory, which a judge that has died or hangs must not make a service fill.
  MOST_UNREAD_SEGMENTS = 8,
};

struct batch {
  const char *data;
  size_t bytes;
};

static char *buffer, *spare_buffer;
static size_t capacity_bytes;
PER_RECORDING static size_t buffered_bytes, segment_bytes;
PER_RECORDING static unsigned segment;

void start_journal(void) {
  capacity_bytes = policy.spares_service ? SERVICE_BUFFER_BYTES : BUFFER_BYTES;
  buffer = reserve_table(capacity_bytes);
  spare_buffer = policy.spares_service ? reserve_table(capacity_bytes) : buffer;
}

static const char *path_of(unsigned number) {
  static char path[4200];
  // This may run on a signal handler's small stack, of which snprintf would take 2 KiB.
  strcpy(append_number(stpcpy(stpcpy(path, file_stem), "."), number), ".journal");
  return path;
}

static bool may_write(size_t bytes) {
  bool is_unread = policy.spares_service && segment >= MOST_UNREAD_SEGMENTS &&
                   !syscall(SYS_faccessat, AT_FDCWD, path_of(segment - MOST_UNREAD_SEGMENTS), F_OK);
  return !shared->header.journal_broken && !is_unread && may_write_file_of(segment_bytes + bytes);
}

static void write_batch(void *argument) {
  const struct batch *batch = argument;
  int flags = O_WRONLY | O_CREAT | O_APPEND;
  long file = may_write(batch->bytes) ? open_privately(path_of(segment), flags) : -1;
  size_t written = 0;
  while (file >= 0 && written < batch->bytes) {
    long count = syscall(SYS_write, file, batch->data + written, batch->bytes - written);
    if (count <= 0) break;
    written += (size_t)count;
  }
  if (file >= 0) syscall(SYS_close, file);
  // After a gap nothing could be parsed, so the journal ends here and the header says so.
  if (written < batch->bytes) shared->header.journal_broken = true;
  if ((segment_bytes += written) >= SEGMENT_BYTES) {
    segment++;
    segment_bytes = 0;
  }
}

void flush_journal(void) {
  struct batch batch = {buffer, buffered_bytes};
  if (!batch.bytes) return;
  char *next = spare_buffer;
  spare_buffer = buffer;
  buffer = next;
  buffered_bytes = 0;
  unlock_in_service();
  with_own_descriptors(write_batch, &batch);
  relock_in_service();
}

// The rest of the room is for a checkpoint, and for the names of libraries and routes.
bool is_journal_crowded(void) {
  return policy.spares_service && buffered_bytes > SERVICE_BUFFER_BYTES / 4 * 3;
}

static void make_room(void) {
  if (!policy.spares_service) return flush_journal();
  shared->header.journal_broken = true;
  buffered_bytes = 0;
}

void journal_bytes(const void *data, size_t bytes) {
  while (bytes) {
    size_t room = capacity_bytes - buffered_bytes, part = bytes < room ? bytes : room;
    memcpy(buffer + buffered_bytes, data, part);
    buffered_bytes += part;
    data = (const char *)data + part;
    bytes -= part;
    if (buffered_bytes == capacity_bytes) make_room();
  }
}

void begin_record(enum record_type type, size_t bytes) {
  uint32_t head[2] = {type, (uint32_t)bytes};
  journal_bytes(head, sizeof head);
}
