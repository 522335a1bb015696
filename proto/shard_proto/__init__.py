"""What the processes of a server share: message definitions, the control channel and the progress page."""

VERSION = "0.2.0"
