"""Failures: noticing one, gathering evidence, naming its cause, and keeping the record.

One failure takes these forms, in this order:

    Fault       an exception in a child that knows its own cause (shard_proto/child.py)
    Failure     the message in which a child reports that, or any other exception
    Finding     the detector's result: which process died, failed or stalled
    Incident    a finding with its cause, evidence and advice; this is what operators see
    Evidence    an incident with all else that bears on it
    Verdict     who is at fault, whether a restart can help, and with which remedy (recovery/judge.py)
    Failed      the event that tells the restart policy of it
"""
