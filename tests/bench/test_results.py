"""The results file, and the reports that are made of it."""

import csv
import io
import re
import resource
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from command import mlx_mtp

from mlx_mtp import MTPError, stream_generate
from mlx_mtp.bench import read_results
from mlx_mtp.bench.engines.llama_build import Build
from mlx_mtp.bench.results.csv_file import appending, read_rows
from mlx_mtp.bench.results.groups import Group
from mlx_mtp.bench.results.markdown import impersonal
from mlx_mtp.bench.results.report import Results
from mlx_mtp.bench.results.row import Row
from mlx_mtp.bench.results.verdict import warnings

HOSTILE = '=1+1 <script>alert("é")</script> | $\\frac$ [a](b), ;'
SPEEDS = {"mlx_mtp depth 0": 40, "mlx_mtp depth 2": 60, "mlx_mtp depth 10": 50, "mlx_mtp auto": 58}


def rows_of(speeds, runs=6, wobble=0.0, **fields):
    """On a machine that doubles its speed over the runs. `wobble` is noise in auto alone."""
    rows = []
    for label, speed in speeds.items():
        for run in range(1, runs + 1):
            noise = 1 + wobble * (-1) ** run * (label == "mlx_mtp auto")
            tps = round(speed * (1 + run / runs) * noise, 2)
            row = Row(
                "M1", "m", "p", *label.split(" ", 1), "code", "code-1", run, 40, 64, tps, 1234.5
            )
            more = {"acceptance": [(3, 4)], "verify_ms": [(1, 9.5), (2, 11.0)], "notes": ["A, b."]}
            rows.append(replace(row, cell=f"c{len(rows)}{fields.get('chip', '')}", **more | fields))
    return rows


@pytest.fixture
def no_figures(monkeypatch):
    """A report's plots take most of a second."""
    monkeypatch.setattr("mlx_mtp.bench.results.report._figures", lambda group: "")


def written(path, rows):
    with appending(path) as append:
        for row in rows:
            append(row)
    return path


@pytest.mark.parametrize(
    "theirs, runs, wobble, words",
    [
        ((40, 50), 6, 0, "faster than llama.cpp at its best of 2 settings (MTP depth 2), at 1.16x"),
        ((80, 50), 6, 0, "slower than llama.cpp at its best of 2 settings (plain), at 0.73x"),
        ((40, 56), 6, 0.2, "within noise of llama.cpp at its best of 2 settings (MTP depth 2)"),
        ((40, 50), 2, 0, "within noise of llama.cpp"),
        ((10, 20), 2, 0, "faster than llama.cpp"),
        ((10, 20), 1, 0, "2.90x on a single pair of runs"),
    ],
)
def test_the_verdict_is_against_their_best_and_admits_loss_and_noise(theirs, runs, wobble, words):
    speeds = SPEEDS | dict(zip(["llama.cpp plain", "llama.cpp MTP depth 2"], theirs, strict=True))
    assert words in str(Results(rows_of(speeds, runs, wobble))).partition("Verdict:")[2]


def test_the_verdict_says_so_when_drafting_loses():
    rows = rows_of({"mlx_mtp depth 0": 50, "mlx_mtp depth 1": 40, "mlx_mtp depth 2": 30})
    assert "depth 1 decodes slower than its own plain decoding" in str(Results(rows))


def test_a_ratio_uses_only_the_runs_that_both_sides_made():
    rows = rows_of({"mlx_mtp auto": 60, "mlx-lm plain": 6})[:7]
    assert "faster than mlx-lm, at 10.00x" in str(Results(rows))


def test_a_gguf_of_another_model_is_noticed():
    rows = rows_of({"mlx_mtp auto": 1, "llama.cpp plain": 1}, 2, first_tokens=[1])
    rows = [replace(row, prompt=f"code-{row.run}") for row in rows]
    assert "same model" not in str(Results(rows))
    rows[2:] = [replace(row, first_tokens=[2]) for row in rows[2:]]
    assert "check that the GGUF is the same model" in str(Results(rows))


def test_report_merges_machines_by_chip(tmp_path, no_figures):
    gains = written(tmp_path / "a.csv", rows_of(SPEEDS, chip="M5"))
    loses = written(tmp_path / "b.csv", rows_of(SPEEDS | {"mlx_mtp depth 0": 75}, chip="M1 Ultra"))
    plot = tmp_path / "speed.png"
    result = mlx_mtp("report", gains, loses, gains, "--out", tmp_path / "out", "--plot", plot)
    _, by_race, by_chip = result.out.strip().split("\n\n")
    assert "M5: m, p, code" in by_race
    table = [re.split(r" *\| *", line) for line in by_chip.splitlines()[2:]]
    assert [(row[1], *row[4:7]) for row in table] == [
        ("M1 Ultra", "off", "0", "0.80x (0.80-0.80)"),
        ("M5", "on", "2", "1.50x (1.50-1.50)"),
    ]
    assert result.out in (tmp_path / "out/report.md").read_text()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_no_two_races_share_a_label(tmp_path):
    rows = [row for batch in "ab" for row in rows_of(SPEEDS, batch=batch)]
    for text in (Results(rows).overview(), Results(rows).by_chip()):
        assert len(set(text.splitlines()[-2:])) == 2


