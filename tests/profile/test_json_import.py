import gzip
import json
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings, strategies as st

from paceline import profile
from paceline.errors import CorruptDataError
from paceline.profile import KinetoStat
from paceline.profile.formats.chrome import _stream as _json_stream
from support import needs
from support.profiles import rows, span, trace, xprof, xprof_steps

TOO_DEEP = 500_000  # From Python 3.14 on, only the size of the stack limits nesting.
BAD_TIMES = (b"nan", b"NaN", b"Infinity", b"1e999", b'"soon"', b"[1]")


@pytest.fixture(params=[64, 1 << 20], ids=["small pieces", "one piece"])
def _piece_size(request, monkeypatch):
    monkeypatch.setattr(_json_stream, "PIECE_SIZE", request.param)


def test_real_traces_give_their_counts_and_totals(corpus):
    manifest = json.loads((corpus / "profiles/manifest.json").read_text())
    entries = [entry for entry in manifest if entry["kind"] == "kineto"]
    assert len(entries) == 11
    for entry in entries:
        path = corpus / "profiles" / entry["file"]
        document = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)
        base_ps = document.get("baseTimeNanoseconds", 0) * 1000
        expected = Counter(
            (event["name"], base_ps + event["ts"] * 10**6, event["dur"] * 10**6)
            for event in document["traceEvents"]
            if event["ph"] == "X"
        )
        loaded = profile.load(path)
        found = rows(loaded, "select name, start_ps, duration_ps from events")
        assert (loaded.ranks, loaded.warnings, len(found)) == (
            [entry["rank"]],
            [],
            entry["x_events"],
        )
        assert Counter((n, loaded.start_ns * 1000 + s, d) for n, s, d in found) == expected
        assert loaded.to_proto().planes[0].name == "/host:CPU"


def test_steps_and_phases_show_the_slow_loader(corpus):
    loaded = profile.load(corpus / "profiles/kineto/gloo_slow_loader_rank1")
    query = """select rank, count(distinct step), round(median(duration_ps) / 1e9) from events
               where phase = 'input' and depth = 1 group by rank order by rank"""
    assert rows(loaded, query) == [(0, 6, 1), (1, 6, 41), (2, 6, 1)]
    phases = rows(loaded, "select distinct phase from events where name = 'gloo:all_reduce'")
    assert phases == [("collective",)]
    assert all(profile.check_plane(plane) == [] for plane in loaded.to_proto().planes)


@needs("xprof")
def test_xprof_shows_the_steps_and_devices_of_a_converted_trace(corpus, tmp_path):
    loaded = profile.load(corpus / "profiles/kineto/sampled_2_of_128/rank1.pt.trace.json.gz")
    paths = loaded.save(tmp_path / "gpu.xplane.pb")
    [(kernels, steps, collective_ms)] = rows(
        loaded,
        """select count(*) filter (line = 'Stream #7'), count(distinct step),
                  sum(duration_ps) filter (phase = 'collective') / 1e9
           from events where plane = '/device:GPU:1'""",
    )
    events = xprof(paths, "trace_viewer")["traceEvents"]
    [stream] = [(e["pid"], e["tid"]) for e in events if e.get("args") == {"name": "Stream #7"}]
    assert sum(e.get("ph") == "X" and (e["pid"], e["tid"]) == stream for e in events) == kernels
    shown = xprof_steps(paths)
    assert len(shown) == steps
    assert sum(step["deviceCollectivesTimeMs"] for step in shown) > 0.7 * collective_ms

    paths = profile.load(corpus / "profiles/kineto/gloo_slow_loader_rank1/rank1*").save(paths[0])
    # Of six steps or more, XProf leaves out the first and the last.
    assert [round(step["infeedTimeMs"]) for step in xprof_steps(paths)] == [41] * 4


def test_a_kernel_belongs_to_the_step_that_launched_it():
    loaded = profile.load(
        trace(
            span("ProfilerStep#7", 0, 10),
            span("ProfilerStep#8", 10, 10),
            span("cudaLaunchKernel", 8, 1, correlation=5),
            {**span("ncclDevKernel_AllReduce", 15, 2, correlation=5), "cat": "kernel", "pid": 3},
            {**span("ncclKernel_AllReduce", 18, 1), "cat": "kernel", "pid": 3},
        )
    )
    assert rows(loaded, "select plane, line, step, phase from events where name like 'nccl%'") == [
        ("/device:GPU:3", "Stream #1", 7, "collective"),
        ("/device:GPU:3", "Stream #1", 8, "collective"),
    ]


