import io
import struct
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import cramjam
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unrace
from tests.scanner import samples
from tests.scanner.samples import HAZARDOUS, LATENT, PLAIN, SAFE, cubin, fatbin, library
from tests.scanner.samples import needs_nvidia_tools as nvidia
from unrace.binaries import elf, tools

RACY = samples.amd_text("ds_read_b32 v1, v0", "v_mov_b32 v2, v1")
QUIET = samples.amd_text("v_mov_b32 v2, v1")


@pytest.fixture
def write(tmp_path):
    def writer(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return writer


def verdicts(report):
    assert report.failures == ()
    return [each.verdict for each in report]


def wheel(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


def static_library(member):
    return b"!<arch>\n" + b"gemm.o/".ljust(48) + str(len(member)).encode().ljust(10) + b"`\n" + member


NVIDIA_CONTAINERS = {
    "cubin": lambda code: code,
    "fatbin": lambda code: fatbin((1, 90, b"ignored beside its cubin"), (2, 90, code)),
    "zstd": lambda code: fatbin((2, 90, zstd(code), 0x8000, len(code))),
    "lz4": lambda code: fatbin(
        (2, 90, bytes(cramjam.lz4.compress_block(code, store_size=False)), 0x2000, len(code))
    ),
    "library": lambda code: library(nv_fatbin=fatbin() + bytes(24) + fatbin((2, 90, code))),
    "array": lambda code: library(rodata=bytes((1 << 20) - 7) + code + b"more"),
    "resource": lambda code: library(resource=b"odd" + fatbin((2, 90, code)) + b"more"),
    "frame": lambda code: library(data=b"\x28\xb5\x2f\xfd" * 9 + zstd(code) + bytes(64)),
    "archive": lambda code: static_library(library(nv_fatbin=fatbin((2, 90, code)))),
    "wheel": lambda code: wheel(
        {"x/a.py": "", "x/a.so": library(), "x/b.so": library(nv_fatbin=fatbin((2, 90, code)))}
    ),
}


@nvidia
@pytest.mark.parametrize("container", NVIDIA_CONTAINERS)
def test_a_cubin_is_found_in_every_container(write, container):
    report = unrace.scan(write("input", NVIDIA_CONTAINERS[container](cubin(HAZARDOUS))))
    assert verdicts(report) == ["hazard"]
    assert (report[0].kernel, report[0].arch, report.findings[0].code) == (
        "kernel",
        "sm_90",
        "fragment-overwritten",
    )


def compressed(plain, version):
    payload = zlib.compress(plain) if version == 1 else zstd(plain)
    layout = {1: "I", 2: "II", 3: "QQ"}[version]
    sizes = (16 + struct.calcsize(layout) + len(payload), len(plain))[-len(layout) :]
    return b"CCOB" + struct.pack(f"<HH{layout}8x", version, version > 1, *sizes) + payload


@samples.needs_objdump
@pytest.mark.parametrize("version", [0, 1, 2, 3])
def test_code_objects_are_found_in_bundles(write, version):
    plain = samples.bundle(*(samples.triton_matmul(arch)["hsaco"] for arch in ("gfx942", "gfx950")))
    bundle = compressed(plain, version) if version else plain
    data = bundle if version == 1 else library(hip_fatbin=bundle + bytes(5000) + bundle)
    report = unrace.scan(write("input", data), arch="gfx950")
    assert {(each.kernel, each.arch, each.verdict) for each in report} == {("matmul", "gfx950", "clean")}
    assert (len(report), report.failures) == (1 if version == 1 else 2, ())


@samples.needs_objdump
def test_a_code_object_with_its_waits_patched_out_is_a_hazard(write):
    wait, nop = struct.pack("<I", 0xBF8CC07F), struct.pack("<I", 0xBF800000)
    report = unrace.scan(write("gemm.hsaco", samples.triton_matmul("gfx942")["hsaco"].replace(wait, nop)))
    assert verdicts(report) == ["hazard"]
    assert report.findings[0].accesses[0].file.endswith("triton_corpus.py")


@nvidia
def test_a_real_listing_with_one_wait_removed_or_one_register_changed_is_an_error(write):
    listing = tools.run([tools.require("nvdisasm"), write("safe.cubin", cubin(SAFE))]).stdout
    assert verdicts(unrace.scan(write("safe.sass", listing))) == ["clean"]
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    fragment = listing.partition("HGMMA")[2].split(",")[1]
    for edited in (listing.replace(wait, "NOP", 1), listing.replace(wait, f"MOV{fragment}, RZ ;\n{wait}", 1)):
        assert verdicts(unrace.scan(write("edited.sass", edited))) == ["hazard"]


@nvidia
def test_a_cubin_whose_sections_name_no_symbol_is_disassembled_whole(write, monkeypatch):
    functions = [each._replace(symbol=0) for each in elf.cubin_functions(cubin(HAZARDOUS))]
    monkeypatch.setattr(elf, "cubin_functions", lambda image: functions)
    assert verdicts(unrace.scan(write("gemm.cubin", cubin(HAZARDOUS)))) == ["hazard"]


@nvidia
def test_targets_without_rules_are_incomplete_unless_left_out(write):
    path = write("both.fatbin", fatbin((2, 80, cubin(PLAIN, "sm_80")), (2, 90, cubin(PLAIN))))
    assert verdicts(unrace.scan(path)) == ["incomplete", "clean"]
    assert verdicts(unrace.scan(path, arch="sm_90a")) == ["clean"]
    assert unrace.scan(path, arch="gfx942").failures == ("no kernel was found for gfx942",)
    assert unrace.scan(path, kernel="gemm").failures == ("no kernel with 'gemm' in its name was found",)


@nvidia
def test_ptx_is_assembled_by_each_chosen_ptxas(write):
    report = unrace.scan(write("kernel.ptx", LATENT), ptxas="all")
    assert {each.config["ptxas"] for each in report} == set(map(tools.release, tools.candidates("ptxas")))
    assert all(
        ("latent-register-hazard", "note") in {(f.code, f.severity) for f in each.findings} for each in report
    )
    assert verdicts(unrace.scan(write("only.fatbin", fatbin((1, 90, HAZARDOUS.encode()))))) == ["hazard"]
    assert verdicts(unrace.scan(write("kernel.ptx", LATENT), ptxas="false")) == ["incomplete"]
    with pytest.raises(unrace.InputError, match="not a program"):
        unrace.scan(write("kernel.ptx", LATENT), ptxas="no-such-ptxas")


@nvidia
def test_an_older_ptxas_is_told_the_version_it_knows(write):
    path = write("kernel.ptx", HAZARDOUS.replace(".version 8.4", ".version 99.0"))
    assert verdicts(unrace.scan(path, ptxas=tools.require("ptxas"))) == ["hazard"]


@nvidia
def test_a_missing_disassembler_is_named_and_needed_only_for_gmmas(write, monkeypatch):
    plain, safe = write("plain.cubin", cubin(PLAIN)), write("safe.cubin", cubin(SAFE))
    monkeypatch.setattr(tools, "candidates", lambda name: [])
    report = unrace.scan(plain, safe)
    assert [each.verdict for each in report] == ["clean"]
    assert "pip install nvidia-cuda-nvdisasm" in report.failures[0]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"hello",
        b"\x7fELF",
        b"\x7fELF" + bytes(90),
        b"PK\x03\x04...",
        b"CCOB\x09\0",
        b"\x89PNG\0\0",
        fatbin((2, 90, b"junk")),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_the_scan_goes_on(write, tmp_path, content):
    broken, _ = write("a.cubin", content), write("b.s", RACY)
    report = unrace.scan(tmp_path)
    assert ([each.verdict for each in report], report.exit_code()) == (["hazard"], 2)
    (failure,) = report.failures
    assert str(broken) in failure


@nvidia
@given(st.data())
def test_no_damage_gives_a_traceback(write, data):
    whole = library(nv_fatbin=fatbin((2, 90, cubin(PLAIN))), hip_fatbin=samples.bundle())
    damaged = bytearray(data.draw(st.sampled_from([whole, cubin(PLAIN), wheel({"a.so": whole})])))
    size = len(damaged)
    for position in data.draw(st.lists(st.integers(0, 200) | st.integers(size - 700, size - 1), max_size=6)):
        damaged[position] = data.draw(st.sampled_from([0, 1, 0x7F, 0xFF]))
    report = unrace.scan(
        write("input", bytes(damaged[: data.draw(st.sampled_from([size, size, size - 9, 70]))]))
    )
    assert report.results or report.failures


def test_in_a_folder_other_files_are_passed_over_and_named(write, tmp_path):
    (
        write("deep/é x/gemm.s", QUIET),
        write("host.s", "mov eax, 1\n"),
        write("notes.md", "s_endpgm"),
        write("a.so", library()),
    )
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    report = unrace.scan(tmp_path)
    assert verdicts(report) == ["clean"]
    assert all(name in report.notes[0] for name in ("host.s", "notes.md", "a.so"))
    assert "holds no GPU code" in unrace.scan(tmp_path / "a.so").failures[0]
    assert "No such file" in unrace.scan(tmp_path / "gone").failures[0]
    assert "holds no GPU code" in unrace.scan(write("empty/readme", "").parent).failures[0]


def test_a_triton_cache_gives_each_kernel_once(write, tmp_path):
    asm = samples.triton_matmul("gfx942")
    (
        write("key/matmul.amdgcn", asm["amdgcn"]),
        write("key/matmul.hsaco", asm["hsaco"]),
        write("key/__grp__matmul.json", "{}"),
    )
    report = unrace.scan(tmp_path)
    assert (verdicts(report), report.notes) == (["clean"], ())


@nvidia
@pytest.mark.parametrize(
    ("form", "operands"),
    [
        ("sync.aligned.m64n16k16.f16.f16.f16", "1, 1, 1, 0"),
        ("sync.aligned.m64n8k8.f32.tf32.tf32", "1, 1, 1"),
        ("sync.aligned.m64n8k32.f32.e4m3.e5m2", "1, 1, 1"),
        ("sync.aligned.m64n8k32.s32.s8.s8", "1"),
        ("sync.aligned.m64n8k256.s32.b1.b1.and.popc", "1"),
        ("sp.sync.aligned.m64n8k32.f32.f16.f16", "%b0, 0, 1, 1, 1, 0"),
    ],
)
def test_every_kind_of_gmma_is_recognised_in_a_cubin(write, form, operands):
    text = HAZARDOUS.replace("sync.aligned.m64n8k16.f32.f16.f16", form).replace("1, 1, 1, 0;", f"{operands};")
    text = text.replace("LOOP:", f"{samples.load('b', 32)} LOOP:")  # the sparse form's metadata
    assert verdicts(unrace.scan(write("gemm.cubin", cubin(text)))) == ["hazard"]


@pytest.mark.parametrize(
    "text", [RACY, samples.sass_text("HGMMA.64x8x16.F32 R24, gdesc[UR4], R24", "MOV R0, R24")]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_listing_reads_the_same_however_it_was_saved(write, text, encoding):
    expected = unrace.scan(write("listing.txt", text))
    assert verdicts(expected) == ["hazard"]
    assert unrace.scan(write("listing.txt", text.replace("\n", " \r\n").encode(encoding))) == expected


@nvidia
def test_an_executor_gives_the_same_report(write, tmp_path):
    (
        write("a.cubin", cubin(HAZARDOUS)),
        write("b.s", RACY),
        write("c.cubin", cubin(PLAIN)),
        write("d.cubin", ""),
    )
    with ThreadPoolExecutor(2) as executor:
        assert unrace.scan(tmp_path, executor=executor) == unrace.scan(tmp_path)


def test_only_one_function_is_held_at_a_time(write):
    def peak(count):
        function = ".globl f{0}\nf{0}:\n" + "\ts_mov_b32 s0, 0\n" * 4000 + "\ts_endpgm\n"
        path = write("many.s", QUIET + "".join(map(function.format, range(count))))
        tracemalloc.start()
        assert len(unrace.scan(path)) == count + 1
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(12) < 1.5 * peak(3)


@nvidia
@pytest.mark.parametrize(
    ("arch", "verdict"), [("sm_100", "clean"), ("sm_120", "clean"), ("sm_80", "incomplete")]
)
def test_blackwell_needs_no_register_rule(write, arch, verdict):
    assert verdicts(
        unrace.scan(write("kernel.cubin", cubin(PLAIN.replace(".version 8.4", ".version 8.7"), arch)))
    ) == [verdict]
