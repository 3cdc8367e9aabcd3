// Hazards of exceptions, and of stacks that are not the thread's own.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unwind.h>

#include <new>

#include "hazard.h"

extern "C" void __register_frame(void *), __deregister_frame(void *);
extern "C" void *__libc_stack_end;

namespace {

__attribute__((noinline)) void throw_past(void (*clean_up)()) {
  struct Guard {
    void (*clean_up)();
    ~Guard() { clean_up(); }
  } guard{clean_up};
  throw 7;
}

void throw_and_catch(void (*clean_up)()) {
  try {
    throw_past(clean_up);
  } catch (int) {
    return;
  }
  REQUIRE(!"caught");
}

// These frames have nothing to clean up, so unwinding them calls no personality routine.
__attribute__((noinline)) void end_threads_by_unwinding() {
  pthread_t leaver = start_thread([](void *) -> void * { pthread_exit(nullptr); }, nullptr);
  pthread_t waiter = start_thread([](void *) -> void * { return pause(), nullptr; }, nullptr);
  pthread_cancel(waiter);
  timespec deadline = {time(nullptr) + 60, 0};
  REQUIRE(pthread_timedjoin_np(waiter, nullptr, &deadline) == 0);
  while (pthread_tryjoin_np(leaver, nullptr)) usleep(50);
}

// Running off either end of it is a crash.
struct FencedStack {
  const size_t page_bytes = getpagesize(), bytes;
  char *bottom;

  explicit FencedStack(size_t bytes, void *hint = nullptr) : bytes(bytes) {
    bottom = (char *)mmap(hint, mapped_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(bottom += page_bytes, bytes, PROT_READ | PROT_WRITE);
  }
  ~FencedStack() { munmap(bottom - page_bytes, mapped_bytes()); }
  size_t mapped_bytes() const { return bytes + 3 * page_bytes; }
};

}  // namespace

LEAKS(leak_during_unwinding)

EXPORTED void traced_program_throws() {
  try {
    volatile size_t too_much = size_t{1} << 60;
    observed(new char[too_much]);
    REQUIRE(!"thrown");
  } catch (const std::bad_alloc &) {
  }
  end_threads_by_unwinding();
  throw_and_catch(leak_during_unwinding);
}

LEAKS(leak_while_libunwind_unwinds)

// glibc ends threads with libgcc's unwinder, whose calls of itself then land in libunwind's.
EXPORTED void libunwind_captures_exceptions() {
  Dl_info owner;
  REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "_Unwind_RaiseException"), &owner));
  REQUIRE(strstr(owner.dli_fname, "libunwind"));
  throw_and_catch(leak_while_libunwind_unwinds);
  end_threads_by_unwinding();
}

LEAKS(leak_with_frames_registered)

static int find_own_frame_index(dl_phdr_info *module, size_t, void *index) {
  if (!strstr(module->dlpi_name, "libhazards")) return 0;
  for (auto segment = module->dlpi_phdr; segment < module->dlpi_phdr + module->dlpi_phnum;
       segment++)
    if (segment->p_type == PT_GNU_EH_FRAME)
      *(uintptr_t *)index = module->dlpi_addr + segment->p_vaddr;
  return 1;
}

// As a JIT does. At its next walk libgcc sorts them, and allocates while it holds their lock.
EXPORTED void libgcc_frame_registry_deadlock() {
  char *index;
  REQUIRE(dl_iterate_phdr(find_own_frame_index, &index));
  char *pointer = index + 4, *frames = pointer + *(int32_t *)pointer;
  __register_frame(frames);
  // Not a throw, which would allocate first, and so might have the probe's own walk sort them.
  _Unwind_Backtrace([](_Unwind_Context *, void *) { return _URC_NO_REASON; }, nullptr);
  throw_and_catch(leak_with_frames_registered);
  __deregister_frame(frames);
}

LEAKS(leak_on_coroutine)

static void run_a_coroutine() {
  FencedStack stack(8192);
  static ucontext_t caller, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = {stack.bottom, 0, stack.bytes};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, leak_on_coroutine, 0);
  swapcontext(&caller, &coroutine);
}

EXPORTED void leak_on_signal_stack(int) {
  close(open("/dev/null", O_RDONLY));
  observed(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

// As much room as SIGSTKSZ leaves, once the kernel has saved the registers.
static void handle_a_signal(void *stack_hint) {
  enum { SIGNAL_FRAME_BYTES = 51 };  // AT_MINSIGSTKSZ, which older headers lack
  FencedStack stack((getauxval(SIGNAL_FRAME_BYTES) ?: MINSIGSTKSZ) + 4608, stack_hint);
  stack_t ours = {stack.bottom, 0, stack.bytes}, before;
  struct sigaction action = {}, action_before;
  action.sa_handler = leak_on_signal_stack;
  action.sa_flags = SA_ONSTACK;
  REQUIRE(sigaltstack(&ours, &before) == 0);
  sigaction(SIGURG, &action, &action_before);
  raise(SIGURG);
  sigaction(SIGURG, &action_before, nullptr);
  sigaltstack(&before, nullptr);
}

#ifdef __x86_64__
// Its frame information knows nothing of the switch, so a walk goes on above the new stack's top.
extern "C" void call_on_stack(char *top, void (*function)());
asm(R"(
  .pushsection .text
call_on_stack:
  .cfi_startproc
  push %rbx
  .cfi_def_cfa_offset 16
  mov %rsp, %rbx
  mov %rdi, %rsp
  call *%rsi
  mov %rbx, %rsp
  pop %rbx
  ret
  .cfi_endproc
  .popsection
)");

// What lay above it at the first walk is gone by the second.
static void run_a_fibre_whose_neighbour_ends() {
  FencedStack stacks(128 << 10);
  char *top = stacks.bottom + stacks.bytes / 2;
  call_on_stack(top, take_a_stack);
  mprotect(top, stacks.bytes / 2, PROT_NONE);
  call_on_stack(top, take_a_stack);
}
#endif

EXPORTED void custom_stacks() {
#ifdef __x86_64__
  run_a_fibre_whose_neighbour_ends();
#endif
  run_a_coroutine();
  handle_a_signal(nullptr);
  // An emulator or a sandbox puts ordinary mappings right below the main thread's stack.
  handle_a_signal((char *)__libc_stack_end - (16 << 20));
}
