// Stands in for NVIDIA's driver on a machine with two devices, under both of its libraries' names.
//
// A workload loads it as libcuda.so.1 and calls hold(). nvidia-ml-py loads it as
// libnvidia-ml.so.1. They meet in the file $STAND_IN_GPU_TABLE. $STAND_IN_GPU_FAULT names a way
// for the driver to be unhelpful. With hang-CALL, that call of NVML's never returns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GOOD_SURVEYS = 5 };  // before the faults that strike in the middle of a run
enum { DEVICES = 2, SLOTS = 256, INSTANCE_BIT = 16, HOST_PID_OFFSET = 5000000 };
enum {
  SUCCESS = 0,
  NOT_SUPPORTED = 3,
  NO_PERMISSION = 4,
  NOT_FOUND = 6,
  INSUFFICIENT_SIZE = 7,
  DRIVER_NOT_LOADED = 9,
  GPU_IS_LOST = 15,
};

struct process_info {
  unsigned pid;
  unsigned long long used_bytes;
  unsigned gpu_instance, compute_instance;
};

static struct {
  _Atomic uint64_t surveys, slots_used;
  struct {
    _Atomic uint64_t pid, bytes[DEVICES];
  } slots[SLOTS];
} *table;

static bool has_fault(const char *name) {
  const char *fault = getenv("STAND_IN_GPU_FAULT");
  return fault && !strcmp(fault, name);
}

// Only the copy that is loaded as NVML hangs, and never the workload's.
static void hang_on(const char *fault) {
  Dl_info library;
  if (has_fault(fault) && dladdr(&table, &library) && strstr(library.dli_fname, "libnvidia-ml"))
    for (;;) pause();
}

__attribute__((constructor)) static void open_table(void) {
  hang_on("hang-load");
  int file = open(getenv("STAND_IN_GPU_TABLE"), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof *table)) abort();
  table = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

__attribute__((destructor)) static void unload(void) { hang_on("hang-shutdown"); }

static bool is_mig(void) { return has_fault("mig") || has_fault("mig-refused"); }

// The workload's side.

void hold(int device, int mebibytes) {
  static uint64_t slot, owner;
  if (owner != (uint64_t)getpid()) {
    slot = table->slots_used++ % SLOTS;
    table->slots[slot].pid = owner = (uint64_t)getpid();
  }
  table->slots[slot].bytes[device] = (uint64_t)mebibytes << 20;
}

// So that a test gets its readings however busy the machine is.
void await_survey(void) {
  for (uint64_t before = table->surveys; table->surveys == before;) usleep(1000);
  usleep(5000);
}

// NVML. A handle is the device's index plus one, with a bit set for its MIG instance.

int nvmlInitWithFlags(unsigned flags) {
  (void)flags;
  hang_on("hang-init");
  return has_fault("not-loaded") ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlShutdown(void) {
  hang_on("hang-shutdown");
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  if (++table->surveys > GOOD_SURVEYS) {
    hang_on("hang-query");
    if (has_fault("crash")) raise(SIGKILL);
  }
  *count = DEVICES;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  *device = index + 1;
  return has_fault("lost") && index ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetName(uintptr_t device, char *name, unsigned length) {
  snprintf(name, length, "Stand-in %c", (char)('A' + device - 1));
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(uintptr_t device, unsigned percent[2]) {
  percent[0] = device == 1 ? 80 : 40;
  return is_mig() ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMigMode(uintptr_t device, unsigned *current, unsigned *pending) {
  (void)device;
  *current = *pending = 1;
  return is_mig() ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(uintptr_t device, unsigned *count) {
  (void)device;
  *count = 7;
  return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t device, unsigned index, uintptr_t *instance) {
  *instance = device | INSTANCE_BIT;
  return index == 2 ? SUCCESS : NOT_FOUND;
}

// A process is in the list of graphics too, with the same memory.
int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t handle, unsigned *count,
                                             struct process_info *infos) {
  if (has_fault("mig-refused") || (is_mig() && !(handle & INSTANCE_BIT))) return NO_PERMISSION;
  unsigned room = *count, device = handle % INSTANCE_BIT - 1;
  *count = 0;
  for (unsigned slot = 0; slot < SLOTS; slot++) {
    uint64_t pid = table->slots[slot].pid, bytes = table->slots[slot].bytes[device];
    if (!bytes || kill((pid_t)pid, 0)) continue;
    if (*count < room)
      infos[*count] = (struct process_info){.pid = pid + HOST_PID_OFFSET * has_fault("host-pids"),
                                            .used_bytes = has_fault("no-value") ? -1ULL : bytes};
    ++*count;
  }
  return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count,
                                            struct process_info *infos) {
  return nvmlDeviceGetGraphicsRunningProcesses_v3(handle, count, infos);
}
#endif
