"""The web page in Chromium, on the cluster of ui_test.go."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from browser import KEY, PATIENCE_MS, URL, launch, new_page, unlock
from playwright.sync_api import (
    Browser,
    Locator,
    Page,
    Route,
    ViewportSize,
    expect,
    sync_playwright,
)

HOSTILE = os.environ["UI_HOSTILE"]
DESKTOP: ViewportSize = {"width": 1440, "height": 800}
PHONE: ViewportSize = {"width": 360, "height": 740}

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser: Browser, request: pytest.FixtureRequest) -> Iterator[Page]:
    """Fails its test on a script's error, a breach of the policy, or a call elsewhere."""
    page = new_page(browser, viewport=DESKTOP)
    errors: list[str] = []
    urls: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda sent: urls.append(sent.url))
    yield page
    if folder := os.environ.get("UI_PICTURES"):
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert [e for e in errors if not e.startswith("Failed to load resource")] == []
    origin = URL.removesuffix("ui")
    assert [u for u in urls if not u.startswith(origin) or KEY in u] == []


def enter(page: Page) -> None:
    page.goto(URL)
    unlock(page)
    expect(page.get_by_role("status")).to_have_text("Live")


def alter(page: Page, path: str, change: Callable[[Any], Any]) -> None:
    """Changes the scheduler's real replies, for a cluster that a test cannot start."""

    def handle(route: Route) -> None:
        reply = route.fetch()
        route.fulfill(response=reply, json=change(reply.json()) if reply.ok else None)

    page.route(f"**/api/v1/{path}*", handle)


def model(page: Page, name: str) -> Locator:
    return page.locator("#models details").filter(
        has=page.get_by_text(name, exact=True)
    )


def unfold_all(page: Page) -> None:
    page.locator("details").evaluate_all("all => all.forEach(d => d.open = true)")
    expect(page.locator("#decisions table").first).to_be_visible()


def assert_fits(page: Page) -> None:
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_key_is_asked_for_kept_and_forgotten(page: Page) -> None:
    reply = page.goto(URL)
    assert reply and "default-src 'none'" in reply.headers["content-security-policy"]
    expect(page.get_by_label("Admin key")).to_be_focused()
    unlock(page, "“pasted with quotes”")
    expect(page.locator("#refusal")).to_contain_text("not one of this scheduler's")
    unlock(page)
    expect(model(page, "search")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("Admin key")).to_have_value("")
    expect(page.get_by_label("Admin key")).to_be_visible()
    expect(page.locator("main")).to_be_empty()
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_cards_models_and_decisions_are_shown(page: Page) -> None:
    enter(page)
    cards = page.locator(".card")
    expect(cards).to_contain_text(["64%", "38%", "97%", "XID 79"])
    expect(cards.nth(2)).to_contain_text(re.compile("Healthy.*41 °C.*train"))
    expect(cards.get_by_role("listitem").filter(has_text="search")).to_contain_text(
        ["24 GiB", "24 GiB"]
    )
    problems = page.get_by_role("region", name="Problems")
    expect(problems).to_contain_text("XID 79")
    expect(problems).to_contain_text("too-large")

    search = model(page, "search")
    expect(search).to_contain_text(re.compile(r"2 of 2 ready[1-9][\d.]*/s.*\d [mµ]?s"))
    unfold_all(page)
    expect(search.locator("tbody tr")).to_contain_text(["GPU-", "GPU-"])
    expect(search.locator("figure .line.rate")).to_have_attribute("d", re.compile("^M"))
    decisions = page.locator("#decisions details")
    for summary, reason in [
        ("to replica", "chosen.*in_flight"),
        ("start search-gpu-0", "chosen.*pack"),
        ("no place", "removed.*no shared card of 100 GiB"),
    ]:
        entry = decisions.filter(has_text=re.compile(f"{summary}.*{reason}"))
        expect(entry).to_be_visible()


