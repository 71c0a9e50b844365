import subprocess
import sys
from types import SimpleNamespace

from tests.virtual.support import virtual_gpu
from unrace.virtual.cuda import library
from unrace.virtual.cuda.interface import Interface


def test_every_answered_call_is_exported_and_none_needs_a_gpu_to_fail_safely(tmp_path):
    library.build(tmp_path)
    listing = subprocess.run(["nm", "-D", tmp_path / library.DRIVER], capture_output=True, text=True).stdout
    answered = Interface(virtual_gpu(), SimpleNamespace())._handlers.keys()
    assert len(answered) > 250 and answered <= set(listing.split())

    script = f"import ctypes; cuda = ctypes.CDLL({str(tmp_path / library.DRIVER)!r}); "
    script += (
        "cuda.cudaGetErrorString.restype = ctypes.c_char_p; print(cuda.cuInit(0), cuda.cudaGetErrorString(4))"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert said == "100 b'the virtual GPU has stopped'\n"
