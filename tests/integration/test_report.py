"""The report, as a browser shows it."""

import json
import shutil

from runs import read
from tensorboardX import SummaryWriter

import coins_jax.cli
import erec_jax.cli
from coins_jax.core.reporting.charts import read_scalars

HOSTILE = '</script><img src=x onerror="document.title=1"> <b>Zoë</b> & {{ 7 * 7 }}'


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]


def fits_the_screen(browser):
    return browser.execute_script("return document.documentElement.scrollWidth <= 360")


def test_five_thousand_stories_stay_text_and_can_be_searched(browser, tiny_run, tmp_path):
    workdir = shutil.copytree(tiny_run("coins").workdir, tmp_path / "run")
    story, completion = (read(workdir / name)[0] for name in ("test.jsonl", "predictions.jsonl"))
    stories = [story | {"id": f"story-{number}"} for number in range(5000)]
    stories[-1] = story | {"id": HOSTILE, "story": [HOSTILE + "x" * 200, *story["story"][1:]]}
    completion["steps"][0]["effect"] = [HOSTILE[:9]]
    for name, records in (("test", stories), ("predictions", [completion] * 5000)):
        (workdir / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    page = tmp_path / "page.html"
    assert coins_jax.cli.main(["report", f"--model={workdir}", f"--output={page}"]) == 0

    browser.get(page.as_uri())
    assert texts(browser, "#count") == ["5000 of 5000"] and len(texts(browser, "h3")) == 30
    bleu = read(workdir / "results.json")["test"]["bleu1"]
    assert texts(browser, "tr:nth-child(2) td")[:4:3] == ["BLEU-1", "22.53"]
    assert texts(browser, "tr:nth-child(2) td")[1] == f"{bleu:.2f}"
    assert [len(texts(browser, f"g.{split}")) for split in ("train", "dev")] == [3, 3]
    browser.find_element("id", "more").click()
    assert len(browser.find_elements("tag name", "article")) == 60

    browser.find_element("id", "search").send_keys("ZOE onerror")
    assert texts(browser, "h3") == [HOSTILE] and texts(browser, "dd.rule")[0] == "</script>"
    assert texts(browser, "dd.gold") == story["story"][2:4]
    assert texts(browser, "dd.written") == completion["generated"]
    assert browser.title == "COINS report" and not texts(browser, "img, b")
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert fits_the_screen(browser)


def test_training_leaves_erecs_page_with_errors_first_and_events_marked(browser, tiny_run):
    workdir = tiny_run("erec").workdir
    browser.get((workdir / "report.html").as_uri())
    outputs, titles = read(workdir / "results.json")["outputs"], texts(browser, "h3")
    errors = outputs["questions"] - outputs["right"]
    assert 0 < errors < 30 and [t.endswith("error") for t in titles] == [
        n < errors for n in range(30)
    ]
    name = titles[0].split(" · ")[0]
    ((question, prediction),) = (
        (q, p)
        for q, p in zip(
            read(workdir / "test.jsonl"), read(workdir / "predictions.jsonl"), strict=True
        )
        if q["id"] == name
    )
    verbs = [question[e["part"]][e["start"] : e["end"]] for e in prediction["events"]]
    assert texts(browser, "article:first-child :is(.event, .unknown)") == verbs
    assert "80.6" in texts(browser, "td") and fits_the_screen(browser)


def test_a_folder_without_results_is_refused(tiny_run, tmp_path, capsys):
    shutil.copy(tiny_run("erec").workdir / "config.json", tmp_path)
    assert erec_jax.cli.main(["report", f"--model={tmp_path}"]) == 1
    assert "holds no results" in capsys.readouterr().err


def test_curves_are_read_back_up_to_a_torn_record(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, value in ((1, 3), (2, 9), (2, 2), (3, 1)):
            writer.add_scalar("train/loss", value, step)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert read_scalars(tmp_path) == {"train/loss": {1: 3, 2: 2}}
