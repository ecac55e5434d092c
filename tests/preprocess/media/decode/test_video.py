import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

from promptwire import InputError, Limits, UnsupportedError
from support.media import noise_image, write_video
from support.media_families import (
    assert_equals_processor,
    family,
    fresh,
    image_prompt,
    reference,
)

ITEM = r"multi_modal_data\['video'\]\[0\]"
FRAMES = [noise_image((48, 32), seed) for seed in range(6)]


def video_prompt(item, **options):
    data = {"video": item}
    return {"prompt": "<image>Look.", "multi_modal_data": data, "mm_processor_kwargs": options}


def shown(item, pre=None, **options):
    """The frames that a model with no video processor is given."""
    return (pre or family("llava")).preprocess(video_prompt(item, **options))["mm_data"]["image"]


def ramp(count):
    """Frames whose grey level is four times their index."""
    return [Image.new("RGB", (48, 32), (4 * i,) * 3) for i in range(count)]


def indices_of(frames):
    return [round(np.mean(frame) / 4) for frame in frames]


def test_a_model_with_no_video_processor_gets_the_frames_as_images(llava):
    inputs = llava.preprocess(video_prompt(FRAMES))
    as_images = image_prompt(*FRAMES)
    expected = reference("llava")(text=as_images["prompt"], images=FRAMES, return_tensors="pt")
    assert_equals_processor(inputs, expected)
    for key in ("unexpanded_token_ids", "mm_hashes", "mm_placeholders", "mm_data"):
        assert inputs[key] == llava.preprocess(as_images)[key]


def test_every_form_of_a_video_gives_the_same_frames(tmp_path):
    array = np.stack(FRAMES)
    path = write_video(tmp_path / "lossless.mkv", FRAMES, codec="ffv1")
    for i, frame in enumerate(FRAMES):
        frame.save(tmp_path / f"{i}.png")
    forms = [
        FRAMES,
        array,
        list(array),
        array / 255,
        torch.from_numpy(array).permute(0, 3, 1, 2),
        (array, 2.0),
        (FRAMES, {"fps": 2, "frames_indices": range(0, 12, 2), "video_backend": "opencv"}),
        [[tmp_path / f"{i}.png" for i in range(6)]],
        path,
        path.read_bytes(),
    ]
    for form in forms:
        assert shown(form) == FRAMES


def test_each_of_several_videos_takes_one_placeholder(llava):
    prompt = {
        "prompt": "<image> or <image>",
        "multi_modal_data": {"video": [FRAMES[:2], FRAMES[2:]]},
    }
    ids = llava.preprocess(prompt)["unexpanded_token_ids"]
    assert ids == llava.tokenizer.encode("<image>" * 2 + " or " + "<image>" * 4)


def test_a_chat_may_hold_a_video(llava):
    parts = [{"type": "video", "video": FRAMES}, {"type": "text", "text": "What happens?"}]
    inputs = llava.preprocess({"messages": [{"role": "user", "content": parts}]})
    assert inputs["mm_data"] == {"image": FRAMES}


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "7", "bf": "2", "qp": "1"}),
        ("a.mkv", "libx264", {"g": "7", "bf": "2", "qp": "1"}),
        ("a.ts", "libx264", {"g": "7", "bf": "2", "qp": "1"}),
        ("a.webm", "libvpx-vp9", {"g": "7", "lossless": "1"}),
        ("a.avi", "mpeg4", {"g": "7", "qmax": "1", "qmin": "1"}),
    ],
)
def test_a_file_gives_exactly_the_chosen_frames(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, ramp(60), 10, codec, **options)
    assert indices_of(shown(path)) == [0, 7, 15, 22, 30, 37, 45, 52]
    assert indices_of(shown(path, num_frames=3)) == [0, 20, 40]
    assert indices_of(shown(path, fps=1)) == [0, 10, 20, 30, 40, 50]
    assert indices_of(shown(path, num_frames=1000)) == list(range(60))


def test_given_frames_are_all_used_unless_fewer_are_asked_for(llava):
    frames = ramp(12)
    assert indices_of(shown(frames)) == list(range(12))
    assert indices_of(shown((frames, 6), videos_kwargs={"fps": 2})) == [0, 3, 6, 9]
    inputs = llava.preprocess(video_prompt(frames, num_frames=2, do_normalize=False))
    assert indices_of(inputs["mm_data"]["image"]) == [0, 6]
    assert inputs["mm_processor_kwargs"] == {"do_normalize": False}


def test_a_file_that_says_to_turn_its_frames_is_turned(tmp_path):
    frame = Image.new("RGB", (64, 32), "black")
    frame.paste("white", (0, 0, 32, 32))
    content = bytearray(write_video(tmp_path / "a.mp4", [frame] * 2).read_bytes())
    # The track's matrix for a quarter turn clockwise, as a phone held upright writes it.
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 2**16, 0, -(2**16), 0], ">i4").tobytes()
    expected = frame.transpose(Image.Transpose.ROTATE_270)
    assert np.abs(np.asarray(shown(bytes(content))[0], int) - np.asarray(expected)).mean() < 5


