"""Images as people save them, and what is refused."""

import io
import json
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
import tiny
from mlx_lm.models.cache import make_prompt_cache
from PIL import Image, ImageOps
from tiny_vision import IMAGE, picture, saved

import mlx_mtp
from mlx_mtp.models import Target
from mlx_mtp.vision import files, place_images, usable_images
from mlx_mtp.vision.files import read_images

UPRIGHT = picture()


def rotated():
    """As a phone stores it: on its side, with a note of how to turn it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def claiming(width, height):
    """A PNG whose header gives this size."""
    data, header = saved(UPRIGHT), struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:8] + chunk(b"IHDR", header) + data[33:]


def shown(source):
    [file] = read_images([source])
    assert (file.width, file.height) == file.pixels().size
    return np.asarray(file.pixels(), int)


@pytest.mark.parametrize(
    "data",
    [
        rotated(),
        saved(UPRIGHT, "WEBP", lossless=True),
        saved(UPRIGHT, "BMP"),
        saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100),
        saved(UPRIGHT, "MPO", save_all=True, append_images=[picture(1)], quality=100),
        saved(UPRIGHT, "GIF", save_all=True, append_images=[picture(1)]),
    ],
    ids=["rotated", "webp", "bmp", "cmyk", "with a depth map", "animated"],
)
def test_each_format_shows_the_same_picture(tmp_path, data):
    (file := tmp_path / "picture").write_bytes(data)
    for source in (data, file, str(file), Image.open(file)):
        assert abs(shown(source) - np.asarray(UPRIGHT)).mean() < 6


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_ink_on_a_transparent_page_stays_visible(mode):
    page = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    page.putpixel((0, 0), (0, 0, 0, 255))
    assert shown(saved(page.convert(mode))).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("kind", "white"), [("<u2", 65535), (">u2", 65535), ("i4", 65535), ("i4", 255), ("f4", 1)]
)
def test_deep_greys_are_scaled(kind, white):
    grey = Image.fromarray(np.array([[0, white * 128 / 255, white]], kind))
    for source in (grey, saved(grey) if kind == "<u2" else grey):
        assert shown(source)[0, :, 0].tolist() == [0, 128, 255]


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


@pytest.mark.parametrize(
    ("bits", "colours", "row", "clear"),
    [
        (2, 0, "90", "0002"),
        (4, 0, "35", "0003"),
        (16, 0, "5554 5555", "5554"),
        (16, 2, "015502550355 555555555555", "015502550355"),
    ],
)
def test_a_pngs_transparent_colour_at_any_depth(bits, colours, row, clear):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, bits, colours, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes.fromhex(f"00{row}")))
    data = saved(UPRIGHT)[:8] + header + chunk(b"tRNS", bytes.fromhex(clear)) + pixels
    assert shown(data + chunk(b"IEND", b"")).tolist() == [[[255] * 3, [85] * 3]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_odd_exif_tag_does_not_keep_a_photograph_from_being_turned(orientation):
    def photograph(*tags):
        table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4)
        return saved(UPRIGHT, "JPEG", exif=exif)

    turn, resolution_as_text = (0x112, 3, 1, bytes([orientation])), (0x11A, 2, 3, b"72")
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(photograph(turn))))
    data = photograph(turn, resolution_as_text)
    for source in (data, Image.open(io.BytesIO(data))):
        assert shown(source).tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([saved(UPRIGHT)[:-200]], "image 1 is damaged"),
        ([rotated()[:-200]], "image 1 is damaged"),
        ([b""], "image 1 is not a PNG"),
        ([b"<svg/>"], "image 1 is not a PNG"),
        ([claiming(9000, 9000)], "9,000 by 9,000 pixels; shrink it to 80,000,000"),
        ([claiming(10**5, 10**5)], "too many pixels"),
        ([claiming(8000, 8000)] * 16, "pixels in all"),
        ([b""] * 1001, "1,000 or fewer"),
        ([picture(size=(300, 1))], "cannot take image 1 .absolute aspect ratio"),
        ([7], "give a path, bytes or a PIL image"),
        (["/"], "cannot read / "),
    ],
    ids=range(11),
)
def test_a_bad_image_is_refused(seeing, images, message):
    with pytest.raises(mlx_mtp.MTPError, match=message):
        mlx_mtp.generate(*seeing("qwen3_5")[1:], [IMAGE] * len(images), images=images)


def test_a_history_with_too_many_pixels_keeps_its_newest_images(seeing, monkeypatch):
    monkeypatch.setattr(files, "MAX_TOTAL_PIXELS", 2 * UPRIGHT.width * UPRIGHT.height)
    usable = usable_images(Target(seeing("qwen3_5")[1]), [saved(UPRIGHT)] * 3 + [b""])
    assert usable == [False, True, True, False]


def test_a_bad_call_is_refused(seeing, llama, stripped):
    _, model, tokenizer = seeing("qwen3_5")
    for loaded, keywords, message in [
        (llama, {}, "no vision tower"),
        (mlx_mtp.load(stripped), {}, "no vision tower"),
        ((model, tokenizer), {"images": [UPRIGHT] * 2}, "places for 1 images, and 2 are given"),
        ((model, tokenizer), {"images": "cat.png"}, "not a list"),
        ((model, tokenizer), {"prompt_cache": make_prompt_cache(model)}, "pass prefix_cache"),
    ]:
        with pytest.raises(mlx_mtp.MTPError, match=message):
            mlx_mtp.generate(*loaded, [IMAGE, *tiny.PROMPT], **{"images": [UPRIGHT]} | keywords)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"depth": 2', '"depth": 3', "lacks vision_tower.blocks.2"),
        ("config.json", '"hidden_size": 32', '"hidden_size": 64', "does not match its config"),
        ("config.json", "image_token_id", "other", "missing or wrong .'image_token_id'"),
        ("preprocessor_config.json", None, "{}", "copy the original model's preprocessor_config"),
    ],
)
def test_a_broken_tower_refuses_images_alone(seeing, tmp_path, file, old, new, message):
    file = shutil.copytree(seeing("qwen3_5")[0], tmp_path / "copy") / file
    file.write_text(file.read_text().replace(old, new) if old else new)
    loaded = mlx_mtp.load(file.parent)
    assert mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=1)
    with pytest.raises(mlx_mtp.MTPError, match=message):
        mlx_mtp.generate(*loaded, [IMAGE, 0], images=[UPRIGHT])


def test_a_large_photograph_is_shrunk_to_4096_tokens(seeing, tmp_path):
    file = shutil.copytree(seeing("qwen3_5")[0], tmp_path / "copy") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 2**24}))
    target = Target(mlx_mtp.load(file.parent)[0])
    assert len(place_images(target, [IMAGE], [picture(size=(1024, 1024))])[0]) == 4096


def test_the_extra_is_installed_only_under_scripts_run(seeing, tmp_path, monkeypatch):
    loaded = mlx_mtp.load(seeing("qwen3_5")[0])
    (python := tmp_path / "python").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    for checkout in ("", "/checkout"):
        monkeypatch.setenv("MLX_MTP_CHECKOUT", checkout)
        with pytest.raises(mlx_mtp.MTPError, match=r'pip install ".\[vision\]"'):
            mlx_mtp.generate(*loaded, [IMAGE, 0], images=[UPRIGHT])
    [call] = (tmp_path / "calls").read_text().splitlines()
    assert call.startswith("-m pip install") and call.endswith("/checkout[vision]")
