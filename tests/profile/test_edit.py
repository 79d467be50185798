import pytest

from paceline import profile
from paceline.errors import SchemaError
from paceline.profile import XPlaneBuilder
from support import needs
from support.profiles import rows, span, trace, xprof_steps

US = 10**6


@pytest.fixture(scope="module")
def job():
    """Two ranks, each with four steps of 100 us that hold a long and a short operation."""
    parts = (("ProfilerStep#{}", 0, 100), ("long", 10, 50), ("short", 70, 1))
    events = [
        span(name.format(step), 100 * step + start, duration, at=100 * step + start)
        for step in range(4)
        for name, start, duration in parts
    ]
    return profile.load([trace(*events, baseTimeNanoseconds=1)] * 2)


def unmarked(**stats):
    builder = XPlaneBuilder("/host:CPU")
    for step in range(5):
        own = {name: value(step) for name, value in stats.items()}
        builder.line(1).add_event("train", step * 10**9, 8 * 10**8, stats=own)
        for layer in range(3):
            builder.line(1).add_event("layer", step * 10**9 + layer * 10**8, 10**7)
    return profile.load(builder.build())


@pytest.mark.parametrize(
    ("filters", "kept", "report"),
    [
        ({"ranks": [1]}, "rank = 1", "12 of 24 events: 12 of other ranks"),
        ({"steps": range(1, 3)}, "step in (1, 2)", "12 of 24 events: 12 outside the steps"),
        ({"min_duration_ps": 200 * US}, "depth = 0", "16 of 24 events: 16 too short"),
        (
            {"start_ps": 160 * US, "end_ps": 210 * US},
            "stats['at'] in ('100', '170', '200')",
            "18 of 24 events: 8 before the start, 10 after the end",
        ),
    ],
)
def test_a_filter_says_what_it_dropped(job, filters, kept, report):
    selected = job.select(**filters)
    query = "select rank, name, step, start_ps, duration_ps, stats from events"
    assert rows(selected, query) == rows(job, f"{query} where {kept}")
    assert selected.warnings == [f"dropped {report}"]
    assert rows(profile.load(selected.to_proto()), query) == rows(selected, query)


def test_selecting_steps_keeps_their_numbers_where_markers_state_none():
    selected = unmarked(_r=lambda step: 1).select(steps=[3])
    assert rows(selected, "select distinct step from events") == [(3,)]


def test_selecting_what_is_not_there_is_refused(job):
    with pytest.raises(SchemaError, match=r"none of those ranks, only \[0, 1\]"):
        job.select(ranks=[7])
    with pytest.raises(SchemaError, match="none of those steps, only 0 to 3"):
        job.select(steps=[7])
    with pytest.raises(SchemaError, match="marks no steps"):
        unmarked().select(steps=[0])


def test_steps_are_inferred_from_the_outermost_event_that_repeats():
    stepped = unmarked().with_steps()
    assert stepped.warnings == ["inferred 4 steps from 'train'"]
    query = "select step, count(*), max(duration_ps) from events group by 1 order by 1"
    assert rows(stepped, query) == [*((step, 5, 10**9) for step in range(4)), (None, 4, 8 * 10**8)]
    assert unmarked().with_steps(event="layer").warnings == ["inferred 14 steps from 'layer'"]


@pytest.mark.parametrize("outer", ["PjitFunction(update)", "$train.py:9 step"])
def test_steps_of_jax_are_inferred_from_its_calls_and_not_from_xlas_threads(outer):
    events = [span(outer, 100 * step, 5) for step in range(4)]
    events += [span("PjitFunction(update)", 100 * step + 1, 3) for step in range(4)]
    events += [{**span("dot", 50 * half + 5, 40), "tid": 2} for half in range(8)]
    stepped = profile.load(trace(*events)).with_steps()
    assert stepped.warnings == [f"inferred 3 steps from {outer!r}"]


def test_the_optimizer_ends_an_inferred_step():
    events = [span("forward", 10 * step, 7) for step in range(3)]
    events += [span("Optimizer.step#SGD.step", 10 * step + 8, 1) for step in range(3)]
    stepped = profile.load(trace(*events)).with_steps()
    assert rows(stepped, "select start_ps from events where name = 'step'") == [
        (9 * US,),
        (19 * US,),
    ]


def test_a_step_number_may_be_text_as_in_the_json_of_jax():
    loaded = unmarked(step_num=lambda step: str(step + 10))
    assert rows(loaded, "select min(step), max(step) from events") == [(10, 14)]


@needs("xprof")
@pytest.mark.parametrize(("stats", "steps"), [({}, 4), ({"step_num": int}, 5)])
def test_xprof_finds_steps_once_they_are_marked(tmp_path, stats, steps):
    loaded = unmarked(**stats)
    assert xprof_steps(loaded.save(tmp_path)) == []
    assert len(xprof_steps(loaded.with_steps().save(tmp_path))) == steps


def test_steps_that_cannot_be_made_are_explained(job):
    with pytest.raises(SchemaError, match=r"no host event repeats.*StepTraceAnnotation"):
        profile.load(trace(span("once", 0, 1))).with_steps()
    with pytest.raises(SchemaError, match="no thread has two events called 'typo'"):
        unmarked().with_steps(event="typo")
    with pytest.raises(SchemaError, match="already marks its steps"):
        job.with_steps(event="long")
