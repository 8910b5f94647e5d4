"""The inspector's page, as a user finds their way in it."""

import os


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def screenshot(page, name):
    """With SCREENSHOTS=DIR."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
