"""Turns a failed download into a sentence that says who failed and what to do, with the exit code that fits."""

import errno
import json
import re
import traceback
from http import HTTPStatus

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from launcher.errors import StartError
from shard_proto.child import EXIT_TEMPORARY

_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT, errno.EEXIST)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_URL = re.compile(r"https?://(?P<host>[^/\s)]+)[^\s)]*")


def is_hub_or_disk_failure(error: Exception) -> bool:
    """Anything else is a bug, and must keep its traceback."""
    # The library raises OSError for a short file, and JSONDecodeError for a web page in the place of a listing.
    if isinstance(error, httpx.HTTPError | OSError | json.JSONDecodeError | errors.HFValidationError):
        return True
    return isinstance(error, RuntimeError) and _is_from_xet(error)


def explain_failure(error: BaseException, name: str, revision: str | None, *, is_adapter: bool = False) -> StartError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # This is why the library turned to the cache.
    if problem := _config_problem(error, name, revision, is_adapter):
        return StartError(problem)
    cache = constants.HF_HUB_CACHE
    number = _error_number(error)
    if number in _CANNOT_WRITE:
        return StartError(f"cannot write to the model cache {cache} ({error}); set HF_HOME to a writable folder")
    if number in _DISK_FULL:
        problem = f"the disk of {cache} is too full for {name} ({error}); free space, or set HF_HOME"
    else:
        problem = _network_problem(error, name)
    return StartError(problem, exit_code=EXIT_TEMPORARY)


def _config_problem(error: BaseException, name: str, revision: str | None, is_adapter: bool) -> str | None:
    """What the operator must change, if trying again cannot help."""
    if isinstance(error, errors.HFValidationError):
        setting = "" if is_adapter else "model.id "
        return f"{setting}{name!r} is neither a folder nor a hub id of the form owner/name"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the hub, and set HF_TOKEN to that account's token"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; check {'what follows the @' if is_adapter else 'model.revision'}"
    if isinstance(error, errors.HfHubHTTPError) and _hub_denies_model(error.response):
        return (
            f"there is no folder {name}, and the hub has no such model that you may read "
            f"(HTTP {error.response.status_code}); check the spelling, or set HF_TOKEN if it is private"
        )
    return None


def _hub_denies_model(response: httpx.Response) -> bool:
    """Tells the hub's own refusal from that of a firewall, a proxy or the host that stores the files."""
    if response.status_code not in _REFUSALS:
        return False
    if "X-Error-Code" in response.headers:
        return response.headers["X-Error-Code"] != "EntryNotFound"
    if not _is_hub(response.url):
        return False
    if "X-Error-Message" in response.headers:
        return True
    # A mirror may send neither header. But a bare 403 is a firewall's answer, and a listed file should be there.
    if response.status_code == HTTPStatus.NOT_FOUND:
        return "/api/models/" in response.url.path
    return response.status_code == HTTPStatus.UNAUTHORIZED


def _network_problem(error: BaseException, name: str) -> str:
    url = _failed_url(error)
    if isinstance(error, errors.HfHubHTTPError):
        reason = f"HTTP {error.response.status_code}"
    elif isinstance(error, json.JSONDecodeError):
        reason = "its answer is not JSON"
    else:
        first_line = str(error).partition("\n")[0]
        # The rest of a storage URL is a signature, which does not belong in a log.
        reason = _URL.sub(r"\g<host>", first_line) or type(error).__name__
    advice = ""
    if _is_from_xet(error):
        who = "the hub's Xet storage"
        advice = "; allow it in the firewall, or set HF_HUB_DISABLE_XET=1 to download over plain HTTP"
    elif url and not _is_hub(url):
        who = f"{url.netloc.decode()}, which stores the hub's files,"
        advice = "; a firewall or proxy must allow that host too"
    else:
        who = constants.ENDPOINT
    return f"{who} is unreachable or failing ({reason}), and {name} is not fully cached{advice}"


def _failed_url(error: BaseException) -> httpx.URL | None:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.url
    if isinstance(error, httpx.RequestError):
        return error.request.url
    return None


def _is_hub(url: httpx.URL) -> bool:
    return url.netloc == httpx.URL(constants.ENDPOINT).netloc


def _is_from_xet(error: BaseException) -> bool:
    """Xet's native code raises Python's built-in errors, so only the place where they arise tells them apart."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and frames[-1].name == "xet_get"


def _error_number(error: BaseException) -> int | None:
    """Xet gives the number only in its message."""
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return int(found[1])
    return error.errno if isinstance(error, OSError) else None
