"""The page at `/`, in a real browser."""

import json
import os
import re
import shutil

import agent_models
import pytest
import tiny
from agent_models import user
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from served import SLOW, say, serving

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="it needs chromedriver")

KEY, NAME = "sécret", "<i>tiny</i>"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
QUIET += "--disable-component-update --disable-sync --no-proxy-server --disable-dev-shm-usage"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agent_models.write(tmp_path_factory.mktemp("page"), "json_tools", tiny.write_llama)
    flags = "--api-key", KEY, "--alias", NAME, "--depth", 3, "--prefill-step-size", 8, "-np", 1
    with serving(folder, *flags, "-m", 100, key=KEY.encode().decode("latin-1")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in QUIET.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def wait_for(self, selector, pattern):
        def search(_):
            return re.search(pattern, "\n".join(self.texts(selector)))

        return WebDriverWait(self.driver, 120, 0.05).until(search)

    def ask(self, text, button="#send"):
        self.driver.execute_script("message.value = arguments[0]", text)
        self.find(button).click()
        self.wait_for("#stop[hidden]", "Stop")


@pytest.fixture
def page(server, browser):
    browser.get(f"http://127.0.0.1:{server.port}/")
    browser.execute_script("sessionStorage.clear()")
    browser.refresh()
    page = Page(browser)
    page.wait_for("#login:not([hidden])", "API key")
    assert page.texts("#models li") == []
    page.find("#key").send_keys(KEY, Keys.ENTER)
    page.wait_for("#models", "loaded")
    return page


def test_a_chat_is_the_apis_and_accepted_drafts_are_lit(page, server):
    page.ask("Sphinx of black quartz")
    (first,) = page.texts(".text")
    page.ask("judge my vow")
    turns = [user("Sphinx of black quartz"), {"role": "assistant", "content": first}]
    expected = json.loads(server.raw({"messages": [*turns, user("judge my vow")]}).text)
    assert page.texts(".text")[1] == expected["choices"][0]["message"]["content"]
    page.find("#reset").click()
    page.ask(say("abcdefgh" * 8))  # each of these letters is a token
    accepted = int(page.wait_for(".reply .note", r"(\d+) of \d+ drafts accepted")[1])
    assert page.texts(".text") == ["abcdefgh" * 8]
    assert 0 < len("".join(page.texts(".text mark"))) == accepted
    assert float(page.texts("#speed")[0]) > 0 and page.texts("#depth") == ["3"]


def test_text_stays_text_and_nothing_comes_from_outside(page, server):
    page.ask(MARKUP + say(MARKUP))
    assert page.texts(".text") == [MARKUP] and page.texts(".user")[0].startswith(MARKUP)
    assert page.texts("option") == [NAME] and page.texts("img, b, i") == []
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource')")
    assert {each["name"].split("/")[2] for each in loaded} == {f"127.0.0.1:{server.port}"}


def test_one_button_runs_with_and_without_drafts(page):
    page.ask("Sphinx of black quartz", "#compare")
    page.wait_for(".result", r"[\d.]+ tokens/s with drafts and [\d.]+ without.*text is the same")
    plain, drafted = page.texts(".pair .note")
    assert "0 of 0 drafts" in plain and re.search(r"of [1-9]\d* drafts", drafted)


def test_other_clients_requests_show_without_their_content(page, server):
    busy = {"messages": [user(SLOW + "private " * 50)], "stream": True, "cache_prompt": False}
    streams = [server.send(busy).getresponse() for _ in range(2)]
    page.wait_for("#requests", r"reading [1-9]\d* of \d+ tokens.*waiting")
    assert "private" not in page.driver.page_source + server.raw(path="/status").text
    for stream in streams:
        stream.close()
    page.wait_for("#requests", "None is running")


def test_it_fits_a_phone_and_follows_dark_mode(page):
    driver, colours = page.driver, []
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.ask(say("w" * 90), "#compare")
    assert driver.execute_script("return document.documentElement.scrollWidth") <= 360
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colour = page.find("body").value_of_css_property("background-color")
        colours.append(int(re.search(r"\d+", colour)[0]))
    assert colours[0] > 200 > 50 > colours[1]
