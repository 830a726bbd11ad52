import numpy as np
import pytest
from PIL import Image

from dct_flax import cli
from dct_flax.reporting.input_picture import rebuild
from input_pipeline.batches import make_batch
from input_pipeline.preprocessing import Preprocessing
from tests.pictures import encode, picture


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "$\\bad{$ 写真.jpg").write_bytes(encode(picture(300, 400), quality=95))
    return path


def test_all_bands_rebuild_the_crop_and_the_first_its_block_means(photo):
    crop = make_batch([photo], Preprocessing("rgb"))["image"][0].astype(float)
    means = crop.reshape(28, 8, 28, 8, 3).mean((1, 3)).repeat(8, 0).repeat(8, 1)
    for bands, wanted in ((tuple(range(64)), crop), ((0,), means)):
        settings = Preprocessing(bands=bands, subsampling="4:4:4")
        batch = make_batch([photo], settings)
        assert np.abs(rebuild(batch["y"][0], batch["cbcr"][0], settings) - wanted).mean() < 1


def test_each_kind_of_config_gets_its_own_picture(photo, tmp_path):
    out, pictures = tmp_path / "new" / "seen.png", set()
    for config in ("upsampling_rfa_fbs16", "lc_rfa_y", "resnet50", "alexnet_64"):
        assert cli.main(["show", str(photo), f"--config={config}", f"--out={out}"]) == 0
        pictures.add(np.asarray(Image.open(out))[40:].tobytes())  # Below the title.
    assert len(pictures) == 4


def test_a_users_picture_is_not_written_over(photo, tmp_path, capsys):
    (out := tmp_path / "mine.png").write_bytes(before := encode(picture(9, 9), "PNG"))
    assert cli.main(["show", str(photo), f"--out={out}"]) == 1
    assert out.read_bytes() == before and "did not write it" in capsys.readouterr().err
