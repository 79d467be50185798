import importlib.metadata
import json
import os
import socket

from paceline import devices, profile, proto
from paceline.devices._inventory import as_stats, inventory
from support import cli


def test_an_inventory_has_what_ranks_can_differ_in(nvml, monkeypatch):
    nvml.add("GPU-aa", place=0)
    nvml.add("GPU-bb", place=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    found = inventory()
    assert (found.hostname, found.gpu_uuids) == (socket.gethostname(), ["GPU-bb"])
    assert found.libraries["numpy"] == importlib.metadata.version("numpy")
    stats = as_stats(found)
    assert proto.Inventory.FromString(stats["inventory"]) == found
    assert (stats["cpus"], stats["/device:GPU:0 memory_limit"]) == (found.cpus, 40 << 30)


def test_a_jobs_profiles_hold_its_devices_and_its_report_warns_of_a_shared_gpu(nvml, tmp_path):
    nvml.add("GPU-aa", place=0)
    (tmp_path / "train.py").write_text("import paceline\nfor _ in range(20): paceline.step()")
    cli("run", "-n", 2, "-o", "out", "train.py", cwd=tmp_path)
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert "Ranks 0, 1 share 1 GPU" in str(verdict["warnings"])
    saved = sorted(tmp_path.glob("out/plugins/profile/*/rank*.xplane.pb"))
    assert len(saved) == 2
    for path in saved:
        [written] = [
            proto.Inventory.FromString(stat.bytes_value)
            for plane in profile.load(path).to_proto().planes
            for stat in plane.stats
            if plane.stat_metadata[stat.metadata_id].name == "inventory"
        ]
        assert [device.name for device in written.devices] == ["/device:CPU:0", "/device:GPU:0"]


def test_the_command_prints_the_messages_fields_without_loading_protobuf():
    printed = cli("devices", "--json", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "paceline.devices" in printed.stderr
    assert "protobuf" not in printed.stderr
    listed = [
        proto.AvailableDeviceInfo(**fields) for fields in json.loads(printed.stdout)["devices"]
    ]
    assert listed == devices.available()
