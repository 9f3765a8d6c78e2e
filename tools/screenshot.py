"""Pictures of a saved report in both themes: python -m tools.screenshot REPORT.json FOLDER"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

import loaderdoctor
from loaderdoctor.render import html

if __name__ == "__main__":
    report, folder = loaderdoctor.load(sys.argv[1]), Path(sys.argv[2])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for scheme in ("light", "dark"):
            page = browser.new_page(color_scheme=scheme, viewport={"width": 900, "height": 400})
            page.set_content(html.render(report))
            page.screenshot(path=folder / f"report-{scheme}.png", full_page=True)
