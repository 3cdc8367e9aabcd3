// A library that a user preloads for purposes of their own. It must go on seeing these calls.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// Only the program's calls are told of, which are those with sizes that nothing else uses.
static void tell(const char *name, int is_programs) {
  if (is_programs) dprintf(STDOUT_FILENO, "the user's library saw %s\n", name);
}

void *mmap(void *hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  tell("mmap", !bytes);
  return NEXT(mmap)(hint, bytes, protection, flags, file, offset);
}

void *mmap64(void *hint, size_t bytes, int protection, int flags, int file, off64_t offset) {
  tell("mmap64", !bytes);
  return NEXT(mmap64)(hint, bytes, protection, flags, file, offset);
}

int munmap(void *start, size_t bytes) {
  tell("munmap", !bytes);
  return NEXT(munmap)(start, bytes);
}

void *mremap(void *start, size_t old_bytes, size_t new_bytes, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  void *target = va_arg(arguments, void *);
  va_end(arguments);
  tell("mremap", !new_bytes);
  return NEXT(mremap)(start, old_bytes, new_bytes, flags, target);
}

char *realpath(const char *path, char *resolved) {
  tell("realpath", resolved != NULL);
  return NEXT(realpath)(path, resolved);
}

void _exit(int status) {
  tell("_exit", status);
  NEXT(_exit)(status);
  abort();
}
