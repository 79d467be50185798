import pickle
import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2

from paceline import devices, proto
from paceline.devices._accelerator import Accelerator
from support import ROOT, needs, python


def test_messages_survive_pickling():
    message = proto.VersionDef(producer=3, bad_consumers=[-1])
    assert pickle.loads(pickle.dumps(message)) == message


@needs("tensorflow")
def test_tensorflow_imports_before_us():
    code = """
import tensorflow, paceline.proto
print(tensorflow.train.Example.DESCRIPTOR.full_name, paceline.proto.Example.DESCRIPTOR.full_name)
"""
    assert python(code).split() == ["tensorflow.Example"] * 2


@needs("tensorflow")
def test_tensorflow_imports_after_us_and_parses_our_devices():
    import tensorflow as tf
    from tensorflow.core.util.test_log_pb2 import AvailableDeviceInfo

    gpu = Accelerator("GPU", "Tesla T4", "0000:3b:00.0", 15 << 30, capability=(7, 5))
    for ours in (*devices.available(), gpu.listing(0).message()):
        theirs = AvailableDeviceInfo.FromString(ours.SerializeToString())
        assert str(theirs) == str(ours)
        spec = tf.DeviceSpec.from_string(theirs.name)
        assert (spec.to_string(), spec.device_type) == (ours.name, ours.type)


@needs("tensorflow")
@pytest.mark.parametrize("name", proto.__all__)
def test_fields_are_tensorflows(name):
    from google.protobuf import descriptor_pool
    from tensorflow.core.util import test_log_pb2  # noqa: F401
    from tensorflow.tsl.profiler.protobuf import xplane_pb2  # noqa: F401

    def fields(descriptor):
        return {(f.name, f.number, f.type, f.is_repeated) for f in descriptor.fields}

    ours = getattr(proto, name).DESCRIPTOR
    assert fields(ours) == fields(descriptor_pool.Default().FindMessageTypeByName(ours.full_name))


@needs("grpc_tools")
def test_descriptors_match_the_proto_files(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/generate_protos.py", tmp_path], check=True)
    fresh, shipped = (
        descriptor_pb2.FileDescriptorSet.FromString((folder / "descriptors.binpb").read_bytes())
        for folder in (tmp_path, ROOT / "src/paceline/proto")
    )
    assert fresh == shipped
