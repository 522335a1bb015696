"""The image's health check: prints what /health says, and exits with 0 if that is 200 and with 1 if not.

The address may come from a variable, a flag or a file, so this asks the kernel where the launcher listens.
"""

import argparse
import http.client
import ssl
import sys
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import PurePath

import psutil

_TIMEOUT = 5
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def find_address(pid: int) -> tuple[str, int]:
    """Finds where the launcher listens. It is `pid` or, as under `docker run --init`, a child of that process."""
    first = psutil.Process(pid)
    for process in (first, *first.children()):
        with suppress(psutil.Error):
            if not _is_launcher(process):
                continue
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:  # This is HTTP, since the router listens for gRPC.
                    address = connection.laddr
                    return _WILDCARDS.get(address.ip, address.ip), address.port
    raise LookupError(f"no `launcher run` listens as process {pid} or as a child of it")


def _is_launcher(process: psutil.Process) -> bool:
    words = [PurePath(word).name for word in process.cmdline()]
    return ("launcher", "run") in pairwise(words)


def ask_health(host: str, port: int) -> tuple[int, str]:
    # Plain text first: a TLS server hangs up on that quietly, while a plain one would log each handshake.
    with suppress(ConnectionError, http.client.BadStatusLine):
        return _get_health(http.client.HTTPConnection(host, port, timeout=_TIMEOUT))
    # The certificate names the public host, not this address, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return _get_health(http.client.HTTPSConnection(host, port, timeout=_TIMEOUT, context=context))


def _get_health(connection: http.client.HTTPConnection) -> tuple[int, str]:
    with closing(connection):
        connection.request("GET", "/health")
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, nargs="?", default=1, help="the launcher or its parent (default: 1)")
    pid = parser.parse_args().pid
    try:
        host, port = find_address(pid)
        status, body = ask_health(host, port)
    except (LookupError, OSError, http.client.HTTPException, psutil.Error) as error:
        print(f"no answer: {error}")
        return 1
    print(body)
    return 0 if status == 200 else 1


if __name__ == "__main__":
    sys.exit(main())
