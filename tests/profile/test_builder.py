import copy
import pickle

import pytest
from hypothesis import given, settings, strategies as st

from paceline import profile
from paceline.errors import CorruptDataError
from paceline.profile import Ref, Unsigned, XPlaneBuilder, check_plane
from paceline.profile.xplane._values import to_values
from paceline.proto import XEvent, XEventMetadata, XLine, XPlane, XSpace, XStat, XStatMetadata
from support import needs, python
from support.profiles import xprof, xprof_steps

EVERY_KIND = {"i": -1, "u": Unsigned(1), "d": 0.5, "s": "text", "b": b"\xff", "r": Ref("shared")}
FIELDS = ["int64_value", "uint64_value", "double_value", "str_value", "bytes_value", "ref_value"]


def timeline(plane):
    return [
        (
            line.id,
            plane.event_metadata[event.metadata_id].name,
            line.timestamp_ns * 1000 + event.offset_ps,
            to_values(plane, [*plane.event_metadata[event.metadata_id].stats, *event.stats]),
        )
        for line in plane.lines
        for event in line.events
    ]


def test_every_kind_of_stat_stands_on_events_metadata_and_the_plane():
    builder = XPlaneBuilder("p", id=3)
    key = builder.event_id("op", display_name="Op", metadata=b"m", stats=EVERY_KIND, children=["c"])
    builder.line(1).add_event("op", 0, 5, stats=EVERY_KIND)
    for name, value in EVERY_KIND.items():
        builder.set_stat(name, 0)
        builder.set_stat(name, value)
    plane = builder.build()
    assert (plane.id, plane.name, check_plane(plane)) == (3, "p", [])
    for owner in (plane, plane.event_metadata[key], plane.lines[0].events[0]):
        assert [stat.WhichOneof("value") for stat in owner.stats] == FIELDS
        assert to_values(plane, owner.stats) == EVERY_KIND
    assert [plane.event_metadata[id].name for id in plane.event_metadata[key].child_id] == ["c"]


def test_lines_are_got_added_inserted_removed_and_cleared():
    builder = XPlaneBuilder()
    first = builder.line(-5, name="first")
    builder.line(2)
    builder.insert_line(0, 9)
    assert builder.line(-5) is builder.get_line(-5) is first
    builder.remove_line(2)
    first.add_event("late")
    assert builder.get_line(2) is None
    assert [(line.id, len(line.events)) for line in builder.build().lines] == [(9, 0), (-5, 1)]
    builder.clear_lines()
    assert builder.lines == list(builder.build().lines) == []


def test_a_removed_line_takes_no_events():
    builder = XPlaneBuilder()
    line = builder.line(1)
    builder.remove_line(1)
    with pytest.raises(ValueError, match="line 1 has been removed"):
        line.add_event("lost")


def test_parents_come_first_and_a_new_timestamp_moves_no_event():
    builder = XPlaneBuilder()
    builder.line(1, timestamp_ns=10).add_event("child", 0, 1)
    builder.line(1, timestamp_ns=4).add_event("parent", 6000, 9)
    assert timeline(builder.build()) == [(1, "parent", 10_000, {}), (1, "child", 10_000, {})]


def test_an_aggregate_has_a_count_in_place_of_an_offset():
    builder = XPlaneBuilder()
    builder.line(1).add_aggregate("op", 7, 700)
    event = builder.build().lines[0].events[0]
    assert (event.WhichOneof("data"), event.num_occurrences) == ("num_occurrences", 7)


def test_a_flow_joins_events_of_two_planes():
    host, device = XPlaneBuilder("/host:CPU"), XPlaneBuilder("/device:GPU:0")
    launch, kernel = host.line(1).add_event("launch"), device.line(1).add_event("kernel")
    assert host.add_flow(launch, kernel) == launch.stats["_p"] == kernel.stats["_c"]
    assert check_plane(host.build()) == check_plane(device.build()) == []


