import os
import signal
import tempfile
import threading

import pytest

from paceline import profile
from support import eventually
from support.profiles import rows, span, trace


@pytest.fixture(scope="module")
def loaded():
    return profile.load(trace(span("outer", 0, 5, size=3), span("inner", 1, 2)))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("select max(columns('.*_ps')) from events", (10**6, 5 * 10**6, 3 * 10**6)),
        ("select max(#9) from events", (5 * 10**6,)),
        ("select count(distinct e) from events e", (2,)),
        ("select count(*) from (select distinct * from events)", (2,)),
        ("select count(*) from events natural join (select 'inner' as name)", (1,)),
    ],
)
def test_a_column_that_is_read_without_being_named_is_made(loaded, query, expected):
    assert rows(loaded, query) == [expected]


def test_a_query_downloads_no_extension_and_sees_no_variable(loaded):
    settings = "current_setting('autoinstall_known_extensions')"
    settings += ", current_setting('python_enable_replacements')"
    assert rows(loaded, f"select {settings}") == [(False, False)]


def test_a_query_keeps_to_the_cpus_of_the_process(loaded):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert rows(loaded, "select current_setting('threads')") == [(1,)]
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_large_query_spills_to_the_temporary_folder(loaded):
    ((folder,),) = rows(loaded, "select current_setting('temp_directory')")
    assert os.path.dirname(folder) == tempfile.gettempdir()


def test_a_query_that_is_not_utf8_is_refused(loaded):
    with pytest.raises(ValueError, match="not valid UTF-8"):
        loaded.sql("select '\udcff'")


def test_ctrl_c_ends_a_query_of_hours(loaded, tmp_path):
    def interrupt():
        eventually(lambda: any(tmp_path.iterdir()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.sql(
            f"copy (from range({10**14}) where hash(range) % 100000 = 0) to '{tmp_path}/a.csv'"
        )
