"""Pictures, sound and video for tests, all drawn or synthesised."""

from pathlib import Path

SPOKEN_TEXT = "Please open the window and close the door."
SPOKEN_WAV = Path(__file__).parent.parent / "data" / "spoken.wav"
"""`SPOKEN_TEXT` as espeak-ng says it: 44.1 kHz, stereo, int16."""

QUICK = {"do_image_splitting": False}
"""Processor options that make an image one tile for SmolVLM."""


def draw_shape(colour="red", shape="circle", size=(224, 224)):
    """A filled circle or square on white."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "white")
    width, height = size
    box = (width // 5, height // 5, width * 4 // 5, height * 4 // 5)
    pen = ImageDraw.Draw(image)
    {"circle": pen.ellipse, "square": pen.rectangle}[shape](box, fill=colour)
    return image


def noise_image(size=(64, 48), seed=0):
    """An image in which any moved or changed pixel shows."""
    import numpy as np
    from PIL import Image

    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def tone(rate, seconds=0.1):
    """A 440 Hz sine wave as float32 samples."""
    import numpy as np

    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)).astype("f4")


def clip(item, text=""):
    """A prompt with audio."""
    return {"prompt": text, "multi_modal_data": {"audio": item}}


def spoken_samples():
    """The spoken sentence as Whisper takes it: mono float32 at 16 kHz."""
    import soundfile
    import soxr

    samples, rate = soundfile.read(SPOKEN_WAV, dtype="float32")
    return soxr.resample(samples.mean(axis=1), rate, 16_000)


def write_video(path, frames, fps=10, codec="mpeg4", **options):
    """Encode images of one size as a video file, whose kind the path's suffix gives."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return path
