"""What a reader does with a report, in Chromium."""

import json
import re
import shlex

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from tests.inspector.datasets import build_rows, manifest_of
from wds_load import Dataset
from wds_load.inspect import report as reporting
from wds_load.inspect.cli import main

pytestmark = pytest.mark.slow

PHONE = {"width": 375, "height": 667}
TASKS = [f"{'a very long common start of the name ' * 3}{n:02} and a common end" for n in range(25)]
SPLITS = ("train", "validation", "test")
FILLER = "and so on, " * 245


def with_report(dataset):
    assert main(["report", str(dataset), "-o", str(dataset.parent / "report.html")]) == 0
    return dataset, dataset.parent / "report.html"


def chat(question, reply):
    turns = {"user": question, "assistant": reply}
    return {"messages": [{"role": role, "content": said} for role, said in turns.items()]}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A task for each kind of sample that is hard to show, with rejects and a notice."""
    folder = tmp_path_factory.mktemp("awkward")
    chart = Image.new("RGB", (1280, 640), "white")
    ImageDraw.Draw(chart).text((600, 300), "small print: 41.5", "black")
    (folder / "rows" / "chart").mkdir(parents=True)
    chart.save(folder / "rows" / "chart" / "chart.png")
    step = [{"type": "reasoning", "text": "next"}, {"type": "image", "image": "b.png"}]
    sides = {side: f"{FILLER}{side} middle. {FILLER}" for side in ("chosen", "rejected")}
    files = {
        "pair/rows": [{"prompt": "which?", **sides}],
        "chart/rows": [chat("<image>read it", "41.5") | {"images": ["chart.png"], "mood": "calm"}],
        "steps/rows": [chat("draw", [*step * 23, "done"])],
        "cut/rows": [chat("go on", "word " * 1500)],
        "bad/rows": [{"text": "fine"}, *[{"text": " "}] * 5],
        "bad/more": [chat("<image>", "yes") | {"images": ["absent.png"]}],
    }
    flags = ("--on-error", "skip", "--keep-images", "--max-long-edge", 1280)
    limit = ("--max-sequence-length", 7000, "--overflow", "truncate")
    return with_report(build_rows(folder, files, *flags, *limit))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """25 tasks of three splits, of which one is far the largest and has a sample far too long."""
    files = {split: [{"text": f"short {split}", "topic": t} for t in TASKS] for split in SPLITS}
    files["train"] += [{"text": "x" * (20 + n), "topic": TASKS[0]} for n in range(400)]
    files["train"] += [{"text": "y" * 23_999, "topic": TASKS[0]}]
    for split, rows in files.items():
        for number, row in enumerate(rows):
            row["id"] = f"it's-{split}-{number:03}"
    return with_report(build_rows(tmp_path_factory.mktemp("wide"), files, "--task-column", "topic"))


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two tasks whose rows have the same ids, and 61 bad rows, of which the last differs."""
    files = {
        f"{task}/rows": [{"text": f"{task} " + "x" * 4000, "id": f"q{n}"} for n in range(count)]
        for task, count in (("art", 14), ("it's math", 17))
    }
    files["art/bad"] = [{"text": " "}] * 60
    files["art/last"] = [chat("<image>", "yes") | {"images": ["absent.png"]}]
    return with_report(build_rows(tmp_path_factory.mktemp("twins"), files, "--on-error", "skip"))


def figure(page, name):
    return page.locator("#figures div", has=page.get_by_text(name, exact=True)).locator("dd")


def offered_command(page, dataset):
    _, command, _, *flags = shlex.split(page.locator("#elsewhere code").inner_text())
    return command, dataset, *flags


def card(page, task):
    return page.locator("article", has=page.locator("b", has_text=task))


def cells(page, table):
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(read)


def first_match_is_on_top(page):
    """Nothing hides it: neither the screen's edge, nor the toolbar, nor its card's fold."""
    return page.evaluate("""() => {
        const [range] = CSS.highlights.get("match"), box = range.getClientRects()[0];
        const found = document.elementFromPoint(box.x + 2, box.y + box.height / 2);
        return found === range.startContainer.parentElement;
    }""")


