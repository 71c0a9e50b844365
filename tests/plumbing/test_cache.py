from concurrent.futures import ThreadPoolExecutor

import diskcache
from hypothesis import given
from hypothesis import strategies as st

from unrace.plumbing.cache import LAYOUT, Cache, digest

KEY = digest("key")


@given(st.integers(0, 39_000))
def test_an_entry_cut_short_is_a_miss_and_is_replaced(tmp_path, length):
    cache = Cache(tmp_path)
    cache.put(KEY, "long enough for a file of its own" * 1200)
    (path,) = tmp_path.rglob("*.val")
    path.write_bytes(path.read_bytes()[:length])
    assert cache.get(KEY) is None
    cache.put(KEY, 1)
    assert cache.get(KEY) == 1


def test_past_its_limit_the_entries_used_longest_ago_go(tmp_path):
    cache = Cache(tmp_path, limit_bytes=2 << 20)
    for index in range(100):
        cache.put(digest(str(index)), "x" * 100_000)
        assert cache.get(digest("0"))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 2 << 20
    assert cache.get(digest("99")) and not cache.get(digest("1"))


def test_a_pickle_in_the_store_is_not_loaded(tmp_path):
    diskcache.Cache(tmp_path / LAYOUT).set(KEY, {"a": "table, which diskcache pickles"})
    assert Cache(tmp_path).get(KEY) is None


def test_a_damaged_index_is_replaced(tmp_path):
    (tmp_path / LAYOUT).mkdir()
    (tmp_path / LAYOUT / "cache.db").write_text("not a database" * 100)
    Cache(tmp_path).put(KEY, 1)
    assert Cache(tmp_path).get(KEY) == 1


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
