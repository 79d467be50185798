"""Spans and steps, written to a journal. `paceline.span` and `paceline.step` come from here."""

__all__: list[str] = []

from typing import TYPE_CHECKING

from paceline._common import lazy_face

if TYPE_CHECKING:
    from paceline.recorder._collectives import (
        collective as collective,
        declare_group as declare_group,
    )
    from paceline.recorder._device import DeviceLine as DeviceLine
    from paceline.recorder._device_clock import (
        DeviceClock as DeviceClock,
        Event as Event,
        Passed as Passed,
    )
    from paceline.recorder._notices import (
        guarded as guarded,
        note as note,
        notice as notice,
        notice_fault as notice_fault,
    )
    from paceline.recorder._recording import (
        dump_stacks_to as dump_stacks_to,
        flush as flush,
        is_recording as is_recording,
        start as start,
        stop as stop,
    )
    from paceline.recorder._samples import sample_workers as sample_workers, see_batch as see_batch
    from paceline.recorder._spans import (
        Span as Span,
        new_span as new_span,
        span as span,
        user_frame as user_frame,
        user_source as user_source,
    )
    from paceline.recorder._steps import (
        infer_step as infer_step,
        observe_steps as observe_steps,
        step as step,
        time_result as time_result,
    )
    from paceline.recorder._vitals import map_vitals as map_vitals, memory_file as memory_file
else:
    __getattr__ = lazy_face(__name__)