def test_flows_of_planes_that_are_built_apart_stay_apart():
    def flow(start_ps):
        builder = XPlaneBuilder("/host:CPU")
        return builder.add_flow(*(builder.line(id).add_event("a", start_ps) for id in (1, 2)))

    assert flow(0) == flow(0) != flow(1)


def test_a_flow_has_many_consumers_and_one_producer():
    builder = XPlaneBuilder()
    a, b, c = (builder.line(1).add_event(name) for name in "abc")
    assert builder.add_flow(a, b) == builder.add_flow(a, c)
    with pytest.raises(ValueError, match="another producer"):
        builder.add_flow(b, c)


def test_metadata_maps_behave_like_dicts():
    builder = XPlaneBuilder()
    builder.event_metadata[7] = XEventMetadata(name="op")
    builder.stat_metadata[1] = XStatMetadata(name="key", description="what it is")
    assert builder.event_metadata[7].id == builder.event_id("op") == 7
    assert builder.stat_metadata.intern("other") == 2
    assert builder.event_metadata.get(8, "default") == "default"
    assert 8 not in builder.event_metadata
    del builder.event_metadata[7]
    assert (len(builder.event_metadata), len(builder.stat_metadata)) == (0, 2)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda b: b.event_metadata.pop(1), ValueError),
        (lambda b: b.stat_metadata.pop(1), ValueError),
        (lambda b: b.event_metadata.update({2: XEventMetadata(id=3)}), ValueError),
        (lambda b: b.event_metadata.update({2: XEventMetadata(child_id=[9])}), ValueError),
        (lambda b: b.event_metadata.update({2: XEventMetadata(stats=[XStat()])}), ValueError),
        (lambda b: b.line(1).add_event(9), KeyError),
        (lambda b: b.line(1).add_event("op", 0, -1), ValueError),
        (lambda b: b.line(1).add_event("op", stats={"key": None}), TypeError),
        (lambda b: b.add_lines([XLine(id=2), XLine(id=1)]), ValueError),
        (lambda b: b.add_line(XLine(id=2, events=[XEvent(metadata_id=9)])), ValueError),
        (lambda b: b.add_line(b.line(1)), TypeError),
        (lambda b: b.set_line(0, XLine(events=[XEvent(metadata_id=9)])), ValueError),
        (lambda b: b.set_line(1, XLine()), IndexError),
        (lambda b: b.lines.append(XLine()), TypeError),
        (lambda b: b.line(1).events.clear(), TypeError),
        (lambda b: setattr(b.line(1), "events", []), AttributeError),
        (lambda b: setattr(b.line(1).events[0], "start_ps", 5), AttributeError),
        (lambda b: b.remove_stat("absent"), KeyError),
        (lambda b: b.event_metadata.clear(), ValueError),
        (lambda b: b.merge(XSpace()), TypeError),
        (lambda b: b.line(2, timestamp_ns=1.5), TypeError),
        (lambda b: b.line(1, timestamp_ns=10**18), ValueError),
    ],
)
def test_a_change_that_would_spoil_the_plane_is_refused(change, error):
    builder = XPlaneBuilder()
    builder.line(1).add_event("op", stats={"key": Ref("value")})
    before = builder.build()
    with pytest.raises(error):
        change(builder)
    assert builder.build() == before


def test_merging_joins_lines_and_keeps_metadata_that_differs():
    ours, theirs = XPlaneBuilder(), XPlaneBuilder()
    ours.event_id("op", stats={"flops": 1})
    ours.line(1, timestamp_ns=5).add_event("op")
    theirs.line(1, timestamp_ns=2, display_id=8).add_event("other", stats={"why": Ref("this")})
    theirs.event_id("op", stats={"flops": 2}, children=["other"])
    theirs.line(2).add_event("op")
    ours.merge(theirs.build())
    plane = ours.build()
    assert timeline(plane) == [
        (1, "other", 2000, {"why": "this"}),
        (1, "op", 5000, {"flops": 1}),
        (2, "op", 0, {"flops": 2}),
    ]
    [child] = plane.event_metadata[plane.lines[1].events[0].metadata_id].child_id
    assert (plane.event_metadata[child].name, plane.lines[0].display_id) == ("other", 8)