JSON = st.recursive(
    st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["ph", "x"]), inner)
    ),
    max_leaves=4,
)
NAMES = st.text() | st.sampled_from(['"}, {"ph": "X"}]', "\\", "#a=1#"])


@pytest.mark.usefixtures("_piece_size")
@settings(max_examples=25)
@given(st.lists(st.tuples(NAMES, JSON), min_size=1, max_size=5), st.sampled_from([None, 1]))
def test_valid_json_is_read_exactly_wherever_it_is_cut(events, indent):
    spans = [span(name, start, 1, value=value) for start, (name, value) in enumerate(events)]
    document = json.dumps({"traceEvents": spans, "after": [{"ph": 1}, {"ph": 2}]}, indent=indent)
    loaded = profile.load(document.encode())
    found = rows(loaded, "select name, stats['value'] from events")
    parsed = [
        (name, text if isinstance(value, str) else type(value)(json.loads(text)))
        for (name, text), (_, value) in zip(found, events, strict=True)
    ]
    assert (parsed, loaded.warnings) == (events, [])


def test_times_keep_digits_that_a_float_would_round():
    text = """{"traceEvents": [{"ph": "X", "name": "a", "ts": 1700000000000000.001, "dur": 0.001},
        {"ph": "X", "name": "b", "ts": 1700000000000000.1234, "dur": 1e3}],
        "baseTimeNanoseconds": 5}"""
    for spelling in (text, text.replace("1e3", '"1000"').replace(".1234", ".12339999999")):
        loaded = profile.load(spelling.encode())
        assert loaded.start_ns == 1700000000000000006
        assert rows(loaded, "select start_ps, duration_ps from events") == [
            (0, 1000),
            (122400, 10**9),
        ]


@pytest.mark.usefixtures("_piece_size")
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "args", "expected", "repair"),
    [
        (b"a\x01\nb", b"{}", "a\x01\nb", "control bytes (1)"),
        (b"a\xff\xfe", b"{}", "a\ufffd\ufffd", "bad UTF-8 (2)"),
        (rb"a\ud800", b"{}", "a\ufffd", "bad UTF-8 (1)"),
        (rb"C:\new\dir.py", b"{}", r"C:\new\dir.py", "bare backslashes or quotes (1)"),
        (b"C:\\dir\\", b"{}", "C:\\dir\\", "bare backslashes or quotes (1)"),
        (b'f("x", "y")', b"{}", 'f("x", "y")', "bare backslashes or quotes (1)"),
        (b"op", b'{"inputs": ["\x02", ""]}', "op", "control bytes (1)"),
        (b"op", rb'{"text": "\udc00"}', "op", "bad UTF-8 (1)"),
        (b"op", b'{"group": , "size": 2}', "op", "missing values (1)"),
        (b"op", b'{"blocks per SM": inf}', "op", "numbers that are not finite (1)"),
        (b"op", b'{"size": 2,}', "op", "trailing commas (1)"),
    ],
)
def test_kinetos_broken_json_is_repaired_and_counted(place, name, args, expected, repair):
    event = b'{"ph": "X", "name": "%s", "ts": %d, "dur": 1, "args": %s}'
    events = [event % ((name, i, args) if i == place else (b"ok", i, b"{}")) for i in range(3)]
    loaded = profile.load(b'{"traceEvents": [%s], "x": 1}' % b",\n".join(events))
    plane = loaded.to_proto().planes[0]
    names = [plane.event_metadata[event.metadata_id].name for event in plane.lines[0].events]
    assert names == [expected if i == place else "ok" for i in range(3)]
    assert loaded.warnings == [f"the trace: its JSON was repaired: {repair}"]


def test_long_events_beside_a_broken_one_are_read_whole():
    values = ["x" * 70_000, ["}, {"] * 3000]
    events = [span("a", start, 1, value=value) for start, value in enumerate([*values, "@"])]
    loaded = profile.load(trace(*events).replace(b"@", rb"\x"))
    found = [value for (value,) in rows(loaded, "select stats['value'] from events")]
    assert found == [values[0], json.dumps(values[1]), r"\x"]


