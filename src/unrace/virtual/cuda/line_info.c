// NVRTC has no variable like NVCC_APPEND_FLAGS, and a cubin carries its PTX only if it has line info.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

int nvrtcCompileProgram(void *program, int count, const char *const *options) {
  Dl_info caller = {""}, nvrtc;
  dladdr(__builtin_return_address(0), &caller);
  void *sibling = dlsym(dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "nvrtcCreateProgram");
  enum { INTERNAL_ERROR = 11 };
  if (!sibling || !dladdr(sibling, &nvrtc)) return INTERNAL_ERROR;
  typeof(nvrtcCompileProgram) *compile = dlsym(dlopen(nvrtc.dli_fname, RTLD_LAZY), "nvrtcCompileProgram");

  const char *extended[count + 1];
  for (int at = 0; at < count; ++at) {
    const char *option = extended[at] = options[at];
    int has_lines = strstr(option, "-lineinfo") || strstr(option, "-generate-line-info");
    if (has_lines || !strcmp(option, "-G") || strstr(option, "-device-debug")) return compile(program, count, options);
  }
  extended[count] = "-lineinfo";
  return compile(program, count + 1, extended);
}
