"""A rank's journal: what it holds, where it lies, and how it is written and read.

docs/formats/journal.md describes the stored form. Nothing here is public.
"""

__all__: list[str] = []

from typing import TYPE_CHECKING

from paceline._common import lazy_face

if TYPE_CHECKING:
    from paceline.journal._codec import decode as decode, encode as encode
    from paceline.journal._detail_notes import (
        FIRST_WORKER as FIRST_WORKER,
        NODE_COLUMNS as NODE_COLUMNS,
        SAMPLE_COLUMNS as SAMPLE_COLUMNS,
        STEPPING_THREAD as STEPPING_THREAD,
        Batches as Batches,
        Samples as Samples,
    )
    from paceline.journal._failure_notes import (
        AllocatorPeak as AllocatorPeak,
        Escaped as Escaped,
        Exhausted as Exhausted,
        Lingering as Lingering,
        Memory as Memory,
        MemorySample as MemorySample,
        Queued as Queued,
        Resident as Resident,
    )
    from paceline.journal._following import (
        Follower as Follower,
        StepReader as StepReader,
        StepTimes as StepTimes,
        last_steps as last_steps,
    )
    from paceline.journal._layout import (
        Run as Run,
        Series as Series,
        attempt_folder as attempt_folder,
        attempts as attempts,
        find_run as find_run,
        last_attempt as last_attempt,
        monitor_file as monitor_file,
        new_run as new_run,
        parse_file_name as parse_file_name,
        place_of as place_of,
        rank_folder as rank_folder,
        ranks as ranks,
        run_folder as run_folder,
        runs as runs,
        unplaced_folder as unplaced_folder,
    )
    from paceline.journal._notes import (
        Clock as Clock,
        Compiled as Compiled,
        Entered as Entered,
        Exit as Exit,
        Frame as Frame,
        Gpu as Gpu,
        GpuHealth as GpuHealth,
        Group as Group,
        Heartbeat as Heartbeat,
        Inventory as Inventory,
        Missed as Missed,
        Note as Note,
        Notice as Notice,
        Open as Open,
        Raised as Raised,
        Role as Role,
        Stack as Stack,
        Stall as Stall,
        Start as Start,
        State as State,
        Stopping as Stopping,
        Suspended as Suspended,
        Uncounted as Uncounted,
        UnseenWaits as UnseenWaits,
        Via as Via,
        Why as Why,
        clock_id as clock_id,
    )
    from paceline.journal._reading import Chunks as Chunks, read_rank as read_rank
    from paceline.journal._schema import (
        BACKWARD as BACKWARD,
        COMPILE as COMPILE,
        DEVICE_LINE as DEVICE_LINE,
        EVALUATION as EVALUATION,
        FETCH as FETCH,
        FORWARD as FORWARD,
        GRADIENT_WAIT as GRADIENT_WAIT,
        GRAPH_REPLAY as GRAPH_REPLAY,
        HEARTBEAT_S as HEARTBEAT_S,
        HOST_PLANE as HOST_PLANE,
        NOTES_PLANE as NOTES_PLANE,
        OPTIMIZER as OPTIMIZER,
        PHASES as PHASES,
        RECV as RECV,
        SEND as SEND,
        STEP as STEP,
        STREAM_WAIT as STREAM_WAIT,
        WAIT_FOR as WAIT_FOR,
        WORKER_START as WORKER_START,
        Phase as Phase,
        Stat as Stat,
    )
    from paceline.journal._values import (
        Value as Value,
        stored_stats as stored_stats,
        stored_text as stored_text,
    )
    from paceline.journal._writing import (
        LIMITS as LIMITS,
        Limits as Limits,
        NoteWriter as NoteWriter,
        header as header,
        start_rank_writer as start_rank_writer,
    )
else:
    __getattr__ = lazy_face(__name__)
