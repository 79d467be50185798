"""What the hooks of any framework need: patching, watching imports, and inferring steps."""

from typing import TYPE_CHECKING

from paceline._common import lazy_face

if TYPE_CHECKING:
    from paceline.hooks.core._garbage import (
        on_collection as on_collection,
        watch_garbage as watch_garbage,
    )
    from paceline.hooks.core._imports import on_import as on_import
    from paceline.hooks.core._patches import Patches as Patches, Watch as Watch, Watcher as Watcher
    from paceline.hooks.core._sites import source_of as source_of, span_here as span_here
    from paceline.hooks.core._steps import StepInference as StepInference
else:
    __getattr__ = lazy_face(__name__)
