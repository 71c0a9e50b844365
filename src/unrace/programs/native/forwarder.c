// Preloaded into a CUDA program. Sends each call named in names.h to unrace, and does what it is told
// until the call has a result. channel.py is the other end.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

typedef uint64_t Word;
enum Order { FINISH, READ, WRITE, MEASURE, MOVE, MAP, UNMAP, RESOLVE };

static int channel = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void fail(const char *why) {
  fprintf(stderr, "unrace: %s\n", why);
  _exit(70);
}

static void transfer(int is_sending, void *start, size_t size) {
  for (char *at = start, *end = at + size; at < end;) {
    ssize_t moved = is_sending ? send(channel, at, end - at, MSG_NOSIGNAL) : recv(channel, at, end - at, 0);
    if (moved > 0) at += moved;
    else if (moved < 0 && errno == EFAULT) fail("the program gave CUDA an invalid pointer");
    else if (moved == 0 || errno != EINTR) fail("the checker has stopped");
  }
}

static void leave_channel(void) {
  close(channel);
  channel = -1;
}

// A library's constructors can call CUDA before this one has run, so the first call connects too.
__attribute__((constructor)) static void take_channel(void) {
  const char *number = getenv("_UNRACE_CHANNEL");
  if (!number) return;
  channel = atoi(number);
  unsetenv("_UNRACE_CHANNEL");
  fcntl(channel, F_SETFD, FD_CLOEXEC);
  pthread_atfork(NULL, NULL, leave_channel);
}

static Word obey(const Word *order) {
  void *address = (void *)order[1];
  switch (order[0]) {
    case READ:
    case WRITE: transfer(order[0] == READ, address, order[2]); return 0;
    case MEASURE: return strlen(address);
    case MOVE: return (Word)memmove(address, (void *)order[3], order[2]);
    case MAP:
      return (Word)mmap(NULL, order[2], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    case UNMAP: return munmap(address, order[2]);
    default: return (Word)dlsym(RTLD_DEFAULT, address);
  }
}

static Word forward(Word *call, size_t size) {
  take_channel();
  if (channel < 0) {
    const char *mark = getenv("_UNRACE_STRAY");
    if (mark) close(creat(mark, 0600));
    fail("only the program's own process can use CUDA");
  }
  pthread_mutex_lock(&lock);
  transfer(1, call, size);
  Word order[4];
  for (transfer(0, order, sizeof order); order[0] != FINISH; transfer(0, order, sizeof order)) {
    Word answer = obey(order);
    transfer(1, &answer, sizeof answer);
  }
  pthread_mutex_unlock(&lock);
  return order[1];
}

// On x86-64 and AArch64 integers, pointers and a dim3's two halves are passed as words, in order.
// Those that a function does not take hold rubbish, which nobody looks at.
#define FORWARD(number, name)                                                                           \
  Word name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k,     \
            Word l, Word m, Word n, Word o, Word p, Word q, Word r, Word s, Word t) {                   \
    Word thread = (Word)pthread_self();                                                                 \
    Word call[] = {number, thread, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t};         \
    return forward(call, sizeof call);                                                                  \
  }
#include "names.h"
