"""What a user does on the page, and sees there."""

import json
import subprocess

from playwright.sync_api import expect

expect.set_options(timeout=20_000)
# A script for each page. Playwright cannot read a request's body in Firefox.
KEEP_WHAT_IS_SENT = """{
    const send = fetch;
    window.sent = [];
    window.fetch = (url, request) => {
        if (url.startsWith("v1/")) sent.push(request.body);
        return send(url, request);
    };
}"""


def knob(page, name):
    control = page.locator(f"#knob-{name}")
    control.evaluate("node => node.closest('details')?.setAttribute('open', '')")
    return control


def set_knobs(page, **values):
    for name, value in values.items():
        knob(page, name).fill(str(value))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def run(page):
    """Returns the body of the first request that generates."""
    page.evaluate("sent.length = 0")
    button(page, "Run").click()
    body = page.wait_for_function("() => sent[0]").json_value()
    expect(button(page, "Run")).to_be_visible()
    return json.loads(body)


def tokens(page, side="A"):
    return page.locator(f".pane[data-side={side}] .token:not(.ending)")


def text(page, side="A"):
    return "".join(tokens(page, side).all_text_contents())


def run_copied_command(page):
    button(page, "Copy as code").click()
    expect(page.locator("#copy-notes")).to_contain_text("gave the text on the page")
    code = page.locator("#copy pre").text_content()
    page.get_by_label("Dialect").select_option("openai")  # The next time, it is this server's code again.
    button(page, "Close").click()
    ran = subprocess.run(["sh"], input=code, capture_output=True, text=True, check=True)
    choice = json.loads(ran.stdout)["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def chart(page):
    return page.locator("#chart tbody tr").all_inner_texts()
