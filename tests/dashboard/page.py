"""Drives the dashboard in a browser."""

import re

import numpy as np
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect

TIMEOUT_MS = 180_000
expect.set_options(timeout=TIMEOUT_MS)

# The screen position of a point in voxel coordinates, on the main viewport.
TO_SCREEN = """(canvas, [x, y]) => {
  const point = new DOMPoint(x, y).matrixTransform(new DOMMatrix(canvas.dataset.transform));
  const box = canvas.getBoundingClientRect();
  return [box.x + point.x, box.y + point.y];
}"""


class DashboardPage:
    """One user: a page in its own browser context. Voxel indices are those of an axial scan."""

    def __init__(self, browser, url, width=1366, height=768, **context_options):
        self.page = browser.new_page(viewport={"width": width, "height": height}, **context_options)
        self.page.set_default_timeout(TIMEOUT_MS)
        self.requested_urls, self.script_errors, self.console_errors = [], [], []
        self.page.on(
            "console", lambda entry: entry.type == "error" and self.console_errors.append(entry.text)
        )
        self.page.on("request", lambda request: self.requested_urls.append(request.url))
        self.page.on("pageerror", lambda error: self.script_errors.append(error))
        # Plain Voila links to icons on a CDN, which a test has no reason to fetch.
        self.page.route(re.compile(r"https://(?!127\.0\.0\.1)"), lambda route: route.abort())
        self.alert = self.page.locator(".dce .alert.error")
        self.canvas = self.page.locator("[data-viewport='0']:visible canvas").first
        self.page.goto(url)
        self.wait_until_idle()

    def wait_until_idle(self):
        try:
            self.page.wait_for_selector(".dce[aria-busy=false]")
        except PlaywrightTimeoutError as error:
            error.add_note(f"Page: {self.page.inner_text('body')[:1000]!r}\nConsole: {self.console_errors}")
            raise

    def reload_page(self):
        self.page.reload()
        self.wait_until_idle()

    def get_control(self, name):
        return self.page.locator(f".dce [name={name}]").first

    def choose_option(self, name, label):
        self.get_control(name).select_option(label=label)
        self.wait_until_idle()

    def fill_control(self, name, value):
        self.get_control(name).fill(str(value))
        self.get_control(name).blur()
        self.wait_until_idle()

    def click_button(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()
        self.wait_until_idle()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.page.evaluate("new Promise(requestAnimationFrame)")
        self.wait_until_idle()

    def upload_files(self, files):
        self.page.get_by_label("Upload files").set_input_files(files)
        self.wait_until_idle()

    def download_file(self, name, directory):
        self.click_button("Download")
        with self.page.expect_download() as download:
            self.click_button(name)
        download.value.save_as(path := directory / download.value.suggested_filename)
        return path

    def get_panel(self, name):
        return self.page.locator(f"[data-panel={name}]")

    def get_text(self, name):
        return self.get_panel(name).inner_text()

    def get_picture(self):
        return self.canvas.evaluate("canvas => canvas.toDataURL()")

    def get_screen_position(self, i, j):
        return self.canvas.evaluate(TO_SCREEN, [float(i), float(j)])

    def click_voxel(self, voxel):
        self.fill_control("slice", voxel[2])
        self.page.mouse.click(*self.get_screen_position(voxel[0] + 0.5, voxel[1] + 0.5))
        self.wait_until_idle()

    def drag_pointer(self, positions, button="left"):
        """Drag through screen `positions`, without waiting for the analysis that may follow."""
        self.page.mouse.move(*positions[0])
        self.page.mouse.down(button=button)
        for position in positions[1:]:
            self.page.mouse.move(*position, steps=2)
        self.page.mouse.up(button=button)

    def drag_square(self, i, j, size):
        corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)]) * size + (i, j)
        self.drag_pointer([self.get_screen_position(*corner) for corner in corners])
