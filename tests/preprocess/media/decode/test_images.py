import base64
import io
import os
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from promptwire import InputError, InputPreprocessor, Limits
from promptwire.inputs._checks.prompts import checked_prompt
from support.media import noise_image
from support.media_families import family, fresh, image_prompt, reference

ITEM = r"multi_modal_data\['image'\]\[0\]"


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def seen(item, pre=None):
    """The pixels that the model is given."""
    (image,) = (pre or family("llava")).preprocess(image_prompt(item))["mm_data"]["image"]
    assert image.mode == "RGB"
    assert not image.info
    return np.asarray(image)


def png_header(width, height):
    """A PNG that states a size, and whose pixels cannot be decoded."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"junk")


def test_every_form_of_an_image_gives_the_same_pixels_and_hash(llava, tmp_path):
    image = noise_image()
    pixels, png = np.array(image), encoded(image)
    path = tmp_path / "pïcture one.png"
    path.write_bytes(png)
    with Image.open(path) as lazy:
        forms = [
            image,
            lazy,
            path,
            str(path),
            png,
            bytearray(png),
            encoded(image, "BMP"),
            encoded(image, "TIFF"),
            encoded(image, "WEBP", lossless=True),
            "data:image/png;base64," + base64.b64encode(png).decode(),
            "DATA:;BASE64," + base64.encodebytes(png).decode().replace("\n", "\r\n"),
            "data:image/png;base64," + base64.urlsafe_b64encode(png).decode().rstrip("="),
            "data:image/png," + quote_from_bytes(png),
            pixels,
            np.asfortranarray(pixels),
            pixels.astype(np.int64),
            pixels.transpose(2, 0, 1),
            torch.from_numpy(pixels),
            torch.from_numpy(pixels).permute(2, 0, 1),
        ]
        results = [llava.preprocess(image_prompt(form)) for form in forms]
    for result in results:
        assert np.array_equal(result["mm_data"]["image"][0], pixels)
        assert result["mm_hashes"] == results[0]["mm_hashes"]


def test_an_array_of_four_axes_is_several_images(llava):
    images = [noise_image(seed=seed) for seed in (1, 2)]
    prompt = image_prompt(*images)
    stacked = llava.preprocess(prompt | {"multi_modal_data": {"image": np.stack(images)}})
    assert stacked["mm_hashes"] == llava.preprocess(prompt)["mm_hashes"]


def test_an_array_of_countless_empty_images_is_refused_at_once(llava):
    with pytest.raises(InputError, match="far too many"):
        llava.preprocess({"prompt": "", "multi_modal_data": {"image": np.empty((2**40, 0, 3, 3))}})


def test_a_url_is_refused_and_never_requested(llava):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        for url in (f"http://{address}/a.png?key=secret", f"HTTPS://{address}/a.png"):
            with pytest.raises(InputError, match=ITEM + " is a URL.*fetcher=") as caught:
                llava.preprocess(image_prompt(url))
            assert "secret" not in str(caught.value)
        server.shutdown()
    assert requests == []


def test_the_options_of_from_pretrained_reach_the_images(llava):
    clear = encoded(Image.new("RGBA", (4, 4)))
    pre = InputPreprocessor.from_pretrained(
        llava.model.name,
        processor=reference("llava"),
        fetcher={"https://pictures.invalid/a.png": clear}.__getitem__,
        image_background=(0, 10, 20),
        media_cache_bytes=12345,
    )
    assert (seen("https://pictures.invalid/a.png", pre) == (0, 10, 20)).all()
    assert pre.media_cache_stats().max_bytes == 12345
    with pytest.raises(InputError, match=f"fetcher failed on {ITEM}: KeyError"):
        seen("https://pictures.invalid/b.png", pre)


def test_a_fetcher_must_give_bytes_within_the_limit():
    with pytest.raises(InputError, match="fetcher gave None"):
        seen("http://pictures.invalid/a", fresh(fetcher=lambda url: None))
    pre = fresh(fetcher=lambda url: bytes(101), limits=Limits(max_media_bytes=100))
    with pytest.raises(InputError, match="max_media_bytes"):
        seen("http://pictures.invalid/a", pre)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": (1, 2)}, "image_background must be"),
        ({"background": (1, 2, 256)}, r"image_background\[2\] is 256"),
        ({"cache_bytes": -1}, "media_cache_bytes is -1"),
        ({"fetcher": "curl"}, "fetcher must be a function"),
        ({"processor": 3}, "processor must be"),
    ],
)
def test_a_bad_media_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        fresh(**options).media_cache_stats()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_once(llava, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(noise_image((8, 5)), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert upright.size == ((8, 5) if orientation < 5 else (5, 8))
    loaded = Image.open(io.BytesIO(file))
    loaded.load()
    for form in (file, Image.open(io.BytesIO(file)), loaded, upright):
        assert np.array_equal(seen(form), upright)
    again = llava.preprocess(llava.preprocess(image_prompt(file)))
    assert np.array_equal(again["mm_data"]["image"][0], upright)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("junk", [b"Exif\0\0junk", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff", b"\xff" * 9])
def test_junk_exif_is_tolerated(junk):
    image = noise_image()
    assert np.array_equal(seen(encoded(image, exif=junk)), image)
    image.info["exif"] = junk
    assert np.array_equal(seen(image), image)


def transparent_images():
    """Each has a clear pixel, and then an opaque one of grey 10."""
    rgba = Image.fromarray(np.array([[[200, 0, 0, 0], [10, 10, 10, 255]]], "u1"))
    palette = Image.fromarray(np.array([[0, 1]], "u1"))
    palette.putpalette([200, 0, 0, 10, 10, 10])
    return {
        "RGBA": rgba,
        "RGBA array": np.array(rgba),
        "premultiplied": rgba.convert("RGBa"),
        "LA": encoded(rgba.convert("LA")),
        "palette PNG": encoded(palette, transparency=0),
        "palette GIF": encoded(palette, "GIF", transparency=0),
        "palette alphas": encoded(palette, transparency=b"\0\xff"),
        "colour key": encoded(rgba.convert("RGB"), transparency=(200, 0, 0)),
        "grey key": encoded(Image.fromarray(np.array([[7, 10]], "u1")), transparency=7),
        "16-bit key": encoded(Image.fromarray(np.array([[7, 2570]], "u2")), transparency=7),
    }


@pytest.mark.parametrize("name", transparent_images())
def test_transparency_is_laid_on_the_background(name):
    item = transparent_images()[name]
    assert seen(item).tolist() == [[[255, 255, 255], [10, 10, 10]]]
    assert seen(item, fresh(background=(0, 0, 255))).tolist() == [[[0, 0, 255], [10, 10, 10]]]


def test_half_transparency_is_blended():
    assert seen(Image.new("RGBA", (1, 1), (0, 0, 0, 128))).tolist() == [[[127, 127, 127]]]


def test_sixteen_bit_grey_is_scaled():
    values = np.array([[0, 32768, 65535]], "u2")
    image = Image.fromarray(values)
    forms = [values, values.astype(">u2"), image, image.convert("I")]
    for form in [*forms, *(encoded(image, kind) for kind in ("PNG", "TIFF", "PPM"))]:
        assert seen(form)[0, :, 0].tolist() == [0, 128, 255]


def test_cmyk_and_bilevel_images_are_converted():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    for form in (cyan, encoded(cyan, "JPEG", quality=100), encoded(cyan, "TIFF")):
        assert np.allclose(seen(form), (0, 255, 255), atol=2)
    for form in (Image.new("1", (2, 2), 1), np.ones((2, 2), bool)):
        assert (seen(form) == 255).all()


def test_an_animated_gif_gives_its_first_frame_or_the_one_it_was_moved_to():
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    gif = encoded(red, "GIF", save_all=True, append_images=[blue])
    opened = Image.open(io.BytesIO(gif))
    assert np.array_equal(seen(gif), red)
    assert np.array_equal(seen(opened), red)
    opened.seek(1)
    assert np.array_equal(seen(opened), blue)


def test_floats_from_zero_to_one_are_scaled():
    pixels = np.array(noise_image())
    floats = pixels / 255
    for form in (floats, floats.astype("f2"), torch.tensor(floats, requires_grad=True)):
        assert np.array_equal(seen(form), pixels)
    half = torch.full((3, 2, 2), 0.5, dtype=torch.bfloat16)
    assert (seen(half) == 128).all()
    assert (seen(Image.new("F", (2, 2), 0.5)) == 128).all()


@pytest.mark.parametrize("value", [1.01, -0.01, 255.0, np.nan, np.inf])
def test_floats_outside_zero_to_one_are_refused(value):
    with pytest.raises(InputError, match=ITEM + r".*must be in 0\.\.1"):
        seen(np.full((4, 4, 3), value))


@pytest.mark.parametrize("size", [(1, 1), (8, 3), (3, 8), (3, 3), (4, 3), (2000, 1), (1, 2000)])
def test_the_channel_axis_of_a_thin_image_is_never_mistaken(llava, size):
    image = noise_image(size)
    pixels = np.array(image)
    expected = reference("llava").image_processor(image, return_tensors="pt")["pixel_values"]
    for form in (image, pixels, torch.from_numpy(pixels).permute(2, 0, 1)):
        inputs = llava.preprocess(image_prompt(form))
        assert np.array_equal(inputs["mm_data"]["image"][0], pixels)
        assert inputs["mm_kwargs"]["pixel_values"].equal(expected)


def test_a_thin_tensor_with_its_channels_last_stays_in_colour():
    for size in ((1, 1), (2000, 1), (8, 4)):
        pixels = np.array(noise_image(size))
        assert np.array_equal(seen(torch.from_numpy(pixels)), pixels)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_truncated_file_is_refused_by_name(llava, kind):
    file = encoded(noise_image((200, 200)), kind)
    with pytest.raises(InputError, match=r"\['image'\]\[1\] (cannot be decoded|is not an image)"):
        llava.preprocess(image_prompt(noise_image(), file[: len(file) // 2]))


def test_a_truncated_file_that_is_already_open_is_refused():
    with pytest.raises(InputError, match=ITEM + ".*cannot be decoded"):
        seen(Image.open(io.BytesIO(encoded(noise_image((200, 200)))[:5000])))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header():
    header = png_header(12000, 12000)
    for form in (header, Image.open(io.BytesIO(header))):
        with pytest.raises(
            InputError, match=ITEM + ".*12000x12000.*max_image_pixels is 50,000,000"
        ):
            seen(form)
    with pytest.raises(InputError, match=ITEM + ".*max_image_pixels"):
        seen(png_header(60000, 60000))


def test_the_limits_are_settable(tmp_path):
    pre = fresh(limits=Limits(max_image_pixels=100, max_media_bytes=500, max_media_items=2))
    assert seen(noise_image((10, 10)), pre).shape == (10, 10, 3)
    with pytest.raises(InputError, match="max_image_pixels is 100"):
        seen(np.zeros((10, 11, 3), "u1"), pre)
    path = tmp_path / "large.png"
    path.write_bytes(bytes(501))
    for form in (path, bytes(501), "data:;base64," + "A" * 700, "data:;base64," + "A" * 7000):
        with pytest.raises(InputError, match="max_media_bytes"):
            seen(form, pre)
    with pytest.raises(InputError, match="3 items, but limits.max_media_items is 2"):
        pre.preprocess(image_prompt(*[b"never opened"] * 3))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("no/such/file.png", "cannot be read: No such file"),
        ("a\0b", "cannot be read"),
        (".", "not a regular file"),
        ("file:///a.png", "pass its path"),
        (b"", "is empty"),
        (b"<html>", "not an image in a known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image in a known format"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,@@@@", "bad content"),
        (3, "must be a PIL image"),
        (np.zeros(5, "u1"), r"has shape \(5,\)"),
        (np.zeros((5, 6, 7), "u1"), r"has shape \(5, 6, 7\)"),
        (np.zeros((0, 6, 3), "u1"), "is empty"),
        (Image.new("RGB", (0, 4)), "is empty"),
        (np.full((2, 2), 256), r"must be in 0\.\.255"),
        (np.zeros((2, 2), complex), "must be real numbers"),
        (torch.zeros(2, 2).to_sparse(), "cannot be read"),
        (torch.zeros(2, 2, device="meta"), "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_what_is_no_image_is_refused_with_the_cause(item, message):
    with pytest.raises(InputError, match=f"{ITEM}.*{message}"):
        seen(item)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        seen(tmp_path / "pipe")


@pytest.mark.filterwarnings("ignore")
@given(
    kind=st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP"]),
    edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_a_damaged_file_gives_an_image_or_an_input_error(kind, edits):
    file = bytearray(encoded(noise_image((12, 12)), kind))
    for position, byte in edits:
        file[position % len(file)] = byte
    try:
        assert seen(bytes(file), fresh(limits=Limits(max_image_pixels=1000))).shape[2] == 3
    except InputError as error:
        assert "multi_modal_data['image'][0]" in str(error)


def test_neither_side_sees_the_changes_of_the_other(llava):
    image = noise_image()
    before = np.array(image)
    result = llava.preprocess(image_prompt(image))["mm_data"]["image"][0]
    image.paste("red", (0, 0, 9, 9))
    assert np.array_equal(result, before)
    changed = np.array(image)
    result.paste("blue", (0, 0, 9, 9))
    assert np.array_equal(image, changed)


def test_copying_an_opened_image_decodes_nothing_and_outlives_its_file(tmp_path, monkeypatch):
    path = tmp_path / "photo.jpg"
    noise_image().save(path)
    expected = np.array(Image.open(io.BytesIO(path.read_bytes())))
    with Image.open(path) as opened:
        with monkeypatch.context() as patch:
            patch.setattr(ImageFile.ImageFile, "load", None)
            (copy,) = checked_prompt(image_prompt(opened))["multi_modal_data"]["image"]
        assert np.array_equal(opened, expected)
    path.write_bytes(b"gone")
    assert np.array_equal(seen(copy), expected)


def test_an_opened_image_keeps_what_the_caller_did_to_it():
    drafted = Image.open(io.BytesIO(encoded(noise_image((64, 48)), "JPEG")))
    drafted.draft("RGB", (32, 24))
    assert seen(drafted).shape == (24, 32, 3)
    keyed = Image.open(io.BytesIO(encoded(Image.new("RGB", (2, 2), "red"))))
    keyed.info["transparency"] = (255, 0, 0)
    assert (seen(keyed) == 255).all()


def test_an_image_whose_file_was_closed_too_soon_is_refused(tmp_path):
    noise_image().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as opened:
        pass
    with pytest.raises(InputError, match=ITEM + ".*cannot be decoded"):
        seen(opened)