def test_each_kind_of_reject_and_notice_has_examples(open_file, awkward):
    dataset, report = awkward
    page = open_file(report)
    rejects = [json.loads(line) for line in (dataset / "rejects.jsonl").read_text().splitlines()]
    kinds = {reject["kind"] for reject in rejects}
    assert len(kinds) == 2
    for kind in kinds:
        own = [reject for reject in rejects if reject["kind"] == kind]
        shown = page.locator("#rejects > div", has=page.locator("h3", has_text=kind))
        expect(shown.locator("small")).to_have_text(str(len(own)))
        examples = [f"{r['file']}, row {r['row']}{r['cause']}" for r in own]
        expect(shown.locator("li")).to_have_text(examples)
    notice = page.locator("#notices > div", has_text="unused column mood")
    expect(notice).to_contain_text(re.compile(r"chart/rows.jsonl, row 0.*--ignore"))


@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_long_answers_are_whole_and_a_search_finds_their_middle(open_file, awkward, side):
    page = open_file(awkward[1])
    expect(card(page, "pair")).to_contain_text(f"{FILLER}{side} middle. {FILLER}")
    page.fill("#search", f"{side.upper()} middle.")
    expect(page.locator("article:visible b")).to_have_text(["pair"])
    assert first_match_is_on_top(page)


def test_a_click_or_a_key_enlarges_a_picture(open_file, awkward):
    page = open_file(awkward[1])
    large = page.locator("dialog img")
    card(page, "chart").locator("img").click()
    assert large.bounding_box()["height"] > 550 and large.evaluate("i => i.naturalWidth") == 1280
    page.keyboard.press("Escape")
    expect(large).to_have_count(0)
    page.keyboard.press("Enter")
    large.click()
    expect(large).to_have_count(0)


def test_counts_are_printed(open_file, wide):
    page = open_file(wide[1])
    counts = [[task, "402" if task == TASKS[0] else "1", "1", "1"] for task in TASKS]
    assert [row[:4] for row in cells(page, "#tasks")] == counts
    widths = "all => all.map(piece => piece.offsetWidth)"
    assert min(page.locator("#tasks .bar i").evaluate_all(widths)) >= 2
    page.get_by_text("Counts as a table").press("Enter")
    lengths, bins = [len(sample) for sample in Dataset(wide[0], split=None)], cells(page, "#bins")
    for span, count in bins:
        edges = [int(edge.replace(",", "")) for edge in span.split(" to ")]
        assert int(count) == sum(edges[0] <= length <= edges[-1] for length in lengths)
    assert sum(int(count) for _, count in bins) == len(lengths)
    expect(page.locator("#scale span").last).to_have_text(str(max(int(n) for _, n in bins)))


def test_controls_and_gallery_agree_after_back(open_file, wide, awkward):
    page = open_file(wide[1])
    page.select_option("#split", "test")
    page.fill("#search", "test-01")
    open_file(awkward[1])
    page.go_back()
    expect(page.locator("#split")).to_have_value("test")
    expect(page.locator("#search")).to_have_value("test-01")
    expect(page.locator("article:visible")).to_have_count(10)


def test_a_search_from_far_down_brings_its_match_into_view(open_file, wide):
    page = open_file(wide[1])
    for query in ("short test", "validation-007"):
        page.locator("article:visible").last.scroll_into_view_if_needed()
        page.locator("#search").evaluate("input => input.select()")
        page.focus("#search")
        page.keyboard.insert_text(query)
        assert first_match_is_on_top(page)


def test_a_selection_is_named(open_file, open_report, awkward):
    expect(open_file(awkward[1]).locator("#rejected")).to_have_text("6")
    page = open_report(awkward[0], "--task", "chart", "--split", "train")
    expect(page.locator("#notice")).to_contain_text("1 of 5 samples: --task chart --split train")
    expect(page.locator("#rejected")).to_contain_text("6 in the whole build")
    assert "selection" in page.title()


def test_many_tasks_keep_their_names_and_splits(open_file, open_report, wide):
    page = open_file(wide[1])
    assert page.locator("#tasks .name").evaluate_all(
        "all => all.every(name => name.parentElement.scrollWidth <= name.parentElement.clientWidth)"
    )
    page.select_option("#task", label=TASKS[17])
    expect(page.locator("article:visible b")).to_have_text([TASKS[17]] * 3)
    assert {*page.locator("article:visible .chip").all_inner_texts()} == {*SPLITS, "text"}
    page = open_report(wide[0], "--samples", 3)
    expect(page.locator("#split option")).to_have_text(["All splits", *SPLITS])


def test_what_is_left_out_is_noted(open_file, awkward):
    page = open_file(awkward[1])
    (cut,), (steps,) = (Dataset(awkward[0], split=None, tasks=task) for task in ("cut", "steps"))
    assert cut.truncated_tokens and (len(steps.images), len(steps.transitions)) == (23, 46)
    expect(card(page, "cut").locator(".note")).to_contain_text(f"cut {cut.truncated_tokens} tokens")
    expect(card(page, "steps").locator(".note")).to_have_text(
        "Not shown here: 11 more pictures, 6 more transitions."
    )
    expect(card(page, "steps").locator(".blank")).to_have_text(["not shown"] * 11)
    expect(card(page, "pair").locator(".note")).to_have_count(0)


