import stat

from input_pipeline.support.cache import cache_directory


def test_a_relative_cache_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DCT_FLAX_CACHE", "new/cache")
    assert cache_directory("kernels") == tmp_path / "new/cache/kernels"


def test_a_private_folder_stands_in_for_one_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    monkeypatch.setenv("DCT_FLAX_CACHE", str(tmp_path / "file/cache"))
    kernels, listings = cache_directory("kernels"), cache_directory("listings")
    kernels.mkdir()
    assert kernels.parent == listings.parent
    assert stat.S_IMODE(kernels.parent.stat().st_mode) == 0o700
    assert caplog.text.count("Set DCT_FLAX_CACHE") == 1
