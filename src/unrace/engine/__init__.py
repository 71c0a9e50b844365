"""The whole verdict on a launch: the checker's rules and the machine-code rules together.

`result_cache` checks each distinct launch once, and `batches` checks many and gathers a report.
"""

from unrace.isa.kernels import is_amd
from unrace.isa.ptx.parser import parse
from unrace.model.launch import GlobalMemory, Launch
from unrace.model.results import Result, merged
from unrace.scanner.launches import judge_amd, judge_registers


def judge(launch: Launch, *, global_memory: GlobalMemory = "auto") -> Result:
    """Check one launch. For an AMD target, its `ptx` is the AMDGCN listing."""
    from unrace.checker.launch_check import check_launch

    result = check_launch(launch, global_memory=global_memory)
    if is_amd(launch):
        return merged(result, judge_amd(launch.ptx, launch.ptx_name, result.kernel, result.arch))
    if "wgmma.mma_async" not in launch.ptx:
        return result
    return merged(result, judge_registers(parse(launch.ptx, launch.ptx_name), result.kernel))
