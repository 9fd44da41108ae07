"""How files are read, written and recognised."""

import shutil
import subprocess
import sys

import pytest

from mlx_mtp import MTPError, files
from mlx_mtp.files import atomic_folder, atomic_path, fingerprint, read_small_text

WRITER = """import sys, pathlib
from mlx_mtp.files import atomic_folder
with atomic_folder(pathlib.Path(sys.argv[1])) as partial:
    (partial / "weights").write_text("half")
    print(partial, flush=True)
    input()"""


def test_a_killed_writers_leftovers_go_and_a_living_writers_stay(tmp_path):
    (mine := tmp_path / ".20260101.out").write_text("a backup")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "out"], **pipes) as writer:
        partial = tmp_path / writer.stdout.readline().strip()
        with atomic_path(tmp_path / "other") as other:
            other.touch()
        assert (partial / "weights").exists()
        writer.kill()
    with atomic_folder(tmp_path / "out"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == [mine.name, "other", "out"]


@pytest.mark.parametrize("encoding, line", [("cp1252", 2), ("utf-16", 1)])
def test_text_is_read_exactly_or_refused(tmp_path, encoding, line):
    (path := tmp_path / "a.ini").write_text("[a]\nr = Réponse:", "utf-8-sig")
    assert read_small_text(path) == "[a]\nr = Réponse:"
    path.write_text("[a]\nr = Réponse:", encoding)
    with pytest.raises(MTPError, match=f"line {line} is not UTF-8"):
        read_small_text(path)


def test_a_fingerprint_follows_the_content_and_not_the_place(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLED_BLOCKS", 8)
    (path := tmp_path / "a").write_bytes(bytes(1_000_000))
    before = fingerprint([path])
    assert fingerprint([shutil.copy(path, tmp_path / "b")]) == before
    path.write_bytes(bytes(800_000) + b"x" * 200_000)
    assert fingerprint([path]) != before
