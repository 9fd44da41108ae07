"""The page at `/`, in a real browser. Only what can be seen without scrolling counts."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack
from unittest.mock import patch

import agent_models
import pytest
import stand_in_hub
import tiny
from agent_models import user
from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait
from served import SLOW, say, serving

from mlx_mtp.server.page import parse_markdown

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="it needs chromedriver")

DESKTOP, PHONE = 1100, 390
both_widths = pytest.mark.parametrize("page", [DESKTOP, PHONE], indirect=True)
on_a_phone = pytest.mark.parametrize("page", [PHONE], indirect=True)

KEY, NAME = "sécret", "<i>maker</i>/A-Long-Name-35B-A3B-Instruct-Distilled-4bit"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
TALL = "x" + "\n" * 40 + "x"
QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
QUIET += "--disable-component-update --disable-sync --no-proxy-server --disable-dev-shm-usage"
PRESETS = """
[{name}]
model = {root}/llama
n = 200
[small]
model = {root}/llama
ctx-size = 100
logit-bias = {end}-100
[brief]
model = {root}/llama
n = 12
logit-bias = {end}-100
[endless]
model = {root}/llama
logit-bias = {end}-100
[thinker]
model = {root}/thinker
chat-template-kwargs = {{"enable_thinking": true}}
[gated]
model = some/gated
[remote]
model = some/remote
"""

# The texts of the elements whose last line is on the screen, with nothing over it.
SEEN = """
return [...document.querySelectorAll(arguments[0])].filter((each) => {
  const { left, right, bottom, width } = each.getBoundingClientRect();
  const top = document.elementFromPoint(left + width / 2, bottom - 3);
  return left >= 0 && right <= innerWidth && each.contains(top);
}).map((each) => each.value ?? each.innerText).map(String)
"""
# For each text that is shown: the text, its colour, and the nearest background.
COLOURS = """
const style = getComputedStyle;
const behind = (each) =>
  style(each).backgroundColor.startsWith("rgba") ? behind(each.parentElement) : style(each).backgroundColor;
return [...document.querySelectorAll("body *:not(:disabled, :disabled *, option)")]
  .filter((each) => each.checkVisibility() && [...each.childNodes].some((n) => n.data?.trim()))
  .map((each) => [each.textContent, style(each).color, behind(each)])
  .concat([["placeholder", style(message, "::placeholder").color, behind(message)]])
"""  # noqa: E501
# Shows a text in parts and at once, as if its capital letters had been drafted.
GROW = """
const [text, done] = arguments;
import("./page/markdown.js").then(async ({ Markdown }) => {
  const drafted = text.replace(/[^A-Z]/g, "0").replace(/[A-Z]/g, "1");
  const [growing, whole] = [new Markdown(), new Markdown()];
  for (const end of [9, 20, text.indexOf("2.") + 1, text.length - 9, text.length]) {
    await growing.show({ text: text.slice(0, end), drafted }, false);
  }
  await whole.show({ text, drafted }, true);
  const marks = [...whole.element.querySelectorAll("mark")].map((each) => each.textContent);
  done([growing.element.innerHTML, whole.element.innerHTML, marks]);
});
"""
RECORD = """
const original = fetch;
window.asked = [];
window.fetch = (path, options) => {
  if (path.endsWith("completions")) asked.push(JSON.parse(options.body));
  return original(path, options);
};
"""


class Host:
    """A server that can be started again on the same port, and the Hub that it uses."""

    def __init__(self, root, stack):
        self.root, self.stack = root, stack
        self.hub = stack.enter_context(
            stand_in_hub.serving(root, stack.enter_context(pytest.MonkeyPatch.context()))
        )
        self.start(0)

    def start(self, port):
        flags = "--models-preset", self.root / "presets.ini", "--api-key", KEY, "--port", port
        flags += "--depth", 3, "--prefill-step-size", 64, "-np", 1
        hub = {"HF_ENDPOINT": self.hub.address, "HF_HUB_CACHE": str(self.root / "hub")}
        with patch.dict(os.environ, hub | {"HF_HUB_OFFLINE": "0"}):
            running = serving(self.root, *flags, key=KEY.encode().decode("latin-1"), model=False)
            self.server = self.stack.enter_context(running)

    def status(self):
        return json.loads(self.server.raw(path="/status").text)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    for name in ("llama", "thinker", "remote"):
        (root / name).mkdir()
    tiny.write_llama(root / "llama", max_position_embeddings=2**16, eos_token_id=tiny.END)
    agent_models.write(root / "thinker", "qwen3_coder", tiny.write_llama)
    with patch.object(tiny, "MLP_WIDTH", 2**13):  # the Hub's client reports every 10 MiB
        tiny.write_llama(root / "remote", intermediate_size=2**13)
    (root / "presets.ini").write_text(PRESETS.format(name=NAME, root=root, end=tiny.END))
    with ExitStack() as stack:
        host = Host(root, stack)
        host.hub.repos |= {"some/gated": root / "llama", "some/remote": root / "remote"}
        host.hub.tokens["some/gated"] = "another-token"
        yield host


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in QUIET.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": RECORD})
        yield driver


class Page:
    def __init__(self, driver, width):
        self.driver, self.width, self.run = driver, width, driver.execute_script

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, selector):
        """As `find(selector).click()`, but much quicker."""
        self.sees(selector, "")
        self.run("document.querySelector(arguments[0]).click()", selector)

    def seen(self, selector):
        return self.run(SEEN, selector)

    def texts(self, selector):
        """Seen or not."""
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def until(self, condition):
        try:
            return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())
        except TimeoutException:
            pytest.fail(f"the page says: {self.find('body').text[-2000:]!r}")

    def sees(self, selector, pattern):
        def search():
            return (seen := self.seen(selector)) and re.search(pattern, "\n".join(seen), re.DOTALL)

        return self.until(search)

    def pick(self, model):
        Select(self.find("#model")).select_by_value(model)

    def begin(self, text, button="#send"):
        self.run("message.value = arguments[0]", text)
        self.click(button)

    def ask(self, text, button="#send"):
        count = len(self.texts(".turn"))
        self.begin(text, button)
        self.until(lambda: self.texts(f".turn:nth-child({count + 1}):not(:has([aria-busy=true]))"))

    def open_panel(self):
        if self.width == PHONE:
            self.click("#show-panel")

    @property
    def asked(self):
        """The body of each request for a reply."""
        return self.run("return asked")

    @property
    def focus(self):
        return self.run("return document.activeElement.id")


@pytest.fixture
def page(host, browser, request):
    page = Page(browser, getattr(request, "param", DESKTOP))
    screen = {"width": page.width, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(f"http://127.0.0.1:{host.server.port}/page/page.css")
    page.run("sessionStorage.clear(); sessionStorage.setItem('key', arguments[0])", KEY)
    browser.get(f"http://127.0.0.1:{host.server.port}/")
    page.sees("#picker", re.escape(NAME))
    return page


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def contrast(*colours):
    """WCAG's ratio between two CSS colours."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05

    return max(map(luminance, colours)) / min(map(luminance, colours))