def test_a_video_with_a_uuid_is_served_again_without_its_data():
    pre, named = fresh(), {"multi_modal_uuids": {"video": "clip"}}
    pre.preprocess(video_prompt(FRAMES) | named)
    assert pre.preprocess(video_prompt([None]) | named)["mm_data"]["image"] == FRAMES


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_video_frames": 5}, "6 frames, but limits.max_video_frames is 5"),
        ({"max_video_pixels": 9000}, "6 frames of 48x32 pixels, but limits.max_video_pixels"),
        ({"max_image_pixels": 1000}, "48x32 pixels, but limits.max_image_pixels"),
        ({"max_video_seconds": 0.2}, "0.5 seconds long, but limits.max_video_seconds is 0.2"),
        ({"max_media_bytes": 100}, "larger than limits.max_media_bytes"),
    ],
)
def test_a_file_past_a_limit_is_refused_before_decoding(tmp_path, monkeypatch, limits, message):
    monkeypatch.setattr("promptwire.preprocess._media.decode.video_files.VideoFile.frames", None)
    with pytest.raises(InputError, match=f"{ITEM}.*{message}"):
        shown(write_video(tmp_path / "a.mp4", FRAMES), fresh(limits=Limits(**limits)))


@pytest.mark.parametrize("limit", ["max_video_frames", "max_video_pixels", "max_media_items"])
def test_frames_past_a_limit_are_refused(limit):
    with pytest.raises(InputError, match=limit):
        shown(FRAMES, fresh(limits=Limits(**{limit: 5})))


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ([[]], {}, "has no frames"),
        (np.zeros((8, 8, 3), "u1"), {}, "a video has four axes"),
        ([FRAMES[0], noise_image((8, 8))], {}, "must have one size"),
        ([FRAMES[0], 3.5, FRAMES[1]], {}, r"\[0\]\[1\] must be a PIL image"),
        ((FRAMES, 0), {}, "the fps of"),
        ((FRAMES, {"fsp": 2}), {}, "did you mean 'fps'"),
        ((FRAMES, {"frames_indices": [0]}), {}, "6 frames, but 1 frames_indices"),
        (FRAMES, {"fps": 1}, "has no rate of its own"),
        (FRAMES, {"fps": 1, "num_frames": 2}, "both num_frames and fps"),
        (FRAMES, {"num_frames": 0}, "num_frames is 0"),
        (b"junk" * 100, {}, "cannot be decoded as a video"),
        (object(), {}, "must be a list of frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_with_the_cause(item, options, message):
    with pytest.raises(InputError, match=message):
        shown(item, **options)


def test_a_truncated_file_is_refused(tmp_path):
    whole = write_video(tmp_path / "a.mp4", FRAMES * 5)
    with (
        av.open(str(whole)) as source,
        av.open(str(tmp_path / "b.mp4"), "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    matroska = write_video(tmp_path / "c.mkv", FRAMES * 5)
    for path in (whole, tmp_path / "b.mp4", matroska):
        content = path.read_bytes()
        assert len(shown(content)) == 8
        with pytest.raises(InputError, match=ITEM):
            shown(content[: len(content) // 2])


def test_a_playlist_does_not_get_other_files_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_video(tmp_path / "a.ts", FRAMES)
    playlists = (
        "ffconcat version 1.0\nfile a.ts\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
    )
    for playlist in playlists:
        with pytest.raises(InputError, match="cannot be decoded as a video"):
            shown(playlist.encode())


def test_images_beside_a_video_are_refused_where_one_placeholder_serves_both(llava):
    data = {"image": FRAMES[0], "video": FRAMES}
    with pytest.raises(InputError, match="their order is unknown"):
        llava.preprocess({"prompt": "<image><image>", "multi_modal_data": data})


def test_only_a_file_needs_the_video_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert shown(FRAMES) == FRAMES
    with pytest.raises(UnsupportedError, match=r'pip install "\.\[video\]"'):
        shown(b"a file")


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "ffv1"), ("a.mp4", "mpeg4")])
@pytest.mark.parametrize(
    ("options", "tenths"),
    [
        ({"fps": 1}, [0, 10, 20, 30, 40]),
        ({"fps": 2}, [0, 5, 10, 10, 20, 20, 30, 30, 40]),
        ({"num_frames": 2}, [0, 20]),
        ({"num_frames": 20}, [*range(10), 10, 20, 30, 40]),
    ],
)
def test_frames_of_a_varying_rate_are_chosen_by_time(llava, tmp_path, name, codec, options, tenths):
    import av

    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=10, width=32, height=32, bit_rate=10**6)
        stream.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        for tenth in (*range(10), 10, 20, 30, 40):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 6 * tenth, "u1"))
            frame.pts = tenth
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    data = {"video": tmp_path / name}
    prompt = {"prompt": "<image>", "multi_modal_data": data, "mm_processor_kwargs": options}
    frames = llava.preprocess(prompt)["mm_data"]["image"]
    assert [round(np.mean(frame) / 6) for frame in frames] == tenths
