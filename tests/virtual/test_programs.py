"""What a whole program sees of the absent GPU, where a card would give it something else to see."""

from pathlib import Path

import pytest

import unrace
from tests.programs.support import project, script, shared_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("project", "shared_cache")


def run(body, *arguments, **options):
    return unrace.run(script(body), arguments, **{"arch": "sm_90", "jobs": 1, **options})


def test_a_tuner_of_the_programs_own_is_checked_whole_and_keeps_nothing():
    body = """
        import pathlib, triton
        class Remembering(triton.runtime.Autotuner):
            def run(self, *args, **meta):
                self.nargs, store = dict(zip(self.arg_names, args)), pathlib.Path("winner")
                if not store.exists():
                    times = [self._bench(*args, config=config, **meta) for config in self.configs]
                    store.write_text(str(times.index(min(times))))
                return self.fn.run(*args, **meta, **self.configs[int(store.read_text())].all_kwargs())
        configs = [triton.Config({"FENCE": fence}) for fence in (True, False)]
        Remembering(square, square.arg_names, configs, [], None, None)[1,](a, out)
    """
    assert [each.verdict for each in run(body)] == ["clean", "hazard"] and not Path("winner").exists()
    Path("winner").write_text("0")  # as a real card might have left it
    assert [each.verdict for each in run(body)] == ["clean", "hazard"]


def test_a_choice_between_timings_can_be_used_but_not_saved():
    report = run("""
        import triton.testing
        times = {size: triton.testing.do_bench(lambda: double[1,](a, out, size)) for size in (5, 7)}
        open("times", "w").write(str(times))
        double[1,](a, out, min(times, key=times.get) + 1)
        open("winner", "w")
    """)
    assert [each.verdict for each in report] == ["clean"] * 3 + ["incomplete"]
    assert "to keep a choice between them in winner" in report[3].gaps[0].reason
    assert Path("times").exists() and not Path("winner").exists()


def test_triton_programs_behave_as_on_a_card(capfd):
    report = run("""
        import torch, subprocess, triton, triton.language as tl
        counts = torch.zeros(64, device="cuda", dtype=torch.int32)

        @triton.autotune([triton.Config({}, num_warps=warps) for warps in (64, 2, 4)], key=[])
        @triton.jit
        def bump(table):
            target = tl.load(table).to(tl.pointer_type(tl.int32)) + tl.arange(0, 64)
            tl.atomic_add(target, 1)
        handle = bump[1,](torch.tensor([counts.data_ptr()], device="cuda"))
        print("executed once", counts.sum().item(), bump.best_config.num_warps, "ttg." in handle.asm["ttgir"])

        try:
            double[1,](counts, counts, 64, num_warps=64)
        except triton.OutOfResources:
            double[1,](counts, counts, 64)
        print("fell back", counts.sum().item())

        class View:
            dtype = torch.int32
            data_ptr = lambda _: counts.data_ptr() + 128
        double[1,](View(), View(), 32)
        print("through a pointer", counts.sum().item())

        @triton.jit(debug=True)
        def insist(values):
            tl.device_assert(tl.load(values) < 0, "not negative")
        try:
            insist[1,](counts)
        except RuntimeError as error:
            print("asserted", "not negative" in str(error), flush=True)
        subprocess.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    """)
    lines = ["executed once 64 2 True", "fell back 128", "through a pointer 192", "asserted True", "9.0"]
    output = capfd.readouterr()
    assert output.out.splitlines() == lines and not report.failures, output.err


def test_a_stray_access_that_only_the_data_shows_is_an_error():
    report = run("""
        import torch, triton, triton.language as tl
        @triton.jit
        def look_up(table, position, out):
            tl.store(out, tl.load(table + tl.load(position).to(tl.int32)))
        look_up[1,](*(torch.full((8,), 1e6, device="cuda") for _ in range(3)))
    """)
    (finding,) = report.findings
    assert (finding.code, finding.severity, finding.accesses[0].line) == ("execution-fault", "error", 9)


def test_a_launch_past_the_limit_is_checked_and_says_how_long_it_would_take():
    report = run(
        """
        import torch
        values = torch.empty(1 << 28, device="cuda")
        double[1 << 22,](values, values, 1 << 28)
        """,
        execute_seconds=0.2,
        global_memory="off",
    )
    assert report.verdict == "clean"
    assert any("would take about" in note and "--execute-seconds raises" in note for note in report.notes)


def test_the_driver_api_reaches_the_same_gpu(capfd):
    report = run('''
        import ctypes, numpy
        from cuda.bindings import driver
        ptx = b""".version 8.0
        .target sm_90
        .address_size 64
        .visible .entry put(.param .u64 to) { .reg .b64 %a; .reg .b32 %v;
          ld.param.u64 %a, [to]; mov.u32 %v, 7; st.global.u32 [%a], %v; ret; }"""
        driver.cuInit(0)
        kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(ptx)[1], b"put")[1]
        cell, seen = driver.cuMemAlloc(4)[1], numpy.zeros(1, "i")
        driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ((cell,), (None,)), 0)
        driver.cuMemcpyDtoH(seen, cell, 4)
        print(seen[0], int(driver.cuTexObjectDestroy(0)[0]))
    ''')
    assert capfd.readouterr().out == "7 801\n" and [each.verdict for each in report] == [
        "clean",
        "incomplete",
    ]
    assert "cuTexObjectDestroy" in report[1].gaps[0].reason


def test_c_code_that_copies_between_tensors_waits_as_their_places_say(capfd):
    report = run("""
        import torch, ctypes
        cuda, word = ctypes.CDLL("libcudart.so.13"), ctypes.c_uint64
        def copy(function, target, source):
            assert not function(word(target.data_ptr()), word(source.data_ptr()), word(16), 4, word(0))
        on_device, plain, pinned = torch.ones(4, device="cuda"), torch.zeros(4), torch.zeros(4).pin_memory()
        copy(cuda.cudaMemcpy, pinned, on_device)
        pinned += 1
        copy(cuda.cudaMemcpyAsync, on_device, plain)
        plain += 5
        copy(cuda.cudaMemcpyAsync, pinned, on_device)
        print(plain.sum().item(), pinned.sum().item())
    """)
    (race,) = report.findings
    assert capfd.readouterr().out == "20.0 0.0\n" and race.accesses[1].line == 16