def test_a_chat_is_the_apis_and_accepted_drafts_are_lit(page, host):
    page.ask(say("abcdefgh" * 8))  # each of these letters is a token
    page.sees(".text", "^(abcdefgh){8}$")
    accepted = int(page.sees(".reply .note", r"(\d+) of \d+ drafts accepted")[1])
    assert 0 < len("".join(page.texts(".text mark"))) == accepted
    assert float(page.seen("#speed")[0]) > 0 and page.seen("#depth") == ["3"]
    page.click("#reset")
    page.until(lambda: not page.texts(".turn"))
    page.pick("brief")
    page.ask("Sphinx of black quartz")
    page.sees(".reply .note", "Cut at 12 tokens.*go on, or raise --max-tokens")
    page.ask("judge my vow")
    first = host.server.raw({"model": "brief", "messages": [user("Sphinx of black quartz")]})
    first = json.loads(first.text)["choices"][0]["message"]["content"]
    turns = [user("Sphinx of black quartz"), assistant(first), user("judge my vow")]
    assert page.asked[-1]["messages"] == turns and page.seen(".author") == ["brief"] * 2


@both_widths
def test_compare_asks_again_from_the_same_start_and_is_a_turn(page):
    first, second = user(say("one")), user(say("abcdefgh" * 3))
    page.ask(first["content"])
    page.ask(second["content"])
    for _ in range(2):
        page.ask("", "#compare")
        page.sees(".turn:last-child .result", r"with drafts and [\d.]+ without.*text is the same")
    assert [each["messages"] for each in page.asked[1:]] == [[first, assistant("one"), second]] * 5
    assert page.asked[-1]["seed"] == page.asked[-2]["seed"]
    plain, drafted = page.seen(".turn:last-child .note")
    assert "0 of 0 drafts" in plain and re.search(r"of [1-9]\d* drafts", drafted)
    page.ask(third := say("three"), "#compare")
    page.ask("Make it shorter")
    said = [first["content"], "one", second["content"], "abcdefgh" * 3, third, "three"]
    assert [each["content"] for each in page.asked[-1]["messages"]] == [*said, "Make it shorter"]


