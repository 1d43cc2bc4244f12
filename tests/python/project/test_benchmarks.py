"""The published figures against the saved rows, and a rehearsal of the command that saves them."""

import re
import shutil
from importlib import metadata

import pytest
from manual import ROOT, shell, snippet

from benchmarks import rows, tables

PUBLISHED = rows.read(rows.PUBLISHED)


def targets(saved):
    lines = tables.markdown("targets", saved).splitlines()[2:]
    cells = (line.strip("| ").split(" | ") for line in lines)
    return {text: (figure, verdict) for text, _, figure, verdict in cells}


def test_the_pages_show_the_saved_rows():
    pages = tables.pages(PUBLISHED)
    assert {file: file.read_text() for file in pages} == pages
    shown = "".join(pages.values())
    assert [x for x in tables._TABLES if tables.markdown(x, PUBLISHED) not in shown] == ["targets"]


def test_the_chart_shows_the_saved_rows():
    def labels(svg):
        return re.findall(r">([^<>]+)</text>", svg)

    chart = pytest.importorskip("benchmarks.tables.chart")
    assert "warpfit" in labels(chart.FILE.read_text())
    assert labels(chart.svg(PUBLISHED)) == labels(chart.FILE.read_text())


def test_the_chart_names_only_the_cards_of_the_rows_that_it_draws():
    chart = pytest.importorskip("benchmarks.tables.chart")
    moved = [row | {"origin": {"gpu": f"card of {row['file']}"}} for row in PUBLISHED]
    drawn = chart.svg(moved)
    assert "card of training" in drawn
    assert "card of short" not in drawn
    assert "card of hybrid" not in drawn


def test_the_readmes_figures_are_on_the_page():
    speed = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("##")[0]
    figures = re.findall(r"(?<![\w.-])(\d+\.\d\dx?|\d+%)", speed)
    assert figures
    assert [figure for figure in figures if figure not in tables.page.FILE.read_text()] == []


def test_a_target_needs_all_of_its_peers_with_one_origin():
    def step(stack, ms, commit="new"):
        case = {"part": "step", "model": "qwen3-4b", "tokens": 512, "cache": "cold"}
        return case | {"stack": stack, "ms": ms, "origin": {"commit": commit}}

    def verdict(*saved):
        others = [step("stock", 400), step("liger", 300), step("compile", 250)]
        return targets([*others, step("warpfit", 100), *saved])["512 tokens, over the best peer"]

    assert verdict() == verdict(step("reduce-overhead", 200, "old")) == ("-", "not measured")
    assert verdict(step("reduce-overhead", 200)) == ("2", "met")
    assert verdict(step("reduce-overhead", 140)) == ("1.4", "MISSED")


def test_a_rehearsal_without_a_card_has_its_targets_too():
    rehearsed = [row | {"origin": row["origin"] | {"gpu": None}} for row in PUBLISHED]
    assert targets(rehearsed).keys() == targets(PUBLISHED).keys()


def test_a_case_that_is_measured_again_replaces_only_itself(tmp_path):
    def is_the_case(row):
        return (row["file"], row.get("model")) == ("decoding", "mistral-7b")

    folder = shutil.copytree(rows.PUBLISHED, tmp_path / "results")
    origin = {"commit": "abc1234", "gpu": "another card"}
    measured = [
        row | {"origin": origin, "gb_per_s": 100}
        for row in PUBLISHED
        if is_the_case(row) and row["stack"] == "warpfit"
    ]
    measured.append({"file": "decoding", "part": "bandwidth", "gb_per_s": 400, "origin": origin})
    for _ in range(2):
        rows.publish([*measured, {"file": "decoding", "part": "end", "origin": origin}], folder)

    merged = rows.read(folder)
    assert [row for row in merged if row["origin"] == origin] == measured
    others = [row for row in merged if row["origin"] != origin]
    assert others == [row for row in PUBLISHED if not is_the_case(row)]
    before, after = (set(tables.markdown("tokens", x).splitlines()) for x in (PUBLISHED, merged))
    assert len(after - before) == 2
    for line in after - before:
        assert re.fullmatch(r"\| mistral-7b \| \d \| - \| - \| \S+ \| - \| 25% of 400 \|", line)
    origins = tables.markdown("origins", merged)
    assert "| decoding: bandwidth, mistral-7b | abc1234 | another card |" in origins


