import io

import numpy as np
import PIL.Image
import torch

from promptwire.inputs._values import copy_tree


def test_a_copy_of_a_tensor_is_safe_from_writes_through_a_numpy_view():
    original = torch.zeros(2)
    view = original.numpy()
    first = copy_tree({"rows": [original]}, "data")["rows"][0]
    second = copy_tree(first, "data")
    view[0] = 1
    first.numpy()[1] = 2
    assert (original.tolist(), first.tolist(), second.tolist()) == ([1, 0], [0, 2], [0, 0])


def test_an_opened_image_is_copied_without_decoding_and_outlives_its_file():
    file = io.BytesIO()
    PIL.Image.new("RGB", (2, 1), (1, 2, 3)).save(file, "PNG")
    original = PIL.Image.open(file)
    copy = copy_tree(original, "data")
    assert original.tile
    assert copy.tile
    file.close()
    assert np.asarray(copy).tolist() == [[[1, 2, 3], [1, 2, 3]]]
