"""Finds things on the page of a report, and acts on them."""

import re

from leakhunt._internal.model.units import parse_size


def html_of(outcome):
    return (outcome.folder / "report.html").read_text()


def box(page, function):
    return page.locator(f'#flame g[name^="{function} "]')


def width_of(page, function):
    return float(box(page, function).first.get_attribute("width"))


def caption_bytes(page):
    return parse_size(
        re.search(r": ([\d.,]+ \w*B)", page.inner_text("#flame-caption"))[1].replace(",", "")
    )


def drag(page, start_share, end_share, chart="#memory-chart"):
    area = page.locator(f"{chart} .u-over")
    area.scroll_into_view_if_needed()
    bounds = area.bounding_box()
    y = bounds["y"] + bounds["height"] / 2
    page.mouse.move(bounds["x"] + start_share * bounds["width"], y)
    page.mouse.down()
    page.mouse.move(bounds["x"] + end_share * bounds["width"], y, steps=4)
    page.mouse.up()