@pytest.mark.parametrize(
    "text, public",
    [
        ("--model {}/m.gguf --out=/no/such/out/ -p a/b", "--model m.gguf --out=out/ -p a/b"),
        ('{{"model": "{}/gone/m"}} (../ann/x.gguf)', '{{"model": "m"}} (x.gguf)'),
        (
            "~ann/m, at 3 GB/s, see https://a.b/c and org/Repo",
            "m, at 3 GB/s, see https://a.b/c and org/Repo",
        ),
        (f"in {Path.home()} or {Path.home()}/a/b", "in ~ or b"),
    ],
)
def test_paths_lose_their_folders(tmp_path, text, public):
    (folder := tmp_path / "Ann Lee/My Models").mkdir(parents=True)
    assert impersonal(text.format(folder)) == public.format()


def test_no_ratio_is_given_against_a_build_that_is_known_to_be_unfair(tmp_path, no_figures):
    build = Build(None, "", 9222, "abc", "CPU : SSE3 = 1 |", "")
    speeds = SPEEDS | {"llama.cpp plain": 10}
    assert "5.80x" in str(Results(rows_of(speeds)))
    results = Results(rows_of(speeds, version=str(build), notes=build.handicaps("cpu")))
    results.save(tmp_path)
    assert "5.80x" not in (tmp_path / "report.md").read_text() + results.by_chip()
    assert "There is none against llama.cpp" in str(results)
    assert "an unfair build" in results.plot().svg and "15.6" not in results.plot().svg


def test_the_report_sets_depth_against_task_and_counts_the_drafts(tmp_path, no_figures):
    prose = {"task": "prose", "prompt": "prose-1", "acceptance": [(1, 4), (0, 2)]}
    speeds = {"mlx_mtp depth 0": 40, "mlx_mtp depth 2": 60}
    rows = rows_of(speeds, 1) + rows_of(speeds | {"mlx_mtp depth 2": 30}, 1, **prose)
    Results(rows).save(tmp_path)
    report = re.sub(" +", " ", (tmp_path / "report.md").read_text())
    assert "| code | 80.0 | 120.0, 1.50x |\n| prose | 80.0 | 60.0, 0.75x |" in report
    assert "| code | 75% (6/8) | - |\n| prose | 25% (2/8) | 0% (0/4) |" in report
    assert "1.06x (2 pairs)" in report


def test_a_plot_has_every_preset_and_file(tmp_path):
    first = written(tmp_path / "a.csv", rows_of(SPEEDS, 2, preset="coder", chip="M2"))
    second = written(tmp_path / "b.csv", rows_of(SPEEDS, 2, preset="writer", chip="M3"))
    svg = read_results(first, second).plot("depth").svg
    assert all(word in svg for word in ("coder", "M2", "writer", "M3", "LineCollection"))


