"""Every cause that an incident can have, with what an operator can do about it.

The values are public: they are in `/status`, the log and the metrics. docs/troubleshooting.md has a row for each.

To add one, add a member here and recognise it in one place:

- in a child that can tell, with `raise Fault(cause, summary)`, and with an `exit_code` if a restart cannot help;
- from a CUDA error, in shard/gpu_errors.py;
- from an Xid, in launcher/supervisor/recovery/gpu_health.py and allocator.py;
- from a signal or a stall, in launcher/supervisor/incidents/diagnosis.py.

A new cause is retried, may be blamed on a request, and has no remedy. The lists at the top of judge.py and ladders.py,
in launcher/supervisor/recovery/, change that.
"""

from enum import StrEnum
from typing import Self

_REPORT = "If it recurs, report it, with the file that `launcher report` writes."
_SEE_WORKERS_OUTPUT = "The worker's last output usually says why."


class Cause(StrEnum):
    advice: str
    worker_advice: str  # takes its place for a worker, where the advice speaks of shards

    def __new__(cls, value: str, advice: str = "", worker_advice: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.advice = advice
        member.worker_advice = worker_advice
        return member

    ILLEGAL_INSTRUCTION = (
        "illegal_instruction",
        "Native code used an instruction that this CPU lacks; the stack shows which module. In a virtual machine, pass "
        "the host's CPU flags through (QEMU and Proxmox: CPU type `host`). Or lower shards.cpu_isa.",
        "Its native code was built for a newer CPU. In a virtual machine, pass the host's flags on.",
    )
    SEGFAULT = (
        "segfault",
        f"Native code crashed; the stack shows where. Another shards.backend may avoid it. {_REPORT}",
        _SEE_WORKERS_OUTPUT,
    )
    BUS_ERROR = (
        "bus_error",
        "Mapped memory went away. Check whether a weight file was truncated, its disk or mount failed, or /dev/shm is "
        "full (Docker: --shm-size=1g).",
    )
    ABORTED = (
        "aborted",
        f"A native library gave up; its reason is usually in the last output. {_REPORT}",
        _SEE_WORKERS_OUTPUT,
    )
    KILLED = (
        "killed",
        "Something outside the server sent this signal, and the kernel counted no kill for memory. Look for an "
        "operator, a script, or a user-space memory killer such as earlyoom or systemd-oomd.",
    )
    HOST_OOM = (
        "host_oom",
        "Raise the memory limit, or lower shards.cache_tokens, shards.replicas or supervisor.spares.",
        "Raise the memory limit, or make the worker use less.",
    )
    GPU_OOM = (
        "gpu_oom",
        "Another job may have taken memory on this GPU; the evidence lists its processes. Give the server the card to "
        "itself, or lower shards.gpu_memory_fraction, shards.max_step_tokens or model.max_context.",
    )
    GPU_FAULT = (
        "gpu_fault",
        "Look for Xid messages in the kernel log (dmesg) and for ECC errors in nvidia-smi -q. A retired GPU needs a "
        "reset or a reboot. If a fault recurs on healthy hardware, try another shards.backend.",
    )
    UNSUPPORTED_MODEL = (
        "unsupported_model",
        "docs/models.md lists what can be served, and how to add a family.",
    )
    DESYNCHRONIZED = (
        "desynchronized",
        f"This rank missed a step or a collective that its peers ran. {_REPORT}",
    )
    EXCEPTION = (
        "exception",
        f"The stack shows where it was raised. {_REPORT}",
    )
    EXITED = (
        "exited",
        f"Nothing in the server exits by itself; the last output may show which library did. {_REPORT}",
        _SEE_WORKERS_OUTPUT,
    )
    STALLED = (
        "stalled",
        "The stack and the thread states show what it was waiting for. If it was only slow, raise "
        "supervisor.stall_timeout, or supervisor.startup_stall_timeout for a start.",
    )
    # Only its advice is used: the incident of a stopped process has the cause STALLED.
    STOPPED = (
        "stopped",
        "It was stopped from outside (SIGSTOP or a debugger). Raise supervisor.stall_timeout while debugging.",
    )
    WEIGHTS_CHANGED = (
        "weights_changed",
        "The server loads the new weights by itself. To change weights without ending a stream, put the new ones in "
        "another folder and reload the server.",
    )
    SELF_TEST_FAILED = (
        "self_test_failed",
        f"This back end is wrong on this hardware. Set shards.backend to auto. {_REPORT}",
    )
    GRAPH_FAILED = (
        "graph_failed",
        "A CUDA graph could not be captured, or its replay gave other results than a step without one. The server goes "
        f"on without graphs; set shards.cuda_graphs to false to start that way. {_REPORT}",
    )
    COLLECTIVE_FAILED = (
        "collective_failed",
        "The ranks cannot talk to each other. On GPUs, broken peer-to-peer access (PCIe ACS, the IOMMU) or a small "
        "/dev/shm are the usual causes; NCCL_DEBUG=INFO tells more.",
    )
    VERSION_MISMATCH = (
        "version_mismatch",
        "shardkeeper was upgraded while it ran. Restart the launcher.",
    )
    SPAWN_FAILED = (
        "spawn_failed",
        "The machine is out of processes, descriptors or memory. Check ulimit and the cgroup's pids.max.",
    )
    PORT_IN_USE = (
        "port_in_use",
        "Stop whatever holds the port, or set server.grpc_port to another.",
    )
    UNPLACED = (
        "unplaced",
        "`ray status` shows what is free. Add a node, or lower shards.replicas or shards.tensor_parallel.",
    )
    NODE_LOST = (
        "node_lost",
        "Check that machine and its network. If it was only slow, raise cluster.node_timeout.",
    )
    NODE_FAILED = (
        "node_failed",
        "The node's own incidents and log lines come before this one.",
    )
    UNREACHABLE = (
        "unreachable",
        "The router cannot connect to the replica. In a cluster, allow TCP from the head to a node's ephemeral ports.",
    )
    UNATTENDED = (
        "unattended",
        f"The replica had lost track of a request, which is submitted again. {_REPORT}",
    )
