from functools import cache

import pytest
import tiny_vision

import mlx_mtp


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """By its name, a model with a tower: its folder, the model and the tokenizer."""

    @cache
    def loaded(name):
        folder, head = tiny_vision.write(tmp_path_factory.mktemp(name), name)
        return folder, *mlx_mtp.load(folder, head=head)

    return loaded