def test_real_planes_survive_starting_from_and_merging(corpus):
    space = XSpace.FromString((corpus / "profiles/xplane/jax_rocm_gemm.xplane.pb").read_bytes())
    for plane in space.planes:
        merged = XPlaneBuilder()
        merged.merge(plane)
        for builder in (merged, XPlaneBuilder.from_plane(plane)):
            assert sorted(map(str, timeline(builder.build()))) == sorted(map(str, timeline(plane)))


def test_the_checker_lists_each_fault_once():
    builder = XPlaneBuilder("p")
    builder.set_stat("key", 1)
    plane = builder.build()
    plane.stats.add(metadata_id=1, ref_value=6)
    plane.event_metadata[1].child_id.append(5)
    line = plane.lines.add(id=2)
    line.events.add(metadata_id=4)
    line.events.add(metadata_id=4).stats.add(metadata_id=3)
    assert check_plane(plane) == [
        "event_metadata has the key 1 for an entry whose id is 0",
        "the plane stat 'key' is repeated",
        "the plane has a stat with the dangling reference 6",
        "event metadata 1 has the dangling child id 5",
        "an event on line 2 has the dangling metadata id 4 (2 times)",
        "an event on line 2 has a stat with the dangling id 3",
    ]
    with pytest.raises(CorruptDataError, match="'p' is faulty"):
        XPlaneBuilder.from_plane(plane)


def test_building_loads_no_heavy_library():
    code = "import sys, paceline.profile; print({'numpy', 'pyarrow', 'duckdb'} & set(sys.modules))"
    assert python(code) == "set()\n"


def sample():
    builder = XPlaneBuilder("/device:GPU:2")
    builder.set_stat("cores", 8)
    builder.event_id("a", children=["b"])
    for id, name in ((1, "a"), (2, "b")):
        builder.line(id, name=name).add_event(name, id, 5, stats={"why": Ref(name)})
    return builder


def test_clear_leaves_a_new_builder():
    builder = sample()
    line, metadata = builder.line(1), builder.event_metadata
    assert builder.id == 2
    builder.clear()
    assert builder.build() == XPlane()
    builder.line(1).add_event("new")
    assert (list(metadata), check_plane(builder.build())) == ([1], [])
    with pytest.raises(ValueError, match="removed"):
        line.add_event("lost")


def test_writing_to_stats_changes_the_plane():
    builder = sample()
    for owner in (builder, builder.line(1).events[0]):
        owner.clear_stats()
        owner.stats.update(a=1, b=Ref("x"), c=2.5)
        owner.remove_stat("a")
        del owner.stats["c"]
        assert owner.stats == {"b": "x"}
    plane = builder.build()
    assert to_values(plane, plane.stats) == timeline(plane)[0][3] == {"b": "x"}


def test_whole_lines_are_added_inserted_and_replaced():
    builder = sample()
    first, second = builder.build().lines
    builder.clear_lines()
    builder.add_lines([first, XLine(id=7)])
    builder.insert_line(0, XLine(id=8))
    builder.set_line(-1, second)
    builder.set_line(0, XLine(id=8, name="again"))
    assert list(builder.build().lines) == [XLine(id=8, name="again"), first, second]
    first.name = "changed later"
    assert builder.line(1).name == "a"
    assert builder.line(1, name="").build().name == ""


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from("aaerRc"), st.integers(0, 99)), max_size=20))
def test_events_are_edited_and_removed_as_in_a_list(operations):
    line, expected, held = XPlaneBuilder().line(1), [], []
    for operation, number in operations:
        at = number % max(len(held), 1)
        if operation == "a" or not held:
            held.append(line.add_event("same", 0, 1))
            expected.append(("same", 0, 1))
        elif operation == "e":
            event = line.events[at]
            event.name, event.offset_ps, event.duration_ps = expected[at] = "new", -number, number
        elif operation == "c":
            line.clear_events()
            expected, held = [], []
        else:
            line.remove_event(held[at] if operation == "r" else at)
            del expected[at]
            with pytest.raises(ValueError, match="removed"):
                held.pop(at).set_stat("lost", 1)
        assert line.events == held
        assert [(event.name, event.offset_ps, event.duration_ps) for event in held] == expected


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda builder: pickle.loads(pickle.dumps(builder))]
)
def test_a_copy_shares_nothing(clone):
    builder = sample()
    other = clone(builder)
    assert other.build() == builder.build()
    other.line(1).add_event("c", stats={"new": 1})
    other.remove_line(2)
    assert builder.build() == sample().build()


