import _thread
import sys
import threading

from unrace.streams.sites import call_site


def test_work_on_autograds_own_thread_has_the_line_that_waits_for_it():
    sites, done = [], _thread.allocate_lock()
    torch = {
        "__name__": "torch",
        "call_site": call_site,
        "Thread": threading.Thread,
        "sites": sites,
        "done": done,
    }
    exec(
        """
def work():
    while not (site := call_site()).line:
        pass
    sites.append(site), done.release()
def _engine_run_backward():
    done.acquire(), Thread(target=work, daemon=True).start(), done.acquire(timeout=20)
""",
        torch,
    )
    _, line = torch["_engine_run_backward"](), sys._getframe().f_lineno
    assert sites == [(__file__, line)]
