// The library that stands for libcuda and libcudart. It hands each call named in names.h to unrace: in a Python
// program, directly; in any other, to a server process, whose orders it obeys until the call has a result.
// channel.py is the other end.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

typedef uint64_t Word;
enum Order { FINISH, READ, WRITE, MEASURE, MAP, UNMAP, RESOLVE, LIBRARY, CALL, PRINT, PROTECT, EXIT };
enum { ARGUMENTS = 20, FRAMES = 12, NO_DEVICE = 100, NOT_PERMITTED = 800, SERVER_DESCRIPTOR = 9 };
struct Call {
  Word name, thread, caller, arguments[ARGUMENTS], frames[FRAMES];
};

Word (*unrace_handler)(struct Call *);
int unrace_was_attached;  // Once Python has gone, there is nobody to ask.
static int channel = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int is_in_call;
static Word protect(Word start, Word size, int protection);

static void fail(const char *why) {
  fprintf(stderr, "unrace: %s\n", why);
  _exit(70);
}

static void transfer(int is_sending, void *start, size_t size) {
  for (char *at = start, *end = at + size; at < end;) {
    ssize_t moved = is_sending ? send(channel, at, end - at, MSG_NOSIGNAL) : recv(channel, at, end - at, 0);
    if (moved > 0) at += moved;
    else if (moved < 0 && errno == EFAULT) fail("the program gave CUDA an invalid pointer");
    else if (moved == 0 || errno != EINTR) fail("the virtual GPU has stopped");
  }
}

static void leave_channel(void) {
  close(channel);
  channel = -1;
}

// The command puts the server in the background, so that it is no child for the program to wait for.
static void start_server(char *command) {
  int ends[2];
  pid_t shell;
  posix_spawn_file_actions_t actions;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) fail("cannot make a socket");
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], SERVER_DESCRIPTOR);
  char *arguments[] = {"sh", "-c", command, NULL};
  if (posix_spawn(&shell, "/bin/sh", &actions, NULL, arguments, environ)) fail("cannot start the virtual GPU");
  posix_spawn_file_actions_destroy(&actions);
  waitpid(shell, NULL, 0);
  close(ends[1]);
  channel = ends[0];
  pthread_atfork(NULL, NULL, leave_channel);
}

Word unrace_obey(const Word *order) {
  void *address = (void *)order[1];
  Dl_info library = {""};
  switch (order[0]) {
    case READ:
    case WRITE: transfer(order[0] == READ, address, order[2]); return 0;
    case MEASURE: return strlen(address);
    case MAP:
      return (Word)mmap(NULL, order[1], PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    case UNMAP: return munmap(address, order[2]);
    case RESOLVE: dladdr(&channel, &library); return (Word)dlsym(dlopen(library.dli_fname, RTLD_LAZY), address);
    case LIBRARY: dladdr(address, &library); return (Word)library.dli_fname;
    case CALL: ((void (*)(Word, Word, Word))address)(order[2], order[3], order[4]); return 0;
    case PRINT: return fputs(address, stdout);
    case PROTECT: return protect(order[1], order[2], order[3]);
    default: fflush(NULL), _exit(order[1]);
  }
}

__attribute__((weak)) int PyGILState_Ensure(void);
__attribute__((weak)) void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **),
    PyErr_Restore(void *, void *, void *);

// A destructor may call CUDA while an exception is on its way to the program.
static Word ask_python(struct Call *call) {
  void *kind, *error, *traceback;
  int state = PyGILState_Ensure();
  PyErr_Fetch(&kind, &error, &traceback);
  Word result = unrace_handler(call);
  PyErr_Restore(kind, error, traceback);
  PyGILState_Release(state);
  return result;
}

// With no GPU behind it, as when destructors run after Python has gone.
static Word answer_alone(const char *name) {
  if (!strncmp(name, "cudaGetError", strlen("cudaGetError"))) return (Word) "the virtual GPU has stopped";
  return strstr(name, "Unload") || strstr(name, "Destroy") || strstr(name, "Free") ? 0 : NO_DEVICE;
}

// Integers, pointers and a dim3's two halves are passed as words, in order: first in registers, then on the
// stack. Those that a function does not take hold rubbish, which nobody looks at.
#if defined(__x86_64__)
enum { REGISTERS = 6 };
#define ENTRY "lea 1f(%rip), %r11; jmp enter\n"
__asm__(".text\nenter: .cfi_startproc; sub $56, %rsp; .cfi_adjust_cfa_offset 56\n"
        "mov %rdi, (%rsp); mov %rsi, 8(%rsp); mov %rdx, 16(%rsp)\n"
        "mov %rcx, 24(%rsp); mov %r8, 32(%rsp); mov %r9, 40(%rsp)\n"
        "mov %r11, %rdi; mov %rsp, %rsi; lea 64(%rsp), %rdx; mov 56(%rsp), %rcx\n"
        "call forward; add $56, %rsp; ret; .cfi_endproc\n");
