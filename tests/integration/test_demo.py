"""The demo in a real browser, and the commands on a terminal."""

import json
import socket
import sys

import pytest
from runs import Process
from selenium.common import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

import coins_jax

HOSTILE = '<img src=x onerror="document.title=1"> ${7*7} {{x}} **Bo** woke.'


def test_the_demo_from_start_to_end(browser, tiny_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}/"
    flags = (
        f"--model={tiny_run('coins').workdir}",
        f"--erec={tiny_run('erec').workdir}",
        f"--port={port}",
    )
    wait = WebDriverWait(browser, 300, 0.2, [StaleElementReferenceException, IndexError]).until

    def find(selector):
        return browser.find_elements("css selector", selector)

    def values(selector):
        return [each.get_property("value") for each in find(f"{selector} :is(textarea, input)")]

    def press(text):
        button = wait(lambda _: [b for b in find("button") if b.text == text][0])  # noqa: RUF015
        browser.execute_script("arguments[0].click()", button)

    def enter(selector, text, number=0):
        (field := find(f"{selector} :is(textarea, input)")[number]).clear()
        field.send_keys(text)

    def download(name):
        (folder := tmp_path / name).mkdir()
        browser.execute_cdp_cmd(
            "Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)}
        )
        press("Download")
        return json.loads(wait(lambda _: [*folder.glob("*.jsonl")][0]).read_text())  # noqa: RUF015

    with Process(
        "-m", "coins_jax", "demo", *flags, env={"GRADIO_SERVER_NAME": "0.0.0.0"}
    ) as server:
        server.until(lambda: url in server.output)
        browser.get(url)
        wait(lambda _: values("#status")[0].startswith(("Loading", "Ready")))
        wait(lambda _: values("#status") == ["Ready."])

        enter("#story", HOSTILE)
        press("Write")
        wait(lambda _: "add [MASK]" in values("#status")[0])
        press("Add a gap")
        wait(lambda _: values("#story")[0].endswith("[MASK:1] "))
        enter("#story", f"{HOSTILE} [MASK] He laughed.")
        press("Write")
        wait(lambda _: HOSTILE in find("#completed")[0].text and len(values(".step")) == 8)

        choice = find("#alternatives label")[1]
        browser.execute_script("arguments[0].click()", choice)
        wait(lambda _: " ".join(values(".step")[::4]) == choice.text)
        picked = values(".step")
        enter(".step", "Bo sings", 5)
        enter(".step", "Then he", 7)
        press("Write again with my edits")
        wait(lambda _: values(".step")[4].startswith("Then he") and not values(".step")[7])
        first, second = download("edited")["steps"]
        assert first["sentence"] == picked[0] and second["sentence"] == values(".step")[4]
        assert (second["effect"], second["given"]) == (["Bo sings"], ["effect"])

        press("Questions")
        press("Answer")
        wait(lambda _: "It shattered." in values("#answer")[0])
        assert browser.title == "coins-jax"
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map(e => e.name)"
        )
        assert fetched and all(name.startswith(url) for name in fetched)
        assert "Traceback" not in server.output


def test_the_demo_names_what_it_lacks(command, tiny_run, tmp_path):
    assert "holds no run" in command("coins", "demo", f"--model={tmp_path}", status=1)
    model = f"--model={tiny_run('coins').workdir}"
    assert "--port=x is not allowed" in command("coins", "demo", model, "--port=x", status=1)
    assert "a run of coins-jax" in command("coins", "demo", model, "--erec" + model[7:], status=1)


@pytest.fixture
def on_a_terminal(command, monkeypatch):
    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "isatty", lambda: True)
            return command(*flags)

    return run


def test_a_terminal_gets_the_story_and_a_pipe_gets_json(command, on_a_terminal, tiny_run, tmp_path):
    story = "Ann \x1b[2J baked. [MASK] Bo ate."
    flags = (
        "coins",
        "complete",
        f"--model={tiny_run('coins').workdir}",
        "--effect",
        3,
        "Bo comes",
        story,
    )
    found, lines = json.loads(command(*flags)), on_a_terminal(*flags).splitlines()
    assert found["story"][0] == "Ann \x1b[2J baked." and lines[0] == r"  given  Ann \x1b[2J baked."
    at = lines.index("           effect: Bo comes [yours]")
    assert lines[at - 1].startswith(f"written  {found['generated'][1]}")
    assert (
        not on_a_terminal(*flags, f"--output={tmp_path}/out")
        and json.loads((tmp_path / "out").read_text()) == found
    )
    assert "not allowed with" in command(*flags, "--input=-", status=1)


def test_a_terminal_gets_the_choices(command, on_a_terminal, tiny_run):
    workdir = tiny_run("erec").workdir
    flags = "erec", "predict", f"--model={workdir}", f"--input={workdir}/test.jsonl"
    answers, shown = command(*flags).splitlines(), on_a_terminal(*flags).strip().split("\n\n")
    for answer, text in zip(map(json.loads, answers), shown, strict=True):
        assert text.splitlines()[answer["choice"]].endswith("[chosen]")


def test_a_callback_is_told_every_loss_and_the_scores(copy_of):
    config, told = coins_jax.get_config("tiny"), []
    config.dtype = "float32"
    results = coins_jax.train(
        config, copy_of("coins"), redo="joint", callback=lambda *each: told.append(each)
    )
    steps = [step for metrics, step in told if "joint/train/sentence_loss" in metrics]
    assert steps == list(range(1, results["stages"]["joint"]["steps"] + 1))
    dev = [sum(metrics.values()) for metrics, _ in told if "joint/dev/rule_loss" in metrics]
    assert min(dev) == results["stages"]["joint"]["dev_loss"]
    assert told[-1][0]["test/bleu1"] == results["test"]["bleu1"]
