import threading
import time

import pytest

from unrace import ToolError
from unrace.card.replay.isolation import Child, ChildEnded


def test_a_stuck_child_is_killed_at_its_deadline():
    with (
        pytest.raises(ChildEnded, match="time limit"),
        Child(threading.Event, deadline=time.monotonic() + 1) as child,
    ):
        child.call("wait")


def test_an_exception_in_the_child_comes_back_and_the_child_goes_on():
    with Child(list, [3], deadline=time.monotonic() + 60) as child:
        with pytest.raises(ToolError, match="ValueError"):
            child.call("index", 4)
        assert child.call("pop") == 3
