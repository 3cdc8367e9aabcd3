// Writes the journal, which carries stacks, modules and checkpoints to the supervisor.
//
// The file is opened anew for each write, since a program may close any descriptor that it
// finds. It comes in numbered segments, so that the supervisor can delete what it has read.
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

enum { BUFFER_BYTES = 64 << 10, SEGMENT_BYTES = 1 << 20 };

static char *buffer;
PER_PROCESS static size_t buffered_bytes, segment_bytes;
PER_PROCESS static unsigned segment;

void start_journal(void) { buffer = reserve_table(BUFFER_BYTES); }

static long open_segment(void) {
  static char path[4200];
  // This may run on a signal handler's small stack, of which snprintf would take 2 KiB.
  strcpy(append_number(stpcpy(stpcpy(path, file_stem), "."), segment), ".journal");
  return open_privately(path, O_WRONLY | O_CREAT | O_APPEND);
}

static void write_buffer(void *unused) {
  (void)unused;
  bool broken = shared->header.journal_broken;
  long file = broken || !may_write_file_of(segment_bytes + buffered_bytes) ? -1 : open_segment();
  size_t written = 0;
  while (file >= 0 && written < buffered_bytes) {
    long count = syscall(SYS_write, file, buffer + written, buffered_bytes - written);
    if (count <= 0) break;
    written += (size_t)count;
  }
  if (file >= 0) syscall(SYS_close, file);
  // After a gap nothing could be parsed, so the journal ends here and the header says so.
  if (written < buffered_bytes) shared->header.journal_broken = true;
  buffered_bytes = 0;
  if ((segment_bytes += written) >= SEGMENT_BYTES) {
    segment++;
    segment_bytes = 0;
  }
}

void flush_journal(void) {
  if (buffered_bytes) with_own_descriptors(write_buffer, NULL);
}

void journal_bytes(const void *data, size_t bytes) {
  while (bytes) {
    size_t room = BUFFER_BYTES - buffered_bytes, part = bytes < room ? bytes : room;
    memcpy(buffer + buffered_bytes, data, part);
    buffered_bytes += part;
    data = (const char *)data + part;
    bytes -= part;
    if (buffered_bytes == BUFFER_BYTES) flush_journal();
  }
}

void begin_record(enum record_type type, size_t bytes) {
  uint32_t head[2] = {type, (uint32_t)bytes};
  journal_bytes(head, sizeof head);
}