#elif defined(__aarch64__)
enum { REGISTERS = 8 };
#define ENTRY "adr x9, 1f; b enter\n"
__asm__(".text\n.balign 4\nenter: .cfi_startproc; stp x29, x30, [sp, -80]!\n"
        ".cfi_def_cfa_offset 80; .cfi_offset 29, -80; .cfi_offset 30, -72\n"
        "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]\n"
        "mov x0, x9; add x1, sp, 16; add x2, sp, 80; mov x3, x30\n"
        "bl forward; ldp x29, x30, [sp], 80; ret; .cfi_endproc\n");
#endif

static Word ask_server(struct Call *call) {
  char *server = getenv("_UNRACE_SERVER");
  if (unrace_was_attached || (channel < 0 && !server)) return answer_alone((const char *)call->name);
  if (is_in_call) return NOT_PERMITTED;  // by a host function
  pthread_mutex_lock(&lock);
  is_in_call = 1;
  if (channel < 0) start_server(server);
  if (strncmp((const char *)call->name, "__cudaRegister", 14)) backtrace((void **)call->frames, FRAMES);
  transfer(1, call, sizeof *call);
  Word order[5];
  for (transfer(0, order, sizeof order); order[0] != FINISH; transfer(0, order, sizeof order)) {
    Word answer = unrace_obey(order);
    transfer(1, &answer, sizeof answer);
  }
  is_in_call = 0;
  pthread_mutex_unlock(&lock);
  return order[1];
}

__attribute__((used)) static Word forward(Word name, const Word *registers, const Word *stack, Word caller) {
  struct Call call = {name, syscall(SYS_gettid), caller};
  for (int at = 0; at < ARGUMENTS; ++at)
    call.arguments[at] = at < REGISTERS ? registers[at] : stack[at - REGISTERS];
  return unrace_handler ? ask_python(&call) : ask_server(&call);
}

// Memory that the GPU may be using is protected from the program: see host_watch.py.
static Word lowest_protected = -1, highest_protected;
static struct sigaction own_action;

// Says whether it is pinned or managed memory, which is then open.
static int report_use(Word start, Word size, int is_write, Word instruction) {
  if (start >= highest_protected || start + size <= lowest_protected || channel < 0 || is_in_call) return 0;
  struct Call call = {(Word) "__unraceHostUses", syscall(SYS_gettid), instruction, {start, size, is_write}};
  int saved = errno, is_ours = ask_server(&call) == 1;
  errno = saved;
  return is_ours;
}

void unrace_host_uses(const void *start, size_t size, int is_write) {
  if (size) report_use((Word)start, size, is_write, 0);
}

static void on_fault(int number, siginfo_t *fault, void *context) {
  mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
#if defined(__x86_64__)
  Word instruction = machine->gregs[REG_RIP], is_write = machine->gregs[REG_ERR] >> 1 & 1;
#else
  // A page that refuses again once it can be read was written.
  static __thread Word last_instruction, last_address;
  Word instruction = machine->pc, is_write = last_instruction == instruction && last_address == (Word)fault->si_addr;
  last_instruction = is_write ? 0 : instruction, last_address = (Word)fault->si_addr;
#endif
  if (fault->si_code == SEGV_ACCERR && report_use((Word)fault->si_addr, 1, is_write, instruction)) return;
  if (own_action.sa_handler == SIG_DFL || own_action.sa_handler == SIG_IGN) signal(number, SIG_DFL), raise(number);
  else own_action.sa_sigaction(number, fault, context);
}

static Word protect(Word start, Word size, int protection) {
  struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESTART}, before;
  sigaction(SIGSEGV, &action, &before);
  if (before.sa_sigaction != on_fault) own_action = before;
  if (start < lowest_protected) lowest_protected = start;
  if (start + size > highest_protected) highest_protected = start + size;
  return mprotect((void *)start, size, protection);
}

// Thousands of these are made for each run, and in assembly that takes no time.
#define FORWARD(name)                                                                 \
  __asm__(".text\n.balign 4\n.globl " #name "\n.type " #name ", %function\n" #name ": " \
          ENTRY "1: .asciz \"" #name "\"\n.balign 4\n");
#include "names.h"
