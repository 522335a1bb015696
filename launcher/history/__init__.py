"""The incidents that are kept under `supervisor.state_dir`."""
