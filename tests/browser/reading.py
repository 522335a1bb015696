"""Finds the parts of the page as a screen reader would: by role and name."""

from playwright.sync_api import expect


def verdict(page):
    return page.get_by_role("region", name="Verdict")


def expect_verdict(page, title):
    expect(verdict(page).get_by_role("heading")).to_have_text(title)


def visit(page, url, title="Healthy"):
    page.goto(url)
    expect_verdict(page, title)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def replica(page, number):
    return page.get_by_role("listitem", name=f"Replica {number}")


def incidents(page):
    return page.get_by_role("region", name="Incidents").locator("details")


def conversation(page):
    return page.get_by_role("log", name="Conversation")


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def say(page, text):
    message_box(page).fill(text)
    button(page, "Send").click()


def act(page, name):
    """Presses the button of an action, and agrees."""
    button(page, name).click()
    button(page.get_by_role("dialog"), name.split()[0]).click()


def outcome(page):
    return page.get_by_role("status")


def wait_for_updates(page, count=2):
    for _ in range(count):
        with page.expect_response("**/status/live?*"):
            pass