def test_a_transition_below_the_fold_scrolls_into_view(open_file, inspect, awkward):
    page = open_file(awkward[1])
    assert "transition 30: text_to_visual" in inspect("show", awkward[0], "--task", "steps")
    target = page.locator(".tokens figure.target")
    page.get_by_role("button", name="30: text → image").hover()
    expect(target).to_contain_text("generated image 15")
    expect(target).to_be_in_viewport(ratio=0.95)
    page.mouse.move(0, 0)
    page.get_by_role("button", name="2: text → image", exact=True).focus()
    expect(target).to_contain_text("generated image 1\n")
    expect(target).to_be_in_viewport(ratio=0.95)


def test_a_rows_own_id_is_found_or_the_page_says_how(open_file, inspect, wide, cot):
    page = open_file(wide[1])
    page.fill("#search", "it's-test-007")
    expect(page.locator("article:visible b")).to_have_text([TASKS[7]])
    expect(page.locator("#elsewhere")).to_be_hidden()
    page.fill("#search", "it's-train-300")
    expect(page.locator("#nothing")).to_be_visible()
    assert inspect.json(*offered_command(page, wide[0]))["source"]["row"] == 300
    second = inspect.json("show", cot, "--row-id", "p3", "--position", 1)
    assert (second["task"], second["source"]["pid"]) == ("Mazes", "p3")
    assert "id or pid 'p'" in inspect.error("show", cot, "--row-id", "p")


def test_rejects_are_counted_on_top_and_all_can_be_searched(open_file, twins):
    page = open_file(twins[1])
    expect(figure(page, "rejected rows")).to_have_text("61")
    figure(page, "rejected rows").get_by_role("button").click()
    expect(page.locator("#reject-search")).to_be_in_viewport()
    rows = page.locator("#rejects li:visible")
    expect(rows).to_have_count(61)
    expect(page.locator("#rejects-listed")).to_be_empty()
    for query, found in [("bad.jsonl, row 59", "row 59"), ("ABSENT.png", "last.jsonl, row 0")]:
        page.fill("#reject-search", query)
        expect(rows).to_have_count(1)
        expect(rows).to_contain_text(found)


@pytest.mark.parametrize(("limit", "value", "listed"), [("REJECTS", 9, 10), ("REJECT_BYTES", 1, 4)])
def test_past_a_limit_the_rejects_file_is_named(
    open_report, twins, monkeypatch, limit, value, listed
):
    monkeypatch.setattr(reporting, f"MAX_{limit}", value)
    page = open_report(twins[0], "--samples", 1)
    expect(page.locator("#rejects li")).to_have_count(listed)
    expect(page.locator("#rejects")).to_contain_text("absent.png")
    note = re.compile(f"Only {listed} of the 61 .* rejects.jsonl")
    expect(page.locator("#rejects-listed")).to_have_text(note)


def test_an_id_that_two_tasks_share_gives_the_chosen_tasks_sample(open_report, inspect, twins):
    page = open_report(twins[0], "--samples", 16)
    held = {
        task: {re.search(r"id (q\d+)", text)[1] for text in card(page, task).all_inner_texts()}
        for task in ("art", "math")
    }
    only_in_art = max(held["art"] - held["math"], key=lambda name: int(name[1:]))
    page.select_option("#task", "it's math")
    page.fill("#search", only_in_art)
    shown = inspect.json(*offered_command(page, twins[0]))
    assert (shown["task"], shown["source"]["id"]) == ("it's math", only_in_art)
    expect(page.locator("#filtered")).to_contain_text("The filters hide 1 matching sample.")
    page.get_by_role("button", name="Clear the filters").click()
    expect(page.locator("article:visible b")).to_have_text(["art"])
    expect(page.locator("#filtered")).to_be_hidden()


def test_an_exact_id_comes_first(open_file, twins):
    page = open_file(twins[1])
    page.set_viewport_size(PHONE)
    page.select_option("#task", "it's math")
    page.fill("#search", "q1")
    origins = page.locator("article:visible .origin").all()
    on_top = min(origins, key=lambda origin: origin.bounding_box()["y"])
    assert len(origins) == 8 and "id q1 " not in origins[0].inner_text()
    assert "id q1 " in on_top.inner_text() and first_match_is_on_top(page)


