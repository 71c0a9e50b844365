"""Small kernels, written as the body of one template."""

from unrace.checker.launch_check import check_launch
from unrace.model.launch import Launch

TEMPLATE = """.version 8.8
.target {target}
.address_size 64
{prelude}
.shared .align 1024 .b8 tile[16384];
.shared .align 8 .b8 bars[64];
.visible .entry kernel(.param .u64 .ptr data, .param .u64 .ptr out, .param .u32 n)
{{
.reg .pred %p<16>; .reg .b32 %r<64>, %t, %warp, %cta, %tile, %own, %other; .reg .b64 %rd<16>, %data, %out;
.reg .f32 %f<8>; mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; mov.u32 %cta, %ctaid.x; mov.u32 %tile, tile;
mad.lo.u32 %own, %t, 4, %tile; xor.b32 %other, %own, 128; ld.param.u64 %data, [data];
ld.param.u64 %out, [out];
{body}
ret;
}}
"""


def launch_of(body, *, prelude="", threads=64, ctas=1, target="sm_90a", **fields):
    """`%own` is a thread's word of `tile`, and `%other` that of the same lane in the neighbouring warp."""
    ptx = TEMPLATE.format(body=body, prelude=prelude, target=target)
    return Launch(ptx, grid=(ctas, 1, 1), block=(threads, 1, 1), **fields)


def check(body, *, global_memory="auto", **options):
    return check_launch(launch_of(body, **options), global_memory=global_memory)


def codes(result):
    return {finding.code for finding in result.findings}


def errors(result):
    return {finding.code for finding in result.errors}


def line_of(text, body, **options):
    """The PTX line that holds `text`."""
    lines = launch_of(body, **options).ptx.splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)
