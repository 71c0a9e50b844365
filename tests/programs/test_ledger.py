from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from unrace import Gap, Launch
from unrace.engine.result_cache import Checker
from unrace.plumbing.cache import Cache
from unrace.programs import events
from unrace.programs.ledger import Ledger

IDLE = Launch(".version 8.0\n.target sm_90\n.entry idle() { ret; }", "idle", "sm_90", block=(32, 1, 1))


def report_of(*outcomes, checker=None, ptx_only=False):
    """Each outcome makes the event that follows one announcement, from its token."""
    checker = checker or Checker(Cache(None))
    ledger = Ledger(checker, ptx_only=ptx_only)
    for token, outcome in enumerate(outcomes):
        ledger.take(events.Announced(str(token), "idle", "sm_90", {"index": token}))
        if outcome:
            ledger.take(outcome(str(token)))
    while checker.step():
        pass
    return ledger.report()


def captured(token):
    return events.Captured(token, IDLE)


def dropped(token):
    return events.Dropped(token, "too much shared memory")


def test_a_launch_that_was_lost_is_incomplete():
    assert [result.verdict for result in report_of(captured, None, captured)] == ["clean", "incomplete"]


def test_a_dropped_configuration_is_a_note_unless_all_are():
    report = report_of(captured, dropped)
    assert report.verdict == "clean" and "idle[index=1] on sm_90: too much shared memory" in report.notes[0]
    assert report_of(dropped, dropped).verdict == "incomplete"


def test_a_kernel_without_ptx_stays_unchecked():
    def binary(token):
        return events.Binary(token, Gap("it has no PTX"), b"no cubin")

    filtered = report_of(captured, binary, ptx_only=True)
    assert filtered.verdict == "clean" and filtered.notes == (
        "1 kernel with no PTX, so not checked for races:\n  idle",
    )
    (result,) = report_of(binary, binary)
    assert result.verdict == "incomplete" and result.gaps[0].reason == "it has no PTX"


def test_a_failed_check_costs_only_its_own_result():
    report = report_of(lambda token: events.Captured(token, Launch("not PTX", "idle")), captured)
    assert [result.verdict for result in report] == ["clean"]
    assert report.failures[0].startswith("idle[index=0] on sm_90: ") and report.exit_code() == 2


def test_a_result_is_reused_only_for_the_same_launch_checks_and_checker(tmp_path, monkeypatch):
    def is_reused(launch, **options):
        checker = Checker(Cache(tmp_path), **options)
        assert checker.check(launch).config == launch.config
        return checker.reused == 1

    assert not is_reused(IDLE)
    assert is_reused(replace(IDLE, config={"label": 1}))
    assert not is_reused(replace(IDLE, grid=(2, 1, 1)))
    assert not is_reused(IDLE, global_memory="off")
    monkeypatch.setattr("unrace.engine.result_cache.checker_version", lambda: "another")
    assert not is_reused(IDLE)


def test_a_broken_executor_is_a_failure():
    (executor := ThreadPoolExecutor(1)).shutdown()
    report = report_of(captured, checker=Checker(Cache(None), executor))
    assert "cannot schedule new futures" in report.failures[0]


def test_the_spool_holds_back_an_event_until_it_is_whole(tmp_path):
    write, reader = events.SpoolWriter(tmp_path), events.SpoolReader(tmp_path)
    write(events.Failed("first"))
    write(events.Failed("second"))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-3])
    assert list(reader.new_events()) == [events.Failed("first")]
    path.write_bytes(whole)
    assert list(reader.new_events()) == [events.Failed("second")]


def test_the_order_of_streams_is_a_verdict_only_if_no_kernel_is_unknown():
    ledger = Ledger(Checker(Cache(None)))
    ledger.take(events.Parallel("sm_90"))
    assert [each.verdict for each in ledger.report(with_order=True)] == ["clean"]
    ledger.take(events.Parallel("sm_90", is_known=False))
    assert not ledger.report(with_order=True).results


def test_launches_of_one_kernel_share_their_text_and_their_equal_results(tmp_path):
    write, checker = events.SpoolWriter(tmp_path), Checker(Cache(None))
    launches = [replace(IDLE, sm_count=count) for count in (100, 101)]
    for launch in launches:
        write(events.Captured("", launch))
    first, second = (each.launch for each in events.SpoolReader(tmp_path).new_events())
    assert [first, second] == launches and first.ptx is second.ptx
    checker.check(first), checker.check(second)
    assert checker.checked == 2 and checker.submit(first) is checker.submit(second)
