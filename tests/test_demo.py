"""The drawing page, its server, and a real browser."""

import json
import os
import shutil
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

import dfa
from dfa.demo.server import LARGEST_REQUEST, DemoServer

TURN = np.linspace(0, 2 * np.pi, 24)
SHAPES = {
    "circle": np.column_stack([np.cos(TURN), np.sin(TURN)]),
    "<b>check</b>": [(-1, 0), (-0.4, 1), (1, -1)],
    "caret": [(-1, 1), (0, -1), (1, 1)],
    "zigzag": [(-1, -1), (1, -1), (-1, 1), (1, 1)],
}
DIGITS = {
    "7": [[(-0.6, -1), (0.7, -1), (-0.1, 1)]],
    "4": [[(-0.4, -1), (-0.7, 0.1), (0.7, 0.1)], [(0.4, -1), (0.3, 1)]],
    "0": [SHAPES["circle"] * (0.7, 1)],
}


def gesture_model(**flags):
    random, lines = np.random.default_rng(0), ["stroke,label,t,x,y"]
    for stroke, (label, corners) in enumerate([*SHAPES.items()] * 30):
        points = (corners + random.normal(0, 0.08, np.shape(corners))) * random.uniform(30, 90)
        lines += [f"{stroke},{label},{10 * t},{x:.1f},{y:.1f}" for t, (x, y) in enumerate(points)]
    Path("strokes.csv").write_text("\n".join(lines))
    return dfa.fit("strokes.csv", **flags)


@contextmanager
def serving(model):
    with DemoServer(model, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_original_recipe():
    model = gesture_model(preset="gestures", epochs=60)
    assert str(model.description.network) == "18-24-12-3"
    assert model.summary["val_accuracy"] == 1


def test_the_server_answers_and_refuses():
    with serving(dfa.fit()) as url:

        def post(body, **headers):
            try:
                return json.load(
                    urllib.request.urlopen(urllib.request.Request(url + "predict", body.encode(), headers))
                )
            except urllib.error.HTTPError as error:
                return error.code

        for digit, strokes in DIGITS.items():
            drawing = [[[0, 500 + 20 * x, 20 * y] for x, y in stroke] for stroke in strokes]
            assert np.argmax(post(json.dumps(drawing))) == int(digit)
        assert len(post("[[[0, 1, 1]]]")) == 10
        assert [post(body) for body in ("[]", "{", "[[]]", "[[[0, NaN, 1]]]", '[[["a", 1, 1]]]', "[" * 9999)] == [
            400
        ] * 6
        assert post("", **{"Content-Length": str(LARGEST_REQUEST + 1)}) == 413
        assert post("[[[0, 1, 1]]]", Host="example.com") == post("[[[0, 1, 1]]]", Origin="http://example.com") == 403


@contextmanager
def browser():
    options = webdriver.ChromeOptions()
    for argument in "--headless", "--no-sandbox", "--window-size=820,680", "--disable-background-networking":
        options.add_argument(argument)
    options.add_experimental_option("prefs", {"download.default_directory": os.path.abspath("downloads")})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")) as driver:
        yield driver


def draw(driver, strokes):
    """Returns the page's answer."""
    wait, pad = WebDriverWait(driver, 10, 0.02), driver.find_element("id", "pad")
    wait.until(lambda _: driver.find_elements("css selector", "#classes li"))
    driver.find_element("id", "clear").click()
    for stroke in strokes:
        (x, y), *rest = (np.array(stroke) * 120).astype(int).tolist()
        actions = webdriver.ActionChains(driver, duration=0).move_to_element_with_offset(pad, x, y).click_and_hold()
        for x, y in rest:
            actions.move_to_element_with_offset(pad, x, y)
        actions.release().perform()
    answer = driver.find_element("id", "answer")
    wait.until(lambda _: answer.get_attribute("aria-busy") == "false")
    return answer.text


@pytest.mark.system
def test_drawing_in_chromium():
    with browser() as driver:
        with serving(dfa.fit()) as url:
            driver.get(url)
            assert [draw(driver, strokes) for strokes in DIGITS.values()] == list(DIGITS)
        model = gesture_model(strokes="sincos", epochs=30)
        with serving(model) as url:
            driver.get(url)
            for label, corners in SHAPES.items():
                assert draw(driver, [corners]) == label
                driver.find_element("id", "label").clear()
                driver.find_element("id", "label").send_keys(label + "\n")
            assert not driver.find_elements("tag name", "b")
            driver.find_element("id", "download").click()
            WebDriverWait(driver, 10).until(lambda _: Path("downloads/strokes.csv").exists())
    assert model.predict("downloads/strokes.csv").tolist() == list(SHAPES)
    assert model.score("downloads/strokes.csv") == 1
