"""Whole listings around a few lines. s[4:5] and s[6:7] are buffers, s2 the workgroup, v0 the thread."""

from unrace import Buffer, Launch
from unrace.engine import judge

LISTING = """.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.type kernel,@function
kernel:
  s_load_dwordx4 s[4:7], s[0:1], 0x0
  v_lshlrev_b32_e32 v1, 2, v0
  s_waitcnt lgkmcnt(0)
{body}
  s_endpgm
.amdhsa_kernel kernel
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.kernels:
  - .name: kernel
    .max_flat_workgroup_size: 1024
    .group_segment_fixed_size: 4096
    .private_segment_fixed_size: 32
    .args:
      - {{.name: source, .offset: 0, .size: 8, .value_kind: global_buffer}}
      - {{.name: out, .offset: 8, .size: 8, .value_kind: global_buffer}}
      - {{.offset: 16, .size: 4, .value_kind: hidden_block_count_x}}
      - {{.offset: 28, .size: 2, .value_kind: hidden_group_size_x}}
      - {{.offset: 30, .size: 2, .value_kind: hidden_group_size_y}}
...
.end_amdgpu_metadata
"""


def listing(body, arch="gfx950"):
    """`body` has a line for each instruction, or several with `|` between."""
    lines = [line.strip() for line in body.strip().replace("|", "\n").splitlines()]
    return LISTING.format(arch=arch, body="\n".join(f"  {line}" for line in lines))


def checked(body, threads=128, ctas=1, source=None):
    args = {0: Buffer("source", data=source)}
    return judge(
        Launch(listing(body), grid=(ctas, 1, 1), block=(threads, 1, 1), args=args, ptx_name="kernel.s")
    )


def outcome(result):
    """The verdict, or the codes of the findings."""
    return sorted({each.code for each in result.findings if each.severity != "note"}) or result.verdict
