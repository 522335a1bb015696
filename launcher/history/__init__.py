"""The incidents that are kept under `supervisor.state_dir`, where they outlive the launcher.

    location     which folder that is
    format       what its files hold; docs/operations/history.md describes that for other readers
    files        writing a file whole, and the locks that tell whether its writer lives
    store        the stored incidents, and their bound
    runs         the mark of a launcher that runs, and the incidents in which a run ends
    recorder     the launcher's thread, which does all of the writing
    reader       the history as the route and the commands show it
    redaction    what of it may leave the machine in a bug report

Any access to the folder may hang, so in a server only the recorder's thread makes one. The router reads a copy in
the launcher's memory, which supervisor/incidents/history.py keeps.
"""
