// NVRTC has no variable like NVCC_APPEND_FLAGS, and a cubin carries its PTX only if it has line info.
// This is preloaded into a compiled program that links NVRTC.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

int nvrtcCompileProgram(void *program, int count, const char *const *options) {
  int (*compile)(void *, int, const char *const *) = dlsym(RTLD_NEXT, "nvrtcCompileProgram");
  const char *extended[count + 1];
  for (int at = 0; at < count; ++at) {
    const char *option = extended[at] = options[at];
    int has_lines = strstr(option, "-lineinfo") || strstr(option, "-generate-line-info");
    if (has_lines || !strcmp(option, "-G") || strstr(option, "-device-debug")) return compile(program, count, options);
  }
  extended[count] = "-lineinfo";
  return compile(program, count + 1, extended);
}
