"""`vlmkit report`, judged by what an HTML parser finds in its page."""

import base64
import html
import io
import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import train_on_ranks, vlmkit
from tests.support.runs import short_run, write_samples
from tests.support.samples import write_jsonl
from vlmkit.scoring.sheet import Entry, Sheet

MARKUP = """</dd></pre></title><script>alert(1)</script><img src=x onerror="alert('2')"> &amp; <!-- {0}"""
OUR_TAGS = """html meta title style h1 h2 p dl dt dd div small b i span pre figure figcaption article img
    svg g path text polygon polyline rect table thead tr th td mark"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = Path(path).read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def named(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def chart(self, metric):
        """Return the line's and the band's points in steps and values, as a reader takes them from the axes' labels."""
        svg = re.search(f'<figure id="{metric}">.*?</figure>', self.source, re.DOTALL)[0]
        heights = [float(y) for y in re.findall(r'class="grid" d="M\d+ ([\d.]+)', svg)]
        values = [spelled(label) for label in re.findall(r'"end">([^<]+)', svg)]
        steps = [(float(x), spelled(label)) for x, label in re.findall(r'x="([\d.]+)"[^>]+"middle">([^<]+)', svg)]
        is_logarithmic = len(values) > 2 and values[0] > 0 and values[2] - values[1] > 2 * (values[1] - values[0])
        scale, unscale = (math.log, math.exp) if is_logarithmic else (float, float)

        def along(place, first, last):
            return first[1] + (place - first[0]) / (last[0] - first[0]) * (last[1] - first[1])

        ends = [(heights[end], scale(values[end])) for end in (0, -1)]
        shapes = (re.search(f'class="{kind}" points="([^"]*)', svg)[1].split() for kind in ("line", "band"))
        places = [[map(float, point.split(",")) for point in points] for points in shapes]
        return [[(along(x, steps[0], steps[-1]), unscale(along(y, *ends))) for x, y in shape] for shape in places]


def spelled(label):
    return float(label.replace("k", "e3").replace("M", "e6").replace("%", "e-2"))


def report(run, *flags):
    outcome = vlmkit("report", run, *flags)
    assert outcome.status == 0, outcome.err
    return Page(flags[-1] if flags else run / "report.html")


def image_url():
    Image.new("RGB", (8, 8), "red").save(encoded := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def write_answers(run, text, images):
    sample = {
        "source": f"s{text}",
        "prompt": f"p{text}",
        "expected": f"e{text}",
        "answer": f"a{text}",
        "images": images,
    }
    (run / "samples.json").write_text(json.dumps({"step": 1, "samples": [sample]}))


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "manifest.json").write_text('{"format": 1, "steps": 100000}')
    return folder


def test_the_charts_show_a_real_runs_metrics(tmp_path):
    data, run = write_samples(tmp_path / "data", 12), tmp_path / "run"
    words = ("recipe=qwen3_vl_30b_a3b", "parallel=single", f"data.val={data}", "train.steps=4", "train.val_every=2")
    lines = train_on_ranks(*short_run(data, run)[1:], *words, "data.seq_length=256")
    page = report(run)
    for metric in ("loss", "grad_norm", "lr", "tokens_per_second", "aux_loss"):
        steps, values = zip(*page.chart(metric)[0], strict=True)
        assert steps == pytest.approx([1, 2, 3, 4], abs=0.01)
        assert values == pytest.approx([line[metric] for line in lines], rel=0.01)
    assert [round(step) for step, _ in page.chart("val_loss")[0]] == [2, 4]
    assert (run / "config.yaml").read_text() in page.texts


def test_markup_in_a_sample_the_config_or_a_path_shows_as_text(run):
    run = run.rename(run.with_name("<img src=x onerror=alert(3)>&lt;"))
    write_answers(run, MARKUP + "\ud800", [image_url()])
    (run / "config.yaml").write_text(f"name: {MARKUP}")
    (run / "expert_load.json").write_text(json.dumps({"step": 1, "layers": {MARKUP: [1]}}))
    write_jsonl(run / "metrics.jsonl", [{"step": 1, "loss": MARKUP, MARKUP: 1}, {"step": MARKUP}])
    page = report(run)
    assert {f"{letter}{MARKUP}\\ud800" for letter in "spea"} | {f"name: {MARKUP}\n", run.name} <= set(page.texts)
    assert {tag for tag, _ in page.tags} <= set(OUR_TAGS.split())
    assert [image["src"] for image in page.named("img")] == [image_url()]
    assert any(meta.get("content", "").startswith("default-src 'none'") for meta in page.named("meta"))
    assert "url(" not in page.source and not any("href" in attributes for _, attributes in page.tags)


