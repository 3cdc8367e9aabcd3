"""The page's main paths in Firefox. The other tests of the page use Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def choose(self, menu, label):
        Select(self.find(menu)).select_by_visible_text(label)

    def functions(self, selector="#flame g"):
        boxes = self.driver.find_elements(By.CSS_SELECTOR, selector)
        return {each.get_attribute("name").split()[0] for each in boxes}

    def wait_for(self, selector, text):
        WebDriverWait(self.driver, 10).until(lambda _: text in self.find(selector).text)


@pytest.fixture
def page(firefox, leaking):
    firefox.get("about:blank")
    firefox.get((leaking.folder / "report.html").as_uri())
    return Page(firefox)


def test_the_verdict_the_charts_and_the_stacks_are_drawn_and_searched(page, leaking):
    assert leaking.result.runs[0].summary in page.find("h1").text
    assert page.find("#memory-chart canvas").size["width"] > 1000
    assert {"infer", "lose", "postprocess"} <= page.functions()
    page.choose("#frames", "Python")
    assert page.functions() == {"All", "infer", "postprocess"}
    page.find("#search").send_keys("postproc")
    assert page.functions("#flame .match") == {"postprocess"}
    page.find("#flame").send_keys(Keys.DOWN, Keys.ENTER)
    page.wait_for("#flame-details", "engine.lose(640)")
    page.wait_for("#flame-offers", "outside the zoom")


def test_a_period_is_dragged_out_and_cleared(page):
    area = page.find("#memory-chart .u-over")
    page.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", area)
    ActionChains(page.driver).drag_and_drop_by_offset(area, 200, 0).perform()
    page.wait_for("#flame-caption", "never freed")
    assert 2800 < int(page.find("[name=from]").get_property("value")) <= 3010
    page.find("#clear-period").click()
    page.wait_for("#flame-caption", "What the leaks added")


def test_the_view_survives_a_reload_and_back_undoes_a_switch(page):
    page.find("[name=view][value=end]").click()
    Select(page.find("#process")).select_by_index(1)
    page.driver.refresh()
    page.wait_for("#flame-caption", "Live when the run ended")
    assert page.find(".verdict:not([hidden])").get_attribute("data-process") == "1"
    page.driver.back()
    page.wait_for(".verdict:not([hidden]) h1", "Leaks")
    WebDriverWait(page.driver, 10).until(
        lambda _: page.find("#process").get_property("value") == "0"
    )
    assert page.find(".verdict:not([hidden])").get_attribute("data-process") == "0"