def test_names_stay_text(tmp_path):
    names = dict.fromkeys(("chip", "model", "preset", "task", "prompt", "command"), HOSTILE)
    path = written(tmp_path / "a.csv", rows_of(SPEEDS, 2, **names, notes=[HOSTILE]))
    cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    results = read_results(path)
    assert results[0].prompt == HOSTILE
    results.save(tmp_path)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text() + results._repr_html_())
    assert HOSTILE in "".join(texts) and not {"script", "a", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    plots = [b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in sources]
    assert len(plots) == 5 and HOSTILE in "".join(ElementTree.fromstring(plots[1]).itertext())
    prose = re.sub(
        r"(?m)^    .*|\\.|^<!-- mlx_mtp \w+ -->", "", (tmp_path / "report.md").read_text()
    )
    assert not re.search(r"[<$\[]", prose)


def as_a_spreadsheet_saves(text, delimiter, point):
    def cell(value):
        number = re.fullmatch(r"\d+\.\d+", value)
        return f"{float(value):g}".replace(".", point) if number else value

    header, *rows = csv.reader(text.splitlines())
    rows = [["my\nnote", *map(cell, reversed(row))] for row in rows]
    rows = [["My results"], [], ["mine", *map(str.upper, reversed(header))], *rows, [""] * 9]
    csv.writer(saved := io.StringIO(), delimiter=delimiter).writerows(rows)
    return saved.getvalue()


@pytest.mark.parametrize(
    "delimiter, point, encoding",
    [(",", ".", "utf-8"), (";", ",", "utf-8-sig"), ("\t", ",", "utf-8"), (",", ",", "utf-8")],
)
def test_a_spreadsheets_copy_reads_the_same_and_can_be_added_to(
    tmp_path, delimiter, point, encoding
):
    *rows, last = rows_of(SPEEDS, 2, preset="007", task="Mar-1", prompt="'é")
    path = written(tmp_path / "a.csv", rows)
    text = path.read_text("utf-8-sig")
    assert ",'007," in text and ",'Mar-1," in text
    path.write_bytes(as_a_spreadsheet_saves(text, delimiter, point).encode(encoding))
    assert read_rows(path) == rows
    assert read_rows(written(path, [last])) == [*rows, last]
    assert path.read_text().count("my\nnote") == len(rows)


def test_a_full_disk_leaves_no_row_cut_short(tmp_path):
    first, lost, later = rows_of({"mlx_mtp auto": 50}, 3, prompt='é "quoted", text')
    size = written(path := tmp_path / "a.csv", [first]).stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with appending(path) as append:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 40, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                append(lost)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        append(later)
    assert read_rows(path) == [first, later]


def test_a_file_that_is_not_utf8_is_left_as_it_is(tmp_path):
    path = written(tmp_path / "a.csv", rows_of(SPEEDS, 1))
    path.write_bytes(saved := (path.read_text("utf-8-sig") + "café\n").encode("cp1252"))
    with pytest.raises(MTPError, match="line 6 is not UTF-8"):
        written(path, [])
    assert path.read_bytes() == saved


def test_only_a_report_as_we_wrote_it_is_replaced(tmp_path, no_figures):
    path, out = written(tmp_path / "a.csv", rows_of({"mlx_mtp auto": 50}, 1)), tmp_path / "out"
    out.mkdir()
    (out / "report.md").write_text("My own report")
    for _ in range(2):
        assert "report-2.md" in mlx_mtp("report", path, "--out", out).err
    edited = (out / "report-2.md").read_text().replace("Verdict", "My verdict")
    (out / "report-2.md").write_text(edited)
    assert "report-3.md" in mlx_mtp("report", path, "--out", out).err
    assert (out / "report.md").read_text() == "My own report"
    assert (out / "report-2.md").read_text() == edited


@pytest.mark.parametrize(
    "old, new, cause, cure",
    [
        (",v2", ",v3", "format v3", "update"),
        ('"[[3, 4]]"', '"[[3, 4]]', "line 2 is not CSV", "quotes"),
        ("1234.50", '"1,234"', "line 2: prefill_tps is '1,234'", "thousands"),
        ("1234.50", "nan", "prefill_tps is 'nan'", "plain number"),
        ("1234.50", "", "neither speeds nor an error", "delete"),
        ("[[3, 4]]", "[[3, 4, 5]]", "acceptance", "list"),
        ("chip,", "", "lacks the columns chip", "as it was"),
        ("engine", "motor", "not a results file", "compare"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, cause, cure):
    path = written(tmp_path / "a.csv", rows_of(SPEEDS, 1))
    path.write_text(path.read_text().replace(old, new))
    mlx_mtp("report", path, "--out", tmp_path).assert_refused(cause, cure)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with appending(tmp_path / "a.csv"), pytest.raises(MTPError, match="another run"):
        written(tmp_path / "a.csv", [])


def test_statistics_show_as_a_table(llama):
    *_, last = stream_generate(*llama, "Sphinx", 12, depth=2)
    last.stats.mtp_off = "<b>"
    for shown in (last, last.stats):
        cells = list(ElementTree.fromstring(shown._repr_html_()).itertext())
        assert cells[cells.index("MTP is off") + 1] == "<b>"
        assert cells[cells.index("Drafts") + 1].startswith(f"{last.stats.accepted} of ")


@pytest.mark.parametrize(
    "size, peak, warning",
    [
        (112, 200, None),
        (190, 200, "The GGUF is 1.9 times"),
        (50, 200, "The MLX model is 2.0 times"),
        (100, 20, "llama.cpp's peak memory is under"),
    ],
)
def test_sizes_that_mislead_are_named(size, peak, warning):
    ours = rows_of(SPEEDS, weights_mb=100, notes=[])
    theirs = rows_of({"llama.cpp plain": 9}, weights_mb=size, peak_mb=peak, notes=[])
    notes = warnings(Group(ours + theirs))
    assert [note.startswith(warning) for note in notes] == [True] * bool(warning)
