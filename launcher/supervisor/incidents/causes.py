"""What an operator can do about each cause. docs/troubleshooting.md says more."""

from shard_proto.causes import Cause

ADVICE = {str(cause): cause.advice for cause in Cause}

_ITS_OWN = "The worker's last output usually says why."
# Where the advice above speaks of shards.
FOR_WORKERS = {
    **dict.fromkeys(("segfault", "aborted", "exited"), _ITS_OWN),
    "illegal_instruction": "Its native code was built for a newer CPU. In a virtual machine, pass the host's flags on.",
    "host_oom": "Raise the memory limit, or make the worker use less.",
}
