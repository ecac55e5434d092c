import pytest

from support.media_families import family


@pytest.fixture
def llava():
    return family("llava")


@pytest.fixture
def whisper():
    return family("whisper")


@pytest.fixture
def processor_calls(monkeypatch):
    """For each call to an image processor from now on, the sizes of its images and its options."""
    from transformers.image_processing_utils import BaseImageProcessor
    from transformers.image_utils import make_flat_list_of_images

    calls, call = [], BaseImageProcessor.__call__

    def spy(self, images, *args, **options):
        calls.append(([image.size for image in make_flat_list_of_images(images)], options))
        return call(self, images, *args, **options)

    monkeypatch.setattr(BaseImageProcessor, "__call__", spy)
    return calls