def test_names_stay_text(page: Page) -> None:
    named = {"node": HOSTILE, "product": HOSTILE, "reason": HOSTILE}
    alter(page, "gpus", lambda gpus: [gpu | named for gpu in gpus])
    enter(page)
    expect(model(page, HOSTILE)).to_contain_text("At zero")
    expect(page.locator(".holders").get_by_text(HOSTILE, exact=True)).to_be_visible()
    unfold_all(page)
    page.get_by_label("Filter").fill(HOSTILE)
    expect(page.locator("#models details")).to_have_count(1)
    assert page.locator("main img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_the_keyboard_reaches_everything_and_keeps_its_place(page: Page) -> None:
    enter(page)
    page.keyboard.press("/")
    page.keyboard.type("SEARCH")
    expect(page.locator("#models details")).to_have_count(1)
    expect(page.locator(".card").filter(has_text="train")).to_have_count(0)
    for _ in ["Pause", "Forget key", "the model"]:
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    charts = page.get_by_role("slider")
    expect(charts).not_to_have_attribute("aria-valuenow", "0")
    expect(charts).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    expect(charts).to_have_attribute("aria-valuenow", "0")
    with page.expect_response("**/overview*"):
        page.keyboard.press("ArrowRight")
    expect(charts).to_have_attribute("aria-valuenow", "1")
    expect(charts).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#decisions summary:focus")).to_have_count(1)


def test_a_phone_in_the_dark_needs_no_sideways_scrolling(page: Page) -> None:
    page.set_viewport_size(PHONE)
    enter(page)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    expect(page.locator(".card")).to_have_count(4)
    unfold_all(page)
    assert_fits(page)


def test_200_cards_are_a_map(page: Page) -> None:
    def multiply(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            gpus[3 if i == 42 else i * i % 7 % 3]
            | {"uuid": f"GPU-{i:08}", "node": f"node-{i // 8:02}"}
            | {"utilization": i * 37 % 101 / 100}
            | ({"health": "unknown", "closed": "is down"} if i // 8 == 9 else {})
            for i in range(200)
        ]

    def more_models(overview: dict[str, Any]) -> dict[str, Any]:
        search = next(m for m in overview["models"] if m["name"] == "search")
        for name in ["__proto__", *(f"model-{i}" for i in range(96))]:
            overview["models"].insert(0, search | {"name": name, "templates": None})
            overview["trends"][name] = overview["trends"]["search"]
        return overview

    alter(page, "gpus", multiply)
    alter(page, "overview", more_models)
    enter(page)
    expect(page.locator(".tile")).to_have_count(200)
    expect(page.locator("#models details").first).to_contain_text("too-large")
    expect(page.locator(".problems")).to_contain_text("it is down, with 8 cards")
    page.get_by_role("button", name="Show all 100").focus()
    for key in ["Tab", *["ArrowDown"] * 5, "ArrowRight", "ArrowRight", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("00042.*XID 79"))
    page.keyboard.press("Escape")
    expect(page.get_by_label("GPU-00000042")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator(".tile:focus")).to_have_count(0)

    page.get_by_label("Filter").fill("node-05")
    expect(page.locator(".card:visible")).to_have_count(8)
    page.get_by_label("Filter").clear()
    page.set_viewport_size(PHONE)
    assert_fits(page)
    page.set_viewport_size(DESKTOP)


def test_an_empty_cluster_says_what_to_do(page: Page) -> None:
    alter(page, "gpus", lambda _: [])
    alter(page, "overview", lambda o: o | {"models": [], "trends": {}, "routing": []})
    enter(page)
    expect(page.locator("main .empty")).to_contain_text(
        ["No models yet", "caravan devices", "No decisions yet"]
    )


def test_it_outlasts_an_outage_and_follows_the_cluster(page: Page) -> None:
    enter(page)
    card = page.locator(".card").nth(2)
    expect(card).to_contain_text("train")
    page.context.set_offline(True)
    nomad = os.environ["INTEROP_NOMAD"]
    subprocess.run(
        [nomad, "job", "stop", "-detach", "train"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    expect(page.locator("#outage")).to_contain_text("cannot be reached")
    expect(card).to_contain_text("train")
    page.context.set_offline(False)
    expect(page.locator("#outage")).to_be_empty()
    expect(card).not_to_contain_text("train")