def test_the_page_names_no_best_peer_while_one_is_missing():
    def gains(*stacks):
        case = {"part": "step", "model": "m", "tokens": 4096, "cache": "cold"}
        case |= {"checkpointing": False}
        times = {"stock": 400, "liger": 300, "compile": 200, "warpfit": 100}
        saved = [case | {"stack": stack, "ms": times[stack], "peak_gib": 1} for stack in stacks]
        return tables.markdown("steps", saved).splitlines()[-1].strip("| ").split(" | ")[-2:]

    assert gains("warpfit", "stock", "liger") == ["4.00x", "-"]
    assert gains("warpfit", "stock", "liger", "compile") == ["4.00x", "2.00x"]


def test_a_peers_packed_step_counts_with_its_faster_attention():
    def step(stack, ms, attention="sdpa"):
        case = {"part": "packed step", "model": "qwen3-4b", "origin": {}}
        return case | {"stack": stack, "ms": ms, "attention": attention}

    saved = [step("compile", 220, "flex_attention"), step("compile", 300), step("liger", 260)]
    saved += [step("stock", 400), step("warpfit", 100), step("warpfit", 200)]
    assert targets(saved)["qwen3-4b packed step, over the best peer"] == ("1.1", "MISSED")
    line = "| qwen3-4b | 400 | 260 | 220 (flex) | 200 | 1.10x |"
    assert tables.markdown("packed steps", saved).splitlines()[-1] == line


def test_a_peers_dense_step_counts_with_its_faster_attention():
    case = {"part": "step", "model": "gemma-4-e4b", "tokens": 4096, "cache": "cold", "origin": {}}
    times = [("compile", "flex_attention", 150), ("compile", "sdpa", 300), ("liger", "sdpa", 260)]
    times += [("stock", "sdpa", 400), ("warpfit", "sdpa", 100)]
    case |= {"peak_gib": 1, "first_step_s": 1}
    saved = [case | dict(zip(("stack", "attention", "ms"), each, strict=True)) for each in times]
    assert targets(saved)["gemma-4-e4b step, over the best peer"] == ("1.5", "met")


def test_the_headline_has_a_limit_for_a_step_with_full_attention():
    def lines(saved):
        return dict(x[2:].split(" | ", 1) for x in tables.markdown("headline", saved).splitlines())

    def timed(model):
        case = {"part": "step", "model": model, "tokens": 4096, "cache": "cold"}
        case |= {"checkpointing": False, "origin": {"gpu": "a card"}}
        times = {"stock": 400, "liger": 500, "compile": 600, "warpfit": 320}
        return [case | {"stack": stack, "ms": ms} for stack, ms in times.items()]

    card = [{"part": "bandwidth", "gb_per_s": 4000}]
    card.append({"part": "tensor cores", "gflop": 800, "us": {"cuBLAS": 1000}})
    saved = [row | {"origin": {"gpu": "a card"}} for row in card]
    # 184.4 TFLOP in products, 13.2 in attention, and 20 bytes for each of 8.03e9 parameters.
    found = lines([*saved, *timed("llama-3.1-8b"), *timed("gemma-4-e4b")])
    assert (
        found["llama-3.1-8b, full step, 4096 tokens"] == "320 | 400, Stock | 1.25x | 287 | a card |"
    )
    assert found["gemma-4-e4b, full step, 4096 tokens"] == "320 | 400, Stock | 1.25x | - | a card |"


def test_what_a_call_adds_is_the_median_over_processes():
    saved = [
        {"part": "c++ call", "us": {"wf_call": bare + added, "cuLaunchKernel": bare}}
        for bare, added in ((4, 0.5), (5, 0.75), (3, 0.25))
    ]
    assert targets(saved)["Microseconds that wf_call adds"] == ("0.5", "MISSED")
    assert tables.markdown("host", saved).count("| wf_call | 4.50 |\n") == 1


def rehearse(folder, options, commit="abc1234"):
    options = f"--tiny --out out --commit {commit} {options}"
    return shell(snippet("benchmarks.md", "-m benchmarks"), folder, options)


def test_a_run_is_saved_and_shown(tmp_path):
    output = rehearse(tmp_path, "fill")
    saved = rows.read(tmp_path / "out")
    assert [row["part"] for row in saved] == [*["packing fill"] * 3, "end"]
    origins = {(row["origin"]["commit"], row["origin"]["torch"]) for row in saved}
    assert origins == {("abc1234", metadata.version("torch"))}
    assert re.search(r"Packed rows, filled .* met", output)


@pytest.mark.slow
def test_every_run_and_that_none_is_repeated(tmp_path):
    rehearse(tmp_path, "")
    saved = rows.read(tmp_path / "out")
    empty = {name for name in tables._TABLES if not tables.markdown(name, saved)}
    assert empty <= {"first calls", "outside kernels", "failures"}  # The first two need a GPU.
    assert '"part"' not in rehearse(tmp_path, "")