def test_a_builder_merges_another_or_itself():
    builder = XPlaneBuilder()
    builder.merge(sample())
    assert timeline(builder.build()) == timeline(sample().build())
    builder.merge(builder)
    assert len(timeline(builder.build())) == 4


def test_merging_names_only_a_builder_that_has_no_name():
    builder = XPlaneBuilder()
    for name in ("/device:GPU:3", "/device:GPU:4"):
        builder.merge(XPlaneBuilder(name))
        assert (builder.name, builder.id) == ("/device:GPU:3", 3)


@pytest.mark.parametrize(
    ("times", "error", "advice"),
    [
        ((0.5, 1), TypeError, r"offset_ps must be an int of picoseconds, such as round\(seconds"),
        ((0, None), TypeError, "duration_ps must be an int"),
        ((18 * 10**20, 1), ValueError, "since the epoch in the line's timestamp_ns"),
    ],
)
def test_a_wrong_time_says_what_to_give(times, error, advice):
    with pytest.raises(error, match=advice):
        XPlaneBuilder().line(1).add_event("a", *times)


def launching(*names):
    """Return a host whose steps of 10 ms each launch a kernel of 6 ms on every device."""
    host, devices = XPlaneBuilder("/host:CPU"), [XPlaneBuilder(name) for name in names]
    for step in range(4):
        start = step * 10**10
        host.line(1).add_event("train", start, 10**10, stats={"_r": 1, "step_num": step})
        launch = host.line(1).add_event("launch", start + 10**8, 10**8)
        for device in devices:
            host.add_flow(launch, device.line(1).add_event("gemm", start + 10**9, 6 * 10**9))
    return [builder.build() for builder in (host, *devices)]


@needs("xprof")
@pytest.mark.parametrize("name", ["a.xplane.pb", "logs"])
def test_xprof_counts_the_steps_of_a_gpu_that_flows_lead_to(tmp_path, name):
    steps = xprof_steps(profile.load(launching("/device:GPU:0")).save(tmp_path / name))
    assert [step["deviceComputeTimeMs"] for step in steps] == [6] * 4


DEVICES = ["/device:GPU:0", "/device:GPU:1", "/device:NPU:0", "/device:CUSTOM:a", "/device:X"]


@needs("xprof")
def test_xprof_shows_every_device_on_its_own(tmp_path):
    paths = profile.load(launching(*DEVICES)).save(tmp_path / "a.xplane.pb")
    events = xprof(paths, "trace_viewer@")["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    shown = [names[e["pid"]].split(":")[-2:] for e in events if e["name"] == "gemm"]
    expected = [["GPU", "0"], ["GPU", "1"], ["NPU", "0"], ["CUSTOM", "a"], ["CUSTOM", "X"]]
    assert sorted(shown) == sorted(expected * 4)


def test_a_device_that_was_renamed_for_xprof_reads_back_as_it_was_built(tmp_path):
    planes = launching(*DEVICES)
    again = profile.load(profile.load(planes).save(tmp_path / "a.xplane.pb"))
    assert list(again.to_proto().planes) == planes