def test_a_long_live_run_keeps_its_spike_and_its_gaps_on_a_small_page(run):
    lines = [{"step": step, "loss": 2 - step / 100_000, "grad_norm": 1.0} for step in range(1, 100_001)]
    lines[61_233]["grad_norm"], lines[70_000]["loss"], lines[-1]["loss"] = 5000.0, None, None
    with write_jsonl(run / "metrics.jsonl", lines).open("a") as stream:
        stream.write('{"step": 100001, "lo')
    page = report(run)
    assert len(page.source) < 100_000 and "cannot be read" not in page.text
    assert all(value == pytest.approx(2 - step / 100_000, abs=0.005) for step, value in page.chart("loss")[0])
    step, spike = max(page.chart("grad_norm")[1], key=lambda point: point[1])
    assert (step, spike) == (pytest.approx(61_234, abs=700), pytest.approx(5000, rel=0.02))
    assert "Not finite at 2 of 100,000 steps, first at 70,001" in page.text


@pytest.mark.parametrize("values", [[None], [0], [3.5], [-2, -2], [1e-30, 1e30], [5e-324, 1], [0, 5e-324], [1e308]])
def test_any_values_give_a_chart_within_its_frame(run, values):
    write_jsonl(run / "metrics.jsonl", [{"step": step, "loss": value} for step, value in enumerate(values, 1)])
    (line,) = report(run).named("polyline")
    assert len(line["points"].split()) == sum(value not in (None, 1e308) for value in values)
    assert all(0 <= float(point.split(",")[1]) <= 190 for point in line["points"].split())


def test_a_run_with_no_step_says_so(run):
    assert "No step has ended yet" in report(run, "--out", "pages/early.html").text


def test_each_expert_has_a_cell_coloured_by_its_share(run):
    (run / "expert_load.json").write_text(json.dumps({"step": 7, "layers": {"10": [0, 10, 10, 20], "2": [5] * 4}}))
    page = report(run)
    colours = [cell["fill"] for cell in page.named("rect")]
    assert len({*colours[:4], *colours[5:7]}) == 1 and len(set(colours)) == 3
    assert page.text.index("layer 2") < page.text.index("layer 10") and "1 of 8 experts had no token" in page.text


def test_a_file_that_is_unfit_is_named_and_the_rest_is_shown(run):
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 2.5}\n\0\0\n[1]\n{"step": 2, "loss": 1.5}\n')
    write_answers(run, "", ["picture.png"])
    (run / "expert_load.json").write_text('{"step": 1, "layers": {"0": [1, -1]')
    (run / "manifest.json").write_text("{")
    outcome, page = vlmkit("report", run), Page(run / "report.html")
    for phrase in (
        "2 of its lines cannot be read",
        "manifest.json is left out",
        "samples.json is left out",
        "expert_load.json is left out",
    ):
        assert phrase in outcome.err and phrase in page.text
    assert [value for _, value in page.chart("loss")[0]] == pytest.approx([2.5, 1.5], abs=0.01)
    assert not page.named("img")


def test_secrets_in_the_config_are_hidden(run):
    kept = "max_image_tokens: 64\nquestion_key: q\nimage_token_id: 7\ndrop_class_token: true\n"
    secrets = (
        "env: {HF_TOKEN: hush, PGPASSWORD: hush, x.api-key: hush, authToken: hush}\nlist: [{api_key: hush}]\n"
        "credentials: {user: hush}\nsecret: |\n  one\n  hush\ntracking_uri: https://me:hush@localhost/x\n"
    )
    (run / "config.yaml").write_text(kept + secrets)
    page = report(run)
    assert kept in page.text and "HF_TOKEN" in page.text and "hush" not in page.source


def test_a_wrong_path_is_refused_and_nothing_is_replaced(run):
    vlmkit("report", "nowhere").refused("nowhere is not a run folder")
    vlmkit("report", run, "--out", run / "manifest.json").refused("not a page to replace")
    vlmkit("report", run, "--out", run / "manifest.json/page.html").refused("cannot be written")
    assert json.loads((run / "manifest.json").read_text())["format"] == 1


