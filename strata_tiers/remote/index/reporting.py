"""A reader tells the writers that an object is missing, through the `missing` list of a page.

A writer's turn reads only the page in which its conversation ends. The reader may have used a far earlier page, so the
report is also taken to the last page of each conversation that needs the object.
"""

from __future__ import annotations

from ..client.requests import Requests
from .access import change_page, page_after, read_pages

_MOST_PAGES = 1024  # Twice the longest conversation. A writer that is not reached finds out by its hourly check.


def report_to_page(name: str, id: bytes, requests: Requests) -> None:
    change_page(requests, name, lambda page: page.with_missing([id]))


def report_missing(first_name: str, id: bytes, requests: Requests) -> None:
    report_to_page(first_name, id, requests)
    for name in _last_pages(first_name, id, requests) - {first_name}:
        report_to_page(name, id, requests)


def _last_pages(first_name: str, id: bytes, requests: Requests) -> set[str]:
    """Follow the branches that name an object from page to page, and return the pages in which they end."""
    last_pages: set[str] = set()
    page_before = {first_name: first_name}  # For each page that is to be read next.
    budget = _MOST_PAGES
    while page_before and budget > 0:
        names = list(page_before)[:budget]
        budget -= len(names)
        following = {}
        for name, read in zip(names, read_pages(requests, names), strict=True):
            if not read.page:  # The conversation ends exactly where the page before does.
                last_pages.add(page_before[name])
                continue
            for branch in read.page.branches:
                if id not in branch.ids:
                    continue
                if read.page.end_of(branch) < read.page.end:
                    last_pages.add(name)
                else:
                    following[page_after(name, branch)] = name
        page_before = following
    return last_pages