def test_a_filter_counts_its_own_samples_and_leads_to_the_rest(
    open_report, inspect, twins, tmp_path, monkeypatch
):
    page = open_report(twins[0], "--samples", 16, "--task", "art", "--task", "it's math")
    tokens = sum(map(len, Dataset(twins[0])))
    assert tokens > 100_000
    expect(figure(page, "tokens")).to_have_text(f"{tokens:,}")
    page.select_option("#task", "it's math")
    expect(page.locator("#count")).to_have_text("8 of 17")
    monkeypatch.chdir(tmp_path)
    inspect(*offered_command(page, twins[0]))
    page.goto((tmp_path / "more.html").as_uri())
    expect(page.locator("article b")).to_have_text(["it's math"] * 17)
    expect(page.locator("#elsewhere")).to_be_hidden()


def test_truncated_samples_are_counted(open_file, inspect, awkward):
    expect(figure(open_file(awkward[1]), "truncated")).to_have_text("1")
    assert "\n1 sample truncated\n" in inspect("summary", awkward[0])
    assert "truncated in the whole build" in inspect("summary", awkward[0], "--task", "pair")


def test_tasks_and_cards_have_links_and_back_stays_on_the_page(open_file, twins):
    page = open_file(twins[1])
    shown = page.locator("article:visible")
    page.goto(f"{twins[1].as_uri()}#task=unknown")
    expect(shown).to_have_count(0)
    page.goto(f"{twins[1].as_uri()}#task=art")
    expect(shown).to_have_count(14)
    sample_id = shown.last.locator(".title code").inner_text()
    shown.last.get_by_role("link").click()
    # A reload before the page has followed the link would restore the scrolling from before it.
    expect(shown).to_have_count(1)
    page.reload()
    expect(shown.locator(".title code")).to_have_text([sample_id])
    expect(shown).to_be_in_viewport()
    page.go_back()
    page.select_option("#task", "it's math")
    page.locator("#search").press_sequentially("q16")
    expect(shown).to_have_count(1)
    for count in (17, 14):
        page.go_back()
        expect(shown).to_have_count(count)


def test_a_tap_opens_a_picture_while_a_transition_is_kept_lit(browser, awkward):
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(awkward[1].as_uri())
        page.get_by_role("button", name="30: text → image").tap()
        picture = card(page, "steps").locator("img").nth(1)
        picture.scroll_into_view_if_needed()
        box = picture.bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(page.locator("dialog img")).to_have_attribute("alt", re.compile("image 1,"))


def test_an_outlier_is_marked_as_beyond_the_axis(open_file, wide):
    page = open_file(wide[1])
    expect(page.locator("#outliers")).to_have_text("Beyond the axis: 1 sample of 24,000 tokens.")
    expect(page.locator("#beyond i")).to_be_visible()
    titles = page.locator("#lengths div").evaluate_all("all => all.map(bar => bar.title)")
    assert sum(int(re.search(r"(\d+) sample", title)[1]) for title in titles) == 475


def test_on_a_phone(open_file, awkward, wide):
    for _, report in (wide, awkward):
        page = open_file(report)
        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.locator(".toolbar").bounding_box()["height"] < PHONE["height"] / 10
        too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
        assert page.locator(".tokens, .scrolls").evaluate_all(too_wide) == 0


def test_from_s3_with_a_real_tokenizer_and_its_template(
    open_report, smolvlm, s3, s3_server, tmp_path
):
    row = chat("<image>Is it naïve, 漢字?", "Not at all.") | {"images": ["a.png"], "pid": "q-17"}
    dataset = build_rows(tmp_path, {"rows": [row]}, model=smolvlm)
    s3_server.put_folder(dataset, s3)
    page = open_report(s3)
    expect(page.locator(".tokens .loss")).to_have_text([" Not at all.", "<end_of_utterance>"])
    # Its tiles are runs of one image, which has one picture.
    (sample,) = Dataset(dataset, split=None)
    expect(page.locator("figure img")).to_have_count(1)
    expect(page.locator(".tokens .run")).to_have_count(len(sample.images[0].spans) - 1)
    expect(page.locator("figcaption")).to_contain_text(f"{sample.positions:,} positions")
    for query in ("q-17", "naïve, 漢字"):
        page.fill("#search", query)
        assert first_match_is_on_top(page)
    expect(page.locator("#about")).to_contain_text("template: model")
    page.get_by_text("Jinja source").click()
    assert (
        page.locator("pre:not(#command)").inner_text()
        == manifest_of(dataset)["chat_template"]["source"]
    )