def test_a_windows_path_after_the_events_is_repaired():
    loaded = profile.load(trace(span("a", 0, 1))[:-1] + rb', "traceName": ".\logs\x.json"}')
    assert rows(loaded, "select value from stats where name = 'traceName'") == [(r".\logs\x.json",)]


@pytest.mark.usefixtures("_piece_size")
def test_a_cut_file_keeps_its_whole_events_and_says_so():
    data = trace(*(span("a", start, 1) for start in range(5)))
    loaded = profile.load(data[:-20])
    assert rows(loaded, "select count(*) from events") == [(4,)]
    assert "a missing end" in loaded.warnings[0]


def test_the_array_form_pairs_beginnings_with_ends_and_need_not_be_closed():
    events = [
        {"ph": "E", "ts": 0},
        {"ph": "B", "name": "outer", "ts": 1, "args": {"a": 1}},
        {"ph": "B", "name": "inner", "ts": 2},
        {"ph": "b", "name": "request", "cat": "net", "id": "0x1", "ts": 2},
        {"ph": "E", "ts": 3},
        {"ph": "i", "name": "tick", "ts": 3},
        {"ph": "C", "name": "memory", "ts": 3, "args": {"used": 9}},
        {"ph": "E", "ts": 5, "args": {"b": 2}},
        {"ph": "B", "name": "endless", "ts": 6},
        {"ph": "e", "name": "request", "cat": "net", "id": "0x1", "ts": 8, "tid": 2},
    ]
    loaded = profile.load(b"\xef\xbb\xbf" + json.dumps(events).encode()[:-1] + b",\r\n")
    assert rows(loaded, "select line, name, duration_ps // 1000000, stats from events") == [
        ("0", "outer", 4, [("a", "1"), ("b", "2")]),
        ("0", "inner", 1, []),
        ("0", "endless", 2, []),
        ("async net", "request", 6, [("cat", "net")]),
    ]
    assert rows(loaded, "select name, stats['used'] from marks") == [
        ("tick", None),
        ("memory", "9"),
    ]
    assert loaded.warnings == [
        "the trace: 1 ends without a beginning were left out",
        "the trace: 1 spans without an end were extended to the end of the trace",
    ]


def test_a_trace_without_events_is_an_empty_profile():
    assert rows(profile.load(trace()), "select count(*) from events") == [(0,)]


@pytest.mark.usefixtures("_piece_size")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"status": "healthy"}', 'no "traceEvents"'),
        (b'[{"a": 1}, {"a": 2}]', "holds no trace events"),
        (trace(span("a", "soon", 1)), "none of its events is readable .the ts or dur of 'a'"),
        (trace(span("a", 0, 1)).replace(b'"a"', b"@"), "readable .at offset 17: damaged JSON"),
        (json.dumps([span("a", 0, 1)]).encode() * 2, "more text follows the array"),
    ],
    ids=range(5),
)
def test_what_cannot_be_repaired_is_refused(data, message):
    with pytest.raises(CorruptDataError, match=message):
        profile.load(data)


@pytest.mark.parametrize("pid", [1, 7])
def test_a_process_whose_pid_is_the_number_of_a_gpu_stays_on_the_host(pid):
    loaded = profile.load(
        trace(
            {**span("aten::mm", 0, 5), "cat": "cpu_op", "pid": pid, "tid": pid},
            {**span("gemm", 1, 2), "cat": "kernel", "pid": 7, "tid": 7},
            {"ph": "M", "name": "process_labels", "pid": pid, "args": {"labels": f"GPU {pid}"}},
        )
    )
    assert rows(loaded, "select name, plane, depth from events") == [
        ("aten::mm", "/host:CPU", 0),
        ("gemm", "/device:GPU:7", 0),
    ]


def test_arguments_that_chrome_stripped_are_none():
    events = span("a", 0, 1), {"ph": "M", "name": "process_name", "pid": 1}
    loaded = profile.load(trace(*({**event, "args": "__stripped__"} for event in events)))
    assert rows(loaded, "select name, stats from events") == [("a", [])]


