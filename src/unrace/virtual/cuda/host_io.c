// A system call fails on a protected page, where an instruction would fault. So these report their buffer first.
// They are in the runtime's stand-in, which a program searches before the C library.
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <stddef.h>

void unrace_host_uses(const void *start, size_t size, int is_write);

#define REPORTING(name, buffer, size, is_write)                             \
  long name(long a, long b, long c, long d) {                               \
    static long (*next)(long, long, long, long);                            \
    if (!next) next = dlsym(dlopen(LIBC_SO, RTLD_LAZY), #name);             \
    unrace_host_uses((void *)buffer, size, is_write);                       \
    return next(a, b, c, d);                                                \
  }

REPORTING(read, b, c, 1)
REPORTING(pread, b, c, 1)
REPORTING(pread64, b, c, 1)
REPORTING(fread, a, b * c, 1)
REPORTING(write, b, c, 0)
REPORTING(pwrite, b, c, 0)
REPORTING(pwrite64, b, c, 0)
REPORTING(fwrite, a, b * c, 0)
