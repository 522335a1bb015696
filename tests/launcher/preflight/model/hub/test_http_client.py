"""Rate limits and passing server errors."""

import pytest

from tests.support.hub import RATE_LIMITED, Refusal, files_in


def test_a_passing_server_error_is_tried_again(hub, fetch):
    hub.refusals += [Refusal("GET /api/models", 502, times=1), Refusal("GET /storage/", 500, times=2)]
    assert files_in(fetch()) == hub.files


@pytest.mark.parametrize(
    "pattern", ["GET /api/models", "HEAD .*config.json", "GET .*tokenizer.json", "HEAD .*safetensors", "GET /storage/"]
)
def test_a_rate_limit_on_any_request_is_logged_and_waited_out_and_is_no_stall(hub, fetch, warnings, sleeps, pattern):
    hub.refusals.append(Refusal(pattern, 429, RATE_LIMITED, times=1))
    assert files_in(fetch()) == hub.files
    (warning,) = warnings()
    assert (warning.message, warning.seconds) == ("rate limited by the hub; waiting", 7)
    assert sum(sleep.seconds for sleep in sleeps) == pytest.approx(7)
    assert max(sleep.seconds for sleep in sleeps) < 1
    assert len({sleep.work for sleep in sleeps}) == len(sleeps), "the page advances between any two sleeps"


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [(429, {"Retry-After": 20}, [20, 20, 20]), (503, {"Retry-After": 20}, [20, 20, 20]), (429, {}, [1, 2, 4])],
)
def test_other_forms_of_a_rate_limit_are_waited_out(hub, fetch, warnings, status, headers, seconds):
    hub.refusals.append(Refusal("GET /api/models", status, headers, times=3))
    assert files_in(fetch()) == hub.files
    assert [warning.seconds for warning in warnings()] == seconds


@pytest.mark.parametrize("headers", [RATE_LIMITED, {"Retry-After": 86400}, {}])
def test_a_rate_limit_that_does_not_end_may_end_later(hub, failure, sleeps, headers):
    hub.refusals.append(Refusal("HEAD .*config.json", 429, headers))
    error = failure()
    assert error.exit_code == 75
    assert "has a rate limit" in str(error)
    assert sum(sleep.seconds for sleep in sleeps) < 700