@both_widths
def test_the_view_follows_the_reply_unless_the_reader_scrolls_up(page):
    assert page.run("return picker.scrollWidth <= picker.clientWidth")
    page.ask(say(f"```\n{TALL}\n```"))
    page.run("message.value = arguments[0]", say("w" * 90 + "\n\nz" * 20 + "end"))
    ActionChains(page.driver, 0).click(page.find("#send")).pause(0.1).click().perform()
    page.sees(".text p", "zend")
    page.sees(".turn:last-child .footer", r"15\d tokens")
    assert "Stopped." not in page.find("#chat").text and page.focus == "message"
    assert page.run("return document.documentElement.scrollWidth") == page.width
    page.begin(SLOW + say("last"))
    page.sees(".turn:nth-child(3) .note", "")
    page.run("chat.scrollTop = 0")
    page.until(lambda: page.texts(".text")[-1] == "last")
    assert page.seen(".hint") and not page.seen(".turn:last-child .note")


@both_widths
def test_a_full_context_is_marked_and_refusals_are_seen(page):
    page.pick("small")
    page.ask(pasted := "line\n" * 200)
    page.sees(".error", r"exceeds the available context size.*shorten it\.$")
    assert page.seen("#message") == [pasted]
    page.ask(TALL)
    page.sees(".turn:last-child .error", "Cut: .* context of 100 tokens. Start a new chat")
    assert page.asked[-1]["messages"] == [user(TALL)]
    page.ask("go on")
    page.sees(".turn:last-child .error", r"fills the context; start a new chat\.$")
    page.pick("gated")
    page.ask(TALL)
    page.sees(".turn:last-child .error", "did not load: some/gated is gated")
    page.open_panel()
    page.run("document.querySelector('#models li:nth-child(3)').scrollIntoView()")
    page.sees("#models .error", "did not load: some/gated is gated")


def test_a_hub_that_hangs_can_be_left_and_a_download_shows_its_progress(page, host):
    host.hub.hangs_after = 0
    page.pick("remote")
    page.begin(say("here"))
    page.sees(".reply .note", "Loading the model")
    page.click("#stop")
    page.sees(".reply .note", "Stopped")
    assert page.seen("#message") == [say("here")]
    host.hub.hangs_after = 11 * 2**20
    host.hub.resume.set()
    host.hub.resume.clear()
    page.click("#send")
    for place in (".turn:last-child .note", "#models .note"):
        page.sees(place, "Downloading model.safetensors from some/remote: 10 MB of 13 MB")
    assert page.seen(".reply progress") == [str(10 * 2**20)]
    host.hub.resume.set()
    page.sees(".text", "here")
    assert host.status()["downloads"] == []


@on_a_phone
def test_a_reload_keeps_a_reasoning_models_chat_the_message_and_the_model(page):
    page.pick("thinker")
    page.ask(question := say("I *think*\n</think>\n\n**So** abcdefgh"))
    page.find("#message").send_keys("unsent")
    shown = []
    for _ in range(2):
        page.sees(".reasoning em", "^think$")
        page.sees(".text:has(strong)", "^So abcdefgh$")
        page.sees("#picker", "thinker")
        assert page.seen("#message") == ["unsent"] and page.seen(".author") == ["thinker"]
        shown.append(page.run("return turns.innerHTML"))
        page.driver.refresh()
    assert shown[0] == shown[1]
    page.ask(say("</think>"))
    _, answer, _ = page.asked[-1]["messages"]
    assert answer["content"] == "**So** abcdefgh" and "I *think*" in answer["reasoning_content"]
    assert page.texts(".user")[0] == question


def test_markdown_keeps_the_marks_while_it_grows(page):
    text = "# 😀 aB\n\né [Cd](http://localhost/Cd) &amp; \\*E\n\n"
    text += "1. *fG*\n\n2. `Hi`\n\n> ```j\n> Jk\n> lM"
    growing, whole, marks = page.driver.execute_async_script(GROW, text)
    assert growing == whole and marks == ["B", "C", "E", "G", "H", "J", "M"]
    assert whole.count("<ol") == 1


def test_markdown_is_shown_and_can_be_copied(page):
    text = "# é\n\n3. *ab* `cdef`\n4. gh\n\n```py\nabcdefgh\n  abcd\n```\n\n|a|b|\n|-|-|\n|c|d|"
    page.ask(say(text))
    page.sees(".text table", "a\tb\nc\td")
    assert page.seen(".text :is(h1, em, code)") == ["é", "ab", "cdef"]
    assert page.texts("ol[start='3'] li") == ["ab cdef", "gh"]
    for button, copied in ((".code .copy", "abcdefgh\n  abcd\n"), (".footer .copy", text)):
        page.find(button).click()
        page.run("message.value = ''")
        page.find("#message").send_keys(Keys.SHIFT, Keys.INSERT)
        assert page.seen("#message") == [copied]


