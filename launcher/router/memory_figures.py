"""Adds to a status the memory that this machine and its shards use. It is read only when someone asks."""

from contextlib import suppress

import psutil

from launcher.host.cgroup import Cgroups
from shard_proto.v1.inference_pb2 import DeviceStatus, Status


def with_memory_figures(status: Status, *, has_local_shards: bool) -> Status:
    if not has_local_shards:  # the pids are those of other machines
        return status
    measured = Status()
    measured.CopyFrom(status)
    shards = [shard for replica in measured.replicas for shard in replica.shards]
    for shard in [*shards, *measured.spares]:
        if shard.pid:
            with suppress(psutil.Error):  # it may have just ended
                shard.memory_bytes = psutil.Process(shard.pid).memory_info().rss
    for device in measured.devices:
        if device.id == "cpu":
            _add_machine_memory(device)
    return measured


def _add_machine_memory(device: DeviceStatus) -> None:
    machine = psutil.virtual_memory()
    cgroups = Cgroups()
    limit = cgroups.memory_limit()
    used = cgroups.memory_used()
    if limit and limit < machine.total and used is not None:
        device.memory_total = limit
        device.memory_used = used
    else:
        device.memory_total = machine.total
        device.memory_used = machine.total - machine.available