@pytest.mark.parametrize(
    ("process", "plane"),
    [
        ("/usr/bin/paceline", "/host:CPU"),
        ("rank 2 paceline", "paceline"),
        ("a /device:X", "/device:X"),
    ],
)
def test_only_the_name_of_a_plane_makes_a_process_one(process, plane):
    naming = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": process}}
    loaded = profile.load(trace(naming, span("a", 0, 1)))
    assert rows(loaded, "select plane from events") == [(plane,)]


def test_a_stream_may_be_named_in_words():
    loaded = profile.load(trace({**span("gemm", 0, 1), "cat": "Kernel", "tid": "stream 7"}))
    assert rows(loaded, "select line from events") == [("Stream #7",)]


@pytest.mark.usefixtures("_piece_size")
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "bad",
    [
        *(b'{"ph": "X", "name": "bad", "ts": 1, "dur": %s}' % dur for dur in BAD_TIMES),
        *(b'{"ph": "X", "name": "bad", "ts": %s, "dur": 1}' % ts for ts in (*BAD_TIMES, b"null")),
        b'{"ph": "X", "name": ["bad"], "ts": 1, "dur": 1}',
        b'{"ph": "X", "args": [{"a": 1}, {"b": inf}], "ts": 1}',
        b'{"ph": "X", "name": @, "ts": 1, "dur": 1}',
        b'{"ph": "X", "args": {"x": %s}}' % (b"[" * TOO_DEEP + b"]" * TOO_DEEP),
        b'{"ph": "M", "name": "process_name", "args": {"name": 1e999}}',
        b"7",
    ],
    ids=lambda bad: bad[10:50].decode(),
)
def test_an_unreadable_event_is_left_out_and_counted(place, bad):
    events = [json.dumps(span(name, 5, 2)).encode() for name in "ab"]
    events.insert(place, bad)
    loaded = profile.load(b'{"traceEvents": [%s], "host_name": "h"}' % b",\n".join(events))
    found = rows(loaded, "select name, start_ps, duration_ps from events order by name")
    assert (loaded.start_ns, found) == (5000, [("a", 0, 2 * 10**6), ("b", 0, 2 * 10**6)])
    assert loaded.to_proto().hostnames == ["h"]
    assert "the trace: 1 unreadable events were left out (" in loaded.warnings[-1]


def test_a_byte_order_mark_changes_nothing():
    data = trace(span("é", 0, 1), host_name="h").replace(b"\\u00e9", "é".encode())
    assert profile.load(b"\xef\xbb\xbf" + data).to_proto() == profile.load(data).to_proto()


@pytest.mark.parametrize("copy", [None, "a.xplane.pb", "a.json"])
def test_what_kineto_says_of_a_collective_survives(tmp_path, copy):
    groups = [{"pg_name": "7", "pg_desc": "mesh_pp", "pg_size": 2, "ranks": [1, 3]}]
    args = {
        KinetoStat.OPERATION: "send",
        KinetoStat.GROUP: "7",
        KinetoStat.GROUP_RANKS: "[1, 3]",
        KinetoStat.DESTINATION: 1,
        KinetoStat.ELEMENTS_IN: 2**33,
        KinetoStat.DTYPE: "BFloat16",
        KinetoStat.SEQUENCE: 41,
    }
    send = {**span("ncclDevKernel_SendRecv", 0, 5, **args), "cat": "kernel"}
    loaded = profile.load(trace(send, distributedInfo={"rank": 1, "pg_config": groups}))
    events = profile.events_of(profile.load(loaded.save(tmp_path / copy)) if copy else loaded)
    assert events.stats_of(0) == {**args, "cat": "kernel"}
    assert json.loads(events.planes[0].stats[KinetoStat.GROUPS]) == groups


def test_real_collectives_can_be_queried_by_group_and_size(corpus):
    loaded = profile.load(corpus / "profiles/kineto/nccl_args_1_of_2")
    query = """select distinct stats['Process Group Name'], stats['Process Group Ranks'] from events
               where name like 'ncclKernel%' and stats['In msg nelems']::bigint > 0"""
    assert rows(loaded, query) == [("0", "[0, 1]")]
    [(groups,)] = rows(loaded, "select value from stats where name = 'pg_config'")
    assert json.loads(groups)[0]["ranks"] == [0, 1]
