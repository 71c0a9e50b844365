from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from unrace.plumbing.cache import Cache, digest

KEY = digest("key")


@given(st.integers(0, 70))
def test_an_entry_cut_short_is_a_miss_and_is_replaced(tmp_path, length):
    cache = Cache(tmp_path)
    cache.put(KEY, {"verdict": "clean"})
    (path,) = tmp_path.rglob(KEY)
    path.write_bytes(path.read_bytes()[:length])
    assert cache.get(KEY) is None
    cache.put(KEY, 1)
    assert cache.get(KEY) == 1


def test_concurrent_writers_never_show_half_an_entry(tmp_path):
    values = [[index] * 20_000 for index in range(4)]

    def write_and_read(value):
        Cache(tmp_path).put(KEY, value)
        return Cache(tmp_path).get(KEY)

    with ThreadPoolExecutor(4) as threads:
        assert all(seen in values for seen in threads.map(write_and_read, values * 10))


def test_a_folder_that_cannot_be_written_only_misses(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file")
    cache.put(KEY, 1)
    assert cache.get(KEY) is None


def test_parts_of_a_key_do_not_run_together():
    assert digest("ab", "c") != digest("a", "bc")