def write_sheet(run, step, figure, samples, kind="val"):
    """Each sample is what was expected, the answer and its score."""
    entries = {}
    for number, (expected, answer, score) in enumerate(samples):
        texts = {"source": f"{MARKUP}:{number}", "prompt": MARKUP, "expected": expected, "answer": answer}
        entries[str(number)] = Entry({figure: score, f"{figure}_parsed": 1}, 1, texts, [image_url()])
    Sheet(step, MARKUP, figure, [], entries).write(run / "scores" / f"{kind}_step_{step}.json")


def test_the_page_opens_with_a_paired_verdict_and_shows_what_got_worse(run):
    wanted = ["cat", MARKUP[:39]] * 6
    write_sheet(run, 0, "exact_match", [(each, "?", number == 11) for number, each in enumerate(wanted)])
    write_sheet(run, 9, "exact_match", [(each, each, 1) for each in wanted[:11]] + [(wanted[11], "Cat.", 0)])
    page = report(run)
    verdict = "exact_match went from 8.3% to 91.7%:\n   better, by more than noise (p = 0.0063)"  # 2 x 13 / 2**12
    assert (
        page.text.index(verdict) < page.text.index("The worst answers") < page.text.index("1 of 12 samples got worse")
    )
    assert len(page.named("article")) == 2 and {tag for tag, _ in page.tags} <= set(OUR_TAGS.split())
    table = page.source[page.source.index('class="confusion"') :]
    assert re.findall(r"<td[^>]*>(\d*)</td>", table) == ["5", "1", "", "", "6", ""]


def test_a_few_samples_in_common_give_no_verdict_on_a_whole_file(run):
    write_sheet(run, 0, "exact_match", [("a", "?", 0)] * 2)
    write_sheet(run, 9, "exact_match", [("a", "a", 1)] * 2 + [("a", "?", 0)] * 2, kind="eval")
    text = report(run).text
    assert "went from" not in text and "50.0%" in text and "--step 0" in text
    write_sheet(run, 0, "exact_match", [("a", "?", 0)] * 9)
    write_sheet(run, 9, "exact_match", [("a", "a", 1)] * 10, kind="eval")
    assert re.search(r"went from 0.0% to 100.0%.*on the 9 of\s+10 samples", report(run).text, re.DOTALL)


def test_wrong_fields_are_marked_and_boxes_are_drawn(run):
    answer = json.dumps({"a": 1, "b": MARKUP, MARKUP: 1})
    write_sheet(run, 1, "json_fields", [('{"a": 1, "b": 2, "c": 3}', answer, 0.3)])
    page = report(run)
    marked = list(map(html.unescape, re.findall("<mark>(.*?)</mark>", page.source)))
    assert marked == [MARKUP, "(missing)", "1"] and {tag for tag, _ in page.tags} <= set(OUR_TAGS.split())
    write_sheet(run, 1, "box_iou", [("[100, 200, 300, 600]", "[0, 0, 50, 70]", 0)], kind="eval")
    drawn = [
        [box["class"], *(float(box[key]) for key in ("x", "y", "width", "height"))] for box in report(run).named("rect")
    ]
    assert drawn == [["wanted", 100, 200, 200, 400], ["given", 0, 0, 50, 70]]


def test_runs_are_overlaid_with_only_the_keys_in_which_they_differ(run):
    other = shutil.copytree(run, run.with_name("other"))
    for folder, rate, right in ((run, 1, 3), (other, 2, 4)):
        config = {"optim": {"lr": rate, "clip": 77}, "name": f"{MARKUP}{rate}", "token": f"hush{rate}"}
        (folder / "config.yaml").write_text(json.dumps(config))
        write_jsonl(folder / "metrics.jsonl", [{"step": step, "loss": rate / step} for step in (1, 2)])
        write_sheet(folder, 2, "anls", [("a", "a", number < right) for number in range(8)])
    page = report(run, other, "--out", "both.html")
    assert "from 37.5% to 50.0%" in page.text and "within noise (p = 1)" in page.text
    assert len({line["points"] for line in page.named("polyline")}) == 2
    assert {"optim.lr", f"{MARKUP}2"} <= set(page.texts) and "optim.clip" not in page.text and "hush" not in page.source
    assert {tag for tag, _ in page.tags} <= set(OUR_TAGS.split())


def test_it_loads_no_torch(run):
    write_sheet(run, 1, "anls", [("a", "b", 0)])
    script = "import sys; from vlmkit.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "report", run], check=True)
    assert "No step has ended yet" in Page(run / "report.html").text
