"""In a browser: pictures in the chat."""

import base64
import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.playground.page import button, run, run_copied_command, set_knobs, text, tokens
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.server.gateway import Gateway

pytestmark = pytest.mark.peers
TRANSFER = """(target, [kind, name, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.fromBase64(data)], name, { type: "image/png" }));
    const event = new Event(kind, { bubbles: true, cancelable: true });
    return target.dispatchEvent(Object.assign(event, { clipboardData: transfer, dataTransfer: transfer }));
}"""


def noise(width, height, form="PNG", **options):
    """A file's bytes. Noise cannot be compressed."""
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height)).save(file, form, **options)
    return file.getvalue()


def choose(page, files):
    listed = [{"name": name, "mimeType": f"image/{name.split('.')[1]}", "buffer": data} for name, data in files.items()]
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture").last.click()
    chooser.value.set_files(listed)


def transfer(target, kind, name, data):
    """Paste or drop a file."""
    is_left_to_the_browser = target.evaluate(TRANSFER, [kind, name, base64.b64encode(data).decode()])
    assert not is_left_to_the_browser  # It would open the file in the page's place.


def pictures_in(message):
    urls = (part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url")
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


@pytest.fixture
def model():
    with scripted_model(None, sees=True) as model:
        yield model


def test_pictures_that_are_chosen_pasted_and_dropped_reach_the_model_and_the_code(page, model):
    chosen, pasted, dropped = noise(300, 200), noise(20, 10), noise(10, 30)
    choose(page, {"chosen.png": chosen})
    expect(page.get_by_alt_text("chosen.png")).to_have_js_property("naturalWidth", 300)
    button(page, "Add a message").click()
    button(page, "Add a message").click()
    expect(button(page, "Add a picture")).to_have_count(2)
    transfer(page.get_by_label("Message 1", exact=True), "paste", "<b>pasted.png", pasted)
    transfer(page.locator("#panes"), "drop", "dropped.png", dropped)
    expect(page.locator(".message img")).to_have_count(3)
    page.reload()
    button(page, "Remove <b>pasted.png").click()
    expect(page.locator(".message img")).to_have_count(2)
    button(page, "Undo remove").click()

    first, _, last = run(page)["messages"]
    assert (pictures_in(first), pictures_in(last)) == ([chosen, pasted], [dropped])
    assert "<picture 300x200>" in model.engine.text_in()
    assert run_copied_command(page) == text(page)
    tokens(page).nth(2).click()
    set_knobs(page, top_k=2)
    expect(page.locator("#chart tbody tr:not(.cut)")).to_have_count(2)


def test_a_large_photograph_is_reduced_upright_and_the_page_says_so(page):
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    choose(page, {"photo.jpeg": noise(4096, 600, "JPEG", exif=on_its_side)})
    expect(page.locator("figcaption")).to_have_text("sent as a 300 × 2048 JPEG")
    [sent] = pictures_in(run(page)["messages"][0])
    assert Image.open(io.BytesIO(sent)).size == (300, 2048)


def test_a_file_that_is_no_picture_is_named_and_the_others_are_kept(page):
    choose(page, {"notes.png": b"not a picture", "good.png": noise(8, 8)})
    expect(page.locator("#prompt .fault")).to_contain_text("notes.png is not a picture")
    expect(page.locator(".message img")).to_have_count(1)


def test_a_chat_too_large_for_the_browser_to_keep_says_so_and_still_runs(page):
    choose(page, {f"{number}.png": noise(560, 560) for number in range(5)})
    expect(page.locator("#unsaved")).to_be_visible()
    assert len(pictures_in(run(page)["messages"][0])) == 5
    expect(tokens(page)).to_have_count(12)
    for number in range(3):
        button(page, f"Remove {number}.png").press("Enter")
    expect(page.locator("#unsaved")).to_be_hidden()


def test_a_model_that_cannot_see_is_offered_no_picture(visit):
    with scripted_model() as model, serve(model) as url:
        page = visit(url)
        transfer(page.get_by_label("Message 1", exact=True), "drop", "dropped.png", noise(8, 8))
        expect(page.locator("#prompt .fault")).to_have_text("scripted cannot see pictures")
        expect(button(page, "Add a picture")).to_have_count(0)


def test_a_gateway_passes_a_picture_on(model, visit):
    with serve(model) as upstream, serve(Gateway(upstream, "openai")) as url:
        page = visit(url)
        set_knobs(page, max_output_tokens=3)
        choose(page, {"chosen.png": noise(30, 20)})
        expect(page.get_by_alt_text("chosen.png")).to_be_visible()
        run(page)
        assert "<picture 30x20>" in model.engine.text_in()
