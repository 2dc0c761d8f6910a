"""The playground in headless Chromium. Screenshots go into the folder that SCREENSHOTS names, if any."""

import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from recipes.shapes.judge import see
from recipes.shapes.lessons import Wish
from tests.support.audio import spoken
from tests.support.cases import assert_same_image, data_url, noise_png, open_image

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>What is the capital of France?</b>"
SCRIPTED_POSTS = """() => {
    if (window.posts) return;
    const real = fetch;
    window.posts = [];
    window.fetch = async (path, options) => {
        if (options.method !== "POST") return real(path, options);
        posts.push(options.body);
        return new Response(new ReadableStream({ start(stream) {
            window.stream = stream;
            options.signal.onabort = () => { stream.error(new Error()); window.stream = null; };
        } }));
    };
}"""
BRING_A_FILE = """(target, [kind, bytes]) => {
    const data = new DataTransfer(), options = { bubbles: true, cancelable: true };
    data.items.add(new File([new Uint8Array(bytes)], "brought.png", { type: "image/png" }));
    const event = kind === "drop" ? new DragEvent(kind, { ...options, dataTransfer: data })
        : new ClipboardEvent(kind, { ...options, clipboardData: data });
    return !target.dispatchEvent(event);
}"""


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
    expect(page.locator(".stage")).to_have_count(5)
    yield page
    page.close()
    assert not troubles


def send(page, tab, prompt=None, scripted=False):
    """With `scripted`, the page's posts reach no server, and the test gives their events to `emit`."""
    if scripted:
        page.evaluate(SCRIPTED_POSTS)
    page.get_by_role("tab", name=tab).click()
    form = page.locator(f"#{tab.lower()}")
    if prompt is not None:
        form.locator("textarea").fill(prompt)
    form.locator(".primary").click()
    return form


def emit(page, *events, then="close()"):
    page.wait_for_function("() => window.stream")
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.evaluate("text => stream.enqueue(new TextEncoder().encode(text))", text)
    if then:
        page.wait_for_timeout(100)  # an error would discard what has not been read
        page.evaluate(f"() => {{ stream.{then}; window.stream = null; }}")


def says(content, reason=None, **delta):
    return {"choices": [{"delta": {"content": content, **delta}, "finish_reason": reason}]}


def shows(kind, seed):
    image = base64.b64encode(noise_png(seed)).decode()
    return {"type": f"image_generation.{kind}", "output_format": "png", "b64_json": image, "timings": {"queue_ms": 1}}


