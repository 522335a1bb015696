"""Clients cannot fill the log, or get their text into it."""

import pytest

from launcher.router.request_log import RequestLog
from launcher.router.requests.errors import Limit, Overflow, invalid, overloaded, too_long


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def log(now):
    return RequestLog(lambda: now[0])


def test_a_field_is_logged_once_in_a_window_and_the_next_line_counts_the_rest(log, now, caplog):
    for now[0] in (1, 2, 10.9, 11):
        log.refused(invalid("top_p", "is too large"), "/generate")
    assert [(record.field, record.unlogged) for record in caplog.records] == [("top_p", 0), ("top_p", 2)]


def test_countless_fields_give_a_bounded_number_of_lines(log, caplog):
    for number in range(1000):
        log.refused(invalid(f"messages.{number}", "is wrong"), "/v1/messages")
    assert len(caplog.records) == 64
    log.ignored(f"field_{number % 500}" for number in range(1000))
    assert len(caplog.records) == 64 + 256


def test_only_reasons_that_cannot_quote_the_request_are_logged(log, caplog):
    log.refused(invalid("messages", "the template refuses 'my secret'"), "/")
    log.refused(too_long("prompt", "is too long", Overflow(5000, 4096)), "/")
    log.refused(overloaded(Limit.QUEUE, 8), "/")
    assert [record.reason for record in caplog.records] == [
        "the client was told why",
        "it needs 5000 tokens; the limit is 4096",
        "the server is full: server.max_queue is 8; retry shortly",
    ]
