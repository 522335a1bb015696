"""Starts, watches, diagnoses and replaces every other process, from one loop that never blocks.

Where to begin reading:

- The loop and its signals: `Supervisor.turn` and `Supervisor.handle_sighup`, in supervisor.py.
- A failure: `Unit.poll`, in units/base.py. It is noticed in incidents/detector.py, given a cause in
  incidents/diagnosis.py, judged in recovery/judge.py, and answered in recovery/restart_policy.py.
- A reload: generations/reload.py, which takes each step from generations/reload_policy.py.
- An operator's command: commands/book.py, which takes each step from commands/policy.py.
- What all models share is a `Host`, in units/host.py. What one model has under one config is a `Generation`.
"""