def test_text_stays_text_and_nothing_comes_from_outside(page, host):
    links = "[a](javascript:alert(1)) ![b](http://localhost/b.png) `<b>`"
    page.ask(MARKUP + say(f"{MARKUP}\n\n{links}\n\n<script>1</script>"))
    page.sees(".text", re.escape(f"{MARKUP}\n\na b <b>\n\n<script>1</script>"))
    assert page.texts(".user")[0].startswith(MARKUP) and page.seen(".author") == [NAME]
    assert page.texts("img, b, i, body script") == [] and page.texts("a") == ["b"]
    loaded = page.run("return performance.getEntriesByType('resource')")
    assert {each["name"].split("/")[2] for each in loaded} == {f"127.0.0.1:{host.server.port}"}


@pytest.mark.parametrize("text", ["> " * 100 + "deep", "*a* " * 2**18 + "long"], ids=len)
def test_markdown_past_the_limits_is_left_unformatted(text):
    (block,) = parse_markdown(text.encode())["blocks"]
    assert block["children"] == [{"text": text, "start": 0}]


def test_a_backlog_of_tokens_is_not_laid_out_one_by_one_and_stop_stops(page, host):
    def layouts():
        metrics = page.driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "LayoutCount")

    page.driver.execute_cdp_cmd("Performance.enable", {})
    page.pick("endless")
    page.begin("Sphinx of black quartz")
    page.sees(".reply .note", "tokens")
    before = layouts()
    page.run("setTimeout(alert)")  # the page stands still, as on a busy machine
    page.until(lambda: host.status()["requests"][0]["generated_tokens"] > 1000)
    page.driver.switch_to.alert.accept()
    page.sees(".reply .note", r"\d{4} tokens")
    page.click("#stop")
    page.sees(".reply .note", "Stopped")
    assert layouts() - before < 200 and page.focus == "message"
    host.server.wait_for("endless: cancelled")
    page.begin("judge my vow")
    page.sees(".turn:nth-child(2) .note", "tokens")
    page.driver.refresh()
    page.sees(".turn:nth-child(2) .note", "tokens.*Stopped")


def test_other_clients_requests_show_without_their_content(page, host):
    busy = {"messages": [user(SLOW + "private " * 400)], "stream": True, "cache_prompt": False}
    streams = [host.server.send(busy).getresponse() for _ in range(2)]
    page.sees("#requests", r"reading [1-9]\d* of \d+ tokens.*waiting")
    assert "private" not in page.driver.page_source + json.dumps(host.status())
    for stream in streams:
        stream.close()
    page.sees("#requests", "None is running")


def test_all_text_has_contrast_in_light_and_dark(page):
    page.pick("thinker")
    page.ask(say("abcdefgh" * 6 + "\n</think>\n\n`abcdefgh` end"))
    page.sees(".reasoning mark", "")
    page.sees(".text", "end")
    page.pick("small")
    page.ask("long " * 50)
    for scheme, least in (("dark", 3), ("light", 1.25)):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert [text for text, *colours in page.run(COLOURS) if contrast(*colours) < 4.5] == []
        script = "return getComputedStyle(document.querySelector(arguments[0])).backgroundColor"
        body, mark = (page.run(script, tag) for tag in ("body", "mark"))
        assert contrast(body, mark) >= least
        assert (contrast(body, "rgb(0, 0, 0)") < 2) == (scheme == "dark")


@on_a_phone
def test_a_server_that_is_suspended_stopped_and_started_again(page, host):
    process = host.server.process
    page.open_panel()
    page.pick("endless")
    page.begin("Sphinx of black quartz")
    page.sees("#requests", "tokens at")
    process.send_signal(signal.SIGSTOP)
    try:
        page.sees("#trouble", "No answer from the server")
        assert "Out of date" in page.seen("#stale")[0] and page.seen("#requests") == ["Not known."]
        page.sees(".reply .note", "Waiting for the server")
    finally:
        process.send_signal(signal.SIGCONT)
    page.sees("#requests", "tokens at")
    page.until(lambda: not page.seen("#trouble, #stale, .reply .error"))

    chatting = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")  # which has no key
    page.driver.get(f"http://127.0.0.1:{host.server.port}/")
    page.sees("#login", "API key")
    assert page.focus == "key" and page.texts("#models li") == []
    page.find("#key").send_keys("wrong", Keys.ENTER)
    page.sees("#trouble", "not the key")
    process.kill()
    try:
        page.sees("#trouble", "No answer from the server")
        page.find("#key").clear()
        page.find("#key").send_keys(KEY, Keys.ENTER)
    finally:
        process.wait()
        host.start(host.server.port)
    page.until(lambda: not page.seen("#trouble, #login"))
    assert page.seen("#picker") and page.focus == "message"
    page.driver.close()
    page.driver.switch_to.window(chatting)
    page.sees(".reply .error", "connection to the server was lost; ask again")
