import pytest

from unrace.hardware.register_pool import registers_at_launch


# What `ptxas -v` 13.0 reports for a kernel whose largest move is to 232. It drops setmaxnreg where this is 0.
@pytest.mark.parametrize(
    ("directives", "registers"),
    [
        ({}, 0),
        ({"maxntid": (320,)}, 0),
        ({"reqntid": (384,)}, 0),
        ({"maxntid": (384,), "minnctapersm": (8,)}, 0),
        ({"maxntid": (256,), "minnctapersm": (1,)}, 232),
        ({"maxntid": (320,), "minnctapersm": (1,)}, 168),
        ({"maxntid": (320,), "minnctapersm": (2,)}, 96),
        ({"maxntid": (160,), "minnctapersm": (3,)}, 128),
        ({"maxntid": (288,), "minnctapersm": (3,)}, 72),
        ({"maxntid": (32, 4, 3), "minnctapersm": (1,)}, 168),
        ({"maxnreg": (200,), "reqntid": (384,)}, 200),
        ({"maxnreg": (200,), "reqntid": (384,), "minnctapersm": (1,)}, 168),
    ],
)
def test_the_registers_at_launch_are_those_of_ptxas(directives, registers):
    assert registers_at_launch(directives, 232) == registers
