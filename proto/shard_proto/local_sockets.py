"""Names for Unix sockets that are no files, so that no clean-up of a folder can take them away."""

import hashlib

_NAME_BYTES = 16


def socket_name(secret: str, purpose: str) -> str:
    """A name in Linux's abstract namespace, without the leading NUL or @.

    Every user can list those names, so none must tell what another will be. And every user can connect, so whoever
    listens must check the user id of its peers.
    """
    digest = hashlib.blake2b(f"{secret} {purpose}".encode(), digest_size=_NAME_BYTES).hexdigest()
    return f"shardkeeper-{purpose}-{digest}"