def upload(name, content, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": content}


def save(page, link, folder):
    with page.expect_download() as download:
        link.click()
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def saved_and_repeated(page, form, folder):
    """The file of the Save button, and the one that the command writes, once its inputs have been saved."""
    for link in page.locator("#reads a").all():
        save(page, link, folder)
    file = save(page, form.get_by_role("link", name="Save"), folder)
    saved = file.read_bytes()
    file.unlink()
    assert run_command(page, folder) == ""
    return saved, file.read_bytes()


def finished(page, name):
    """The text of the timings."""
    expect(page.locator("#total")).to_contain_text("in all")
    expect(page.locator(".busy, .stage.working")).to_have_count(0)
    photograph(page, name)
    return page.locator("#timings").inner_text()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def run_command(page, folder):
    command = page.locator("#command pre").inner_text()
    return subprocess.run(["sh", "-c", command], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_a_chat_with_an_attachment(page, tmp_path):
    (tmp_path / "it's.png").write_bytes(noise_png(1))
    page.locator("#chat [name=files]").set_input_files(tmp_path / "it's.png")
    form = send(page, "Chat", "Is this a photo? Answer yes or no.")
    assert "Prefill" in finished(page, "chat")
    expect(form.locator(".message.user img")).to_be_visible()
    assert form.locator(".message").last.inner_text().strip()
    assert run_command(page, tmp_path).endswith("data: [DONE]\n\n")


def test_markup_stays_text(page):
    form = send(page, "Chat", MARKUP, scripted=True)
    emit(page, says(MARKUP, "stop", reasoning="<i>"))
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
    assert_same_image(*map(data_url, saved_and_repeated(page, form, tmp_path)))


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


def test_a_drawings_seed_is_shown_and_reused_and_its_command_gives_the_same_file(page, tmp_path):
    form = send(page, "Draw")
    finished(page, "seed")
    first = form.locator(".result img").get_attribute("src")
    assert_same_image(*map(data_url, saved_and_repeated(page, form, tmp_path)))
    (seed := form.get_by_role("button", name="Seed")).click()
    expect(form.locator("[name=seed]")).to_have_value(seed.inner_text().removeprefix("Seed "))
    send(page, "Draw")
    finished(page, "seed")
    assert_same_image(form.locator(".result img").get_attribute("src"), first)


def test_the_command_of_an_edit_reads_a_file_of_any_name(page, tmp_path):
    page.locator("#edit [name=file]").set_input_files(upload("red, it's;.png", noise_png(1)))
    expect(page.locator(".source img")).to_be_attached()
    form = send(page, "Edit")
    finished(page, "edit")
    assert_same_image(*map(data_url, saved_and_repeated(page, form, tmp_path)))


def test_the_command_of_a_chat_tells_two_files_of_one_name_apart(page, tmp_path):
    page.locator("#chat [name=files]").set_input_files([upload("a.png", noise_png(1, side)) for side in (16, 32)])
    expect(page.locator(".attachments button")).to_have_count(2)
    send(page, "Chat", "Which?", scripted=True)
    emit(page, says("That.", "stop"))
    assert [save(page, link, tmp_path).name for link in page.locator("#reads a").all()] == ["a.png", "a-2.png"]
    body = page.locator("#command pre").inner_text().partition(" |\ncurl")[0]
    assert "-w0" not in body  # which macOS lacks
    assert subprocess.check_output(["sh", "-c", body], cwd=tmp_path, text=True) == page.evaluate("posts[0]")


def test_a_stopped_drawing_is_marked_and_cannot_be_saved(page):
    form = send(page, "Draw", scripted=True)
    emit(page, shows("completed", 1))
    expect(form.get_by_role("link", name="Save")).to_be_visible()
    expect(form.locator(".primary")).to_have_text("Draw")
    send(page, "Draw")
    emit(page, shows("partial_image", 2), then=None)
    form.locator("textarea").fill("")
    form.get_by_role("button", name="Stop").click()
    expect(form.locator(".caption")).to_contain_text("Incomplete. You stopped it.")
    expect(form.locator("a.button, [name=again]").locator("visible=true")).to_have_count(0)


@pytest.mark.parametrize(
    ("ending", "reason"), [("error(new TypeError())", "was lost"), ("close()", "early"), (None, "silent")]
)
def test_half_an_answer_says_why_and_the_next_works(page, ending, reason):
    page.clock.install()
    form = send(page, "Chat", "Hi", scripted=True)
    emit(page, says("Half"), then=ending)
    expect(form.locator(".message").last).to_have_text("Half")
    if not ending:
        page.clock.fast_forward(40_000)
    expect(form.locator(".caption")).to_contain_text(re.compile(f"Seed .*Incomplete.*{reason}"))
    send(page, "Chat", "Again")
    emit(page, says("Whole", "stop"))
    expect(form.locator(".message").last).to_have_text("Whole")
    expect(form.get_by_role("status")).to_have_count(1)


def test_the_stages_card_tells_each_trouble_apart_and_recovers(page):
    card = page.locator("#stages")
    page.route("**/status", lambda route: route.fulfill(status=401))
    expect(card).to_contain_text("Enter the server's API key")
    page.get_by_label("API key").fill("wrong")
    expect(card).to_contain_text("does not accept this API key")
    page.route("**/status", lambda route: route.abort())
    expect(card).to_contain_text("does not answer")
    page.unroute("**/status")
    expect(page.locator(".stage")).to_have_count(5)
    page.route("**/status", lambda route: None, times=1)  # is never answered
    expect(card).to_contain_text("does not answer")
    expect(page.locator(".stage")).to_have_count(5)


def test_the_voices_are_fetched_again(page):
    page.route("**/voices?*", lambda route: route.fulfill(status=500), times=1)
    page.reload()
    expect(page.locator("[name=voice] option")).to_have_text(["ljspeech"])


def test_a_double_click_sends_once_and_a_new_chat_stops_the_old(page):
    page.evaluate(SCRIPTED_POSTS)
    form = page.locator("#chat")
    form.locator(".primary").click()  # with nothing typed
    form.locator("textarea").fill("First")
    form.locator(".primary").dblclick()
    emit(page, says("One"), then=None)
    expect(form.locator(".message")).to_have_text(["First", "One"])
    form.get_by_role("button", name="New chat").click()
    expect(form.locator(".primary")).to_have_text("Send")
    form.locator("[name=seed]").fill(str(2**53 + 1))
    send(page, "Chat", "Second")
    emit(page, says("Two", "stop"))
    expect(form.locator(".message")).to_have_text(["Second", "Two"])
    _, second = map(json.loads, page.evaluate("posts"))
    assert (len(second["messages"]), int(second["seed"])) == (1, 2**53 + 1)


def test_nothing_typed_is_lost_without_a_warning(page):
    form = send(page, "Chat", "Refused", scripted=True)
    form.locator("textarea").fill("Typed on")
    emit(page, {"error": {"message": "No."}})
    expect(form.locator("textarea")).to_have_value("Refused\nTyped on")
    with page.expect_event("dialog") as dialog:
        page.evaluate("setTimeout(() => location.reload())")
    assert dialog.value.type == "beforeunload"
    dialog.value.dismiss()


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_a_picture_is_attached_by_dropping_or_pasting(page, kind):
    for tab, shown in (("Chat", ".attachments button"), ("Edit", ".source img")):
        page.get_by_role("tab", name=tab).click()
        expect(form := page.locator(f"#{tab.lower()}")).to_be_visible()
        assert form.evaluate(BRING_A_FILE, [kind, list(noise_png(1, 8, 8))])
        expect(page.locator(shown)).to_have_count(1)


def test_edit_judges_a_file_at_once_and_takes_the_same_again(page):
    page.get_by_role("tab", name="Edit").click()
    chooser, alert = page.locator("#edit [name=file]"), page.locator("#edit [role=alert]")
    chooser.set_input_files(upload("notes.txt", b"Words", "text/plain"))
    expect(alert).to_contain_text("notes.txt is not a picture")
    chooser.set_input_files(Path(__file__).parents[1] / "server/media/data/turned.heic")
    expect(page.locator(".source .unshown")).to_have_text("turned.heic")
    expect(alert).to_be_hidden()
    expect(chooser).to_have_value("")  # so choosing it again is a change


def test_a_chats_limits_are_told_with_a_way_on(page):
    page.locator("#chat [name=files]").set_input_files(upload("a.mp4", b"", "video/mp4"))
    form = send(page, "Chat", "Hi", scripted=True)
    emit(page, {"error": {"message": "messages: this model does not read video", "code": "unsupported_media"}})
    expect(form.get_by_role("alert")).to_contain_text("This model does not read video. Remove the attachment")
    form.locator(".attachments button").click()
    send(page, "Chat")
    emit(page, says("And so", "length"))
    expect(form.locator(".caption")).to_contain_text("Cut short")
    expect(form.locator(".primary")).to_have_text("Send")
    send(page, "Chat", "Hi")
    emit(page, {"error": {"message": "Too long", "code": "context_length_exceeded"}})
    expect(form.get_by_role("alert")).to_contain_text("New chat")


def test_speech_can_be_stopped_while_it_plays_and_saved(page, tmp_path):
    page.get_by_role("tab", name="Speak").click()
    page.locator("[name=speed]").fill("1.33")
    form = send(page, "Speak", "This is a sentence of some length. " * 12)
    expect(form.get_by_role("link", name="Save")).to_be_visible()
    form.get_by_role("button", name="Stop").click()
    expect(form.locator(".primary")).to_have_text("Speak", timeout=5000)
    expect(form.get_by_role("button", name="Seed")).to_be_visible()
    saved, repeated = saved_and_repeated(page, form, tmp_path)
    assert saved[44:] == repeated[44:] != b""


def test_the_log_follows_an_answer_until_the_user_scrolls_up(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.locator("#chat [name=files]").set_input_files(upload("a" * 200 + ".png", noise_png(1, 400, 50)))
    expect(page.locator(".attachments button")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    form = send(page, "Chat", "Hi", scripted=True)
    emit(page, says("See:\n```\nx = 1\n```\n| a |\n| b |\nThe end."), then=None)
    expect(form.locator(".message").last).to_be_in_viewport()
    expect(form.locator("code")).to_have_text(["``` x = 1 ```", "| a | | b |"])
    expect(form.locator("code").first).to_have_css("font-family", re.compile("monospace"))
    form.locator(".log").evaluate("log => log.scrollTop -= 100")
    top = form.locator(".log").evaluate("log => log.scrollTop")
    emit(page, says("\nMore", "stop"))
    expect(form.locator(".message").last).to_contain_text("More")
    assert form.locator(".log").evaluate("log => log.scrollTop") == top
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#command button")).to_have_text("Copied")


def test_arrow_keys_move_between_tabs(page):
    page.get_by_role("tab", name="Chat").focus()
    for key, form in (("ArrowRight", "#draw"), ("ArrowLeft", "#chat"), ("ArrowLeft", "#talk")):
        page.keyboard.press(key)
        expect(page.locator(form)).to_be_visible()


MICROPHONE = """samples => {
    navigator.mediaDevices.getUserMedia = async () => {
        const context = new AudioContext(), out = context.createMediaStreamDestination();
        window.say = () => new Promise((onended) => {
            const node = Object.assign(context.createBufferSource(), { onended });
            node.buffer = context.createBuffer(1, samples.length, 16000);
            node.buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
            node.connect(out);
            node.start();
        });
        const silence = new ConstantSourceNode(context, { offset: 0 });
        silence.connect(out);
        silence.start();
        window.microphone = out.stream;
        return out.stream;
    };
}"""


def test_a_message_is_dictated(page, defaults):
    page.evaluate(MICROPHONE, spoken(defaults, "Please open the window.").tolist())
    page.locator("#chat textarea").fill("Listen:")
    page.get_by_role("button", name="Dictate").click()
    expect(page.get_by_role("button", name="Done")).to_be_visible()
    page.evaluate("() => say()")
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#chat textarea")).to_have_value(re.compile("Listen: Please open the window"))
    assert not page.evaluate("() => microphone.active")


def test_a_conversation_is_spoken_and_can_be_interrupted(page, defaults):
    page.evaluate(MICROPHONE, spoken(defaults, "Describe the capital of France in several short sentences.").tolist())
    page.get_by_role("tab", name="Talk").click()
    page.locator("#talk [name=seed]").fill("1")
    form = send(page, "Talk")
    expect(form.get_by_role("status")).to_have_text("Listening")
    chunks = defaults.replicas("speech")[0]["counters"]["chunks"]
    page.evaluate("() => say()")
    expect(form.locator(".message.user")).to_contain_text("capital of France")
    expect(form.locator(".message:not(.user)")).to_contain_text("Paris")
    defaults.wait_until(lambda: defaults.replicas("speech")[0]["counters"]["chunks"] > chunks)
    page.evaluate("() => say()")
    expect(form.locator(".message").nth(1)).to_contain_text("—")
    expect(form.locator(".message").nth(3)).to_contain_text(" ")
    photograph(page, "talk")
    form.get_by_role("button", name="Stop").click()
    page.wait_for_function("() => !microphone.active")
