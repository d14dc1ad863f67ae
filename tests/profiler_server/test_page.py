import os
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from pfnas_client import Client
from profiler_server import tokens
from profiler_server.storage.database import Database
from tests.support.processes import until
from tests.support.tables import document_of


@pytest.fixture
def page():
    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(viewport={"width": 1200, "height": 1000})
        errors = []
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert errors == []


def test_the_page_shows_the_lab_prices_an_arch_and_exports(page, url, agent, table, tmp_path):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    expect(page.locator("#devices")).to_contain_text("No device yet")

    agent("pixel1", hardware="<img src=x onerror=alert(1)>")
    client, arch = Client(url), table.space.largest()
    client.upload(table)
    client.benchmark(table.space.name, [arch])
    page.reload()
    expect(page.locator("#devices")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#jobs")).to_contain_text("5 of 5")
    expect(page.locator("#scatter circle")).to_have_count(len(document_of(table)["test"]))
    expect(page.locator("#bars rect")).to_have_count(len(table.layout.slots))

    for text, answer in [("nonsense", "is not an arch"), (str(arch), f"{table(arch):.2f} ms (95%")]:
        page.get_by_label("Price an arch").fill(text)
        page.get_by_role("button", name="Price").click()
        expect(page.locator("#priced")).to_contain_text(answer)
    with page.expect_download() as download:
        page.get_by_role("button", name="csv").click()
    assert download.value.path().read_text().startswith("key,block")
    assert all(address.startswith((url, "blob:")) for address in requested)
    page.screenshot(path=tmp_path / "page.png", full_page=True)


def test_the_page_shows_a_tables_warnings(page, url, http, table):
    document = document_of(table)
    document["error"]["warnings"] = ["The device slowed down halfway."]
    http.put("/tables", json=document)
    page.goto(url)
    expect(page.locator("#detail-error")).to_contain_text("The device slowed down halfway.")


def test_the_page_asks_for_a_token_where_one_is_needed(page, url, http, location):
    with Database(location).write() as db:
        token = tokens.create(db, "me", None, time.time())
    until(lambda: http.get("/devices").status_code == 401)
    page.goto(url)
    for attempt, place, text in [
        ("wrong", "#trouble", "not valid"),
        (token, "#tables", "No table yet"),
    ]:
        page.get_by_label("client token").fill(attempt)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator(place)).to_contain_text(text)
