"""The playground in headless Chromium. Screenshots go into the folder that SCREENSHOTS names, if any."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from recipes.shapes.judge import see
from recipes.shapes.lessons import Wish
from tests.support.cases import noise_png, open_image

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>What is the capital of France?</b>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs the chromium program")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def page(browser, defaults):
    page, troubles = browser.new_page(viewport={"width": 1200, "height": 760}), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and troubles.append(line.text))
    page.on("request", lambda one: one.url.startswith((defaults.url, "data:", "blob:")) or troubles.append(one.url))
    page.goto(defaults.url)
    expect(page.locator(".stage")).to_have_count(4)
    yield page
    page.close()
    assert not troubles


def send(page, tab, prompt=None):
    page.get_by_role("tab", name=tab).click()
    form = page.locator(f"#{tab.lower()}")
    if prompt is not None:
        form.locator("textarea").fill(prompt)
    form.locator(".primary").click()
    return form


def finished(page, name):
    """The text of the timings."""
    expect(page.locator("#total")).to_contain_text("in all")
    expect(page.locator(".busy, .stage.working")).to_have_count(0)
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
    return page.locator("#timings").inner_text()


def run_command(page, folder):
    command = page.locator("#command pre").inner_text()
    return subprocess.run(["bash", "-c", command], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_a_chat_with_an_attachment(page, tmp_path):
    (tmp_path / "it's.png").write_bytes(noise_png(1))
    page.locator("#chat [name=files]").set_input_files(tmp_path / "it's.png")
    form = send(page, "Chat", "Is this a photo? Answer yes or no.")
    assert "Prefill" in finished(page, "chat")
    expect(form.locator(".message.user img")).to_be_visible()
    assert form.locator(".message").last.inner_text().strip()
    assert run_command(page, tmp_path).endswith("data: [DONE]\n\n")


def test_markup_stays_text(page):
    reply = f'data: {{"choices": [{{"delta": {{"content": "{MARKUP}", "reasoning": "<i>"}}}}]}}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=reply))
    form = send(page, "Chat", MARKUP)
    expect(form.locator(".message")).to_have_text([MARKUP, f"<i>{MARKUP}"])
    expect(page.locator(".log img, .log b, .log i, pre b")).to_have_count(0)


def test_a_streamed_drawing_and_its_edit(page, tmp_path):
    form = send(page, "Draw")
    timings = finished(page, "draw")
    assert all(word in timings for word in ("Queue", "Prefill", "Transfer", "kB", "Denoising", "Decoding"))
    expect(form.locator(".strip img")).to_have_count(4)
    assert see(open_image(form.locator(".result img").get_attribute("src"))) == Wish("square", "blue", "yellow", "left")

    form.get_by_role("button", name="Edit this").click()
    page.emulate_media(color_scheme="dark")
    form = send(page, "Edit")
    finished(page, "edit")
    assert see(open_image(form.locator(".result img").get_attribute("src"))) == Wish(
        "square", "green", "yellow", "left"
    )
    (tmp_path / "drawn.png").write_bytes(noise_png(1))
    assert "image_edit.completed" in run_command(page, tmp_path)


def test_speech_plays_as_it_streams_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.evaluate("""() => {
        const start = AudioBufferSourceNode.prototype.start;
        window.whileBusy = [];
        AudioBufferSourceNode.prototype.start = function (at) {
            whileBusy.push(Boolean(document.querySelector(".busy")));
            start.call(this, at);
        };
    }""")
    form = send(page, "Speak")
    assert "Decoding" in finished(page, "speak")
    assert page.evaluate("whileBusy")[:2] == [True, True]
    expect(form.locator("audio")).to_have_js_property("readyState", 4)
    assert form.locator("audio").evaluate("audio => audio.duration") > 2
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_refusal_is_shown(page):
    page.get_by_role("tab", name="Draw").click()
    page.locator("#draw [name=size]").fill("large")
    expect(send(page, "Draw").get_by_role("alert")).to_contain_text("WIDTHxHEIGHT")
