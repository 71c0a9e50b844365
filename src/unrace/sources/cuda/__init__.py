"""A launch as CUDA's C interfaces describe it: its shape, its parameters' bytes, tensor maps and code."""

# A cubin built with line info carries its PTX. These ask the JIT compilers that leave it out for that.
WITH_LINE_INFO = {"DG_JIT_WITH_LINEINFO": "1", "CUTE_DSL_LINEINFO": "1", "TILELANG_EMIT_LINE_DIRECTIVES": "2"}
