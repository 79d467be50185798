"""Folders that TensorFlow Datasets wrote, RLDS among them."""

from typing import TYPE_CHECKING

from paceline._common import lazy_face

if TYPE_CHECKING:
    from paceline.records.tfds._folder import (
        INFO as INFO,
        find_version as find_version,
        find_versions as find_versions,
        parts_of as parts_of,
        read_splits as read_splits,
    )
    from paceline.records.tfds._open import open_tfds as open_tfds
    from paceline.records.tfds._source import StepSource as StepSource, TfdsSource as TfdsSource
    from paceline.records.tfds._steps import Steps as Steps
else:
    __getattr__ = lazy_face(__name__)
