import dataclasses
import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

from input_pipeline import ImageError, read_batch
from input_pipeline.errors import UserError
from input_pipeline.preprocessing import Augmentation
from input_pipeline.sources.discover import open_dataset

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler  # noqa: E402

from input_pipeline.torch import ImageDataset, ImageLoader  # noqa: E402

SMALL = {"resize_size": 32, "crop_size": (16, 24)}
COUNT = 23


def read_pass(batches):
    inputs, labels = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(labels).tolist()


def are_equal(first, second):
    return torch.equal(first[0], second[0]) and first[1] == second[1]


@pytest.mark.parametrize("output", ["rgb", "dct"])
def test_a_pass_gives_read_batchs_crops_with_channels_first(output, images):
    reference = read_batch(sorted(images.glob("*/*")), output=output, **SMALL)
    loader = ImageLoader(images, batch_size=10, output=output, **SMALL)
    assert len(loader) == 3 and loader.classes[4] == "class04"
    for first, (inputs, labels) in zip((0, 10, 20), loader, strict=True):
        assert labels.dtype == torch.int64 and labels.tolist() == [*range(COUNT)][first:][:10]
        single, label = loader.dataset[first]
        if output == "rgb":
            inputs, single = {"image": inputs}, {"image": single}
        assert (
            inputs.keys() == reference.keys() - {"box", "flip", "vertical_flip"} and label == first
        )
        for key, tensor in inputs.items():
            expected = reference[key][first:][:10].transpose(0, 3, 1, 2)
            np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
            assert tensor.is_contiguous() and torch.equal(single[key], tensor[0])


def test_each_training_pass_is_new_and_set_epoch_repeats_one(images):
    loader = ImageLoader(images, batch_size=5, train=True, **SMALL)
    first, second = read_pass(loader), read_pass(loader)
    assert sorted(first[1]) == sorted(second[1]) == [*range(COUNT)] and first[1] != second[1]
    crops = [pixels[np.argsort(labels)] for pixels, labels in (first, second)]
    assert sum(map(torch.equal, *crops)) < 3
    resumed = ImageLoader(images, batch_size=5, train=True, threads=7, **SMALL)
    resumed.set_epoch(1)
    assert are_equal(read_pass(resumed), second)
    assert read_pass(ImageLoader(images, batch_size=5, train=True, seed=1, **SMALL))[1] != first[1]
    dropping = ImageLoader(images, batch_size=5, train=True, drop_last=True, **SMALL)
    assert len(dropping) == 4 and read_pass(dropping)[1] == first[1][:20]


@pytest.mark.parametrize(("train", "counts"), [(True, [6] * 4), (False, [6, 6, 6, 5])])
def test_the_ranks_together_see_what_one_process_does(train, counts, images):
    pixels, labels = read_pass(ImageLoader(images, batch_size=8, train=train, seed=3, **SMALL))
    for rank, count in enumerate(counts):
        own = read_pass(ImageLoader(images, None, 2, train, 3, part=(rank, 4), **SMALL))
        kept = len(labels[rank::4])
        assert len(own[1]) == count
        assert are_equal((own[0][:kept], own[1][:kept]), (pixels[rank::4], labels[rank::4]))


def test_a_bad_file_is_replaced_in_training_and_left_out_of_evaluation(images, caplog):
    (bad := images / "class03/a.jpg").write_bytes(bad.read_bytes()[:700])
    training = ImageLoader(images, batch_size=4, train=True, **SMALL)
    for _ in range(2):
        labels = read_pass(training)[1]
        assert len(labels) == COUNT and set(labels) == set(range(COUNT)) - {3}
    assert caplog.text.count(f"{bad}: truncated") == len(training.skipped) == 1
    good = read_batch(sorted({*images.glob("*/*")} - {bad}), output="rgb", **SMALL)["image"]
    for batch_size in (1, 4):
        pixels, labels = read_pass(ImageLoader(images, batch_size=batch_size, **SMALL))
        assert labels == [0, 1, 2, *range(4, COUNT)]
        np.testing.assert_array_equal(pixels.permute(0, 2, 3, 1), good)
    with pytest.raises(ImageError, match=f"{bad}: truncated"):
        ImageDataset(images)[3]


def test_the_datasets_crops_follow_pytorchs_seed(images):
    def read_crops(seed):
        torch.manual_seed(seed)
        return read_pass(DataLoader(ImageDataset(images, train=True, **SMALL), 8))

    assert are_equal(read_crops(0), read_crops(0)) and not are_equal(read_crops(0), read_crops(1))


def test_a_directory_without_splits_is_held_out_and_says_so(tmp_path, caplog):
    for index in range(40):
        (directory := tmp_path / f"pets/{'ab'[index % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 6 * index).save(directory / f"{index}.png")
    sizes = [len(ImageDataset(tmp_path / "pets", train=train)) for train in (True, False)]
    assert sum(sizes) == len(ImageDataset(tmp_path / "pets", "all")) == 40 and sizes[0] > sizes[1]
    assert caplog.text.count('split="all"') == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"augmentation": Augmentation(mixup=1)}, "two labels"),
        ({"batch_sampler": [[0]]}, "'batch_sampler' is not supported"),
        ({"transforms": abs}, "Did you mean transform?"),
        ({"split": 64}, "batch_size=64"),
        ({"sampler": [0], "shuffle": True}, "excludes `shuffle`"),
        ({"sampler": [COUNT]}, f"index {COUNT}"),
        ({"mean": [0.5, 0.5]}, "1 or 3 values"),
        ({"std": 0}, "above 0"),
        ({"mean": 0.5, "output": "dct"}, "output='rgb'"),
        ({"data": [(np.zeros((8, 8, 3)), 0)]}, "item 0 of the list"),
    ],
)
def test_an_invalid_argument_is_named(arguments, message, images):
    with pytest.raises(UserError, match=message):
        list(ImageLoader(**{"data": images} | arguments))


def test_pytorchs_seed_decides_the_order_unless_one_is_given(images):
    def read_labels(torch_seed, **options):
        loader = ImageLoader(images, train=True, **SMALL | options)
        torch.manual_seed(torch_seed)
        return read_pass(loader)[1]

    assert read_labels(1) == read_labels(1) != read_labels(2)
    assert read_labels(1, seed=5) == read_labels(2, seed=5)
    assert read_labels(1, part=(0, 2)) != read_labels(2, part=(0, 2))
    # timm seeds each rank differently.
    assert {*read_labels(1, part=(0, 2)), *read_labels(2, part=(1, 2))} == {*range(COUNT)}


def test_abandoned_passes_neither_misalign_the_ranks_nor_repeat(images):
    ranks = [ImageLoader(images, None, 4, True, part=(rank, 2), **SMALL) for rank in (0, 1)]
    previews = [tuple(read_pass(itertools.islice(ranks[0], 2))[1]) for _ in range(3)]
    assert len(set(previews)) == 3
    for _ in range(2):
        assert {label for loader in ranks for label in read_pass(loader)[1]} == {*range(COUNT)}


@pytest.mark.parametrize("has_sampler", [False, True])
@pytest.mark.parametrize("batch_count", [2, 5])
def test_a_state_dict_resumes_after_any_batch(batch_count, has_sampler, images):
    def make_loader(torch_seed):
        torch.manual_seed(torch_seed)
        sampler = WeightedRandomSampler([1] * COUNT, COUNT) if has_sampler else None
        options = {"sampler": sampler, "transform": lambda x: x + torch.rand(())}
        return ImageLoader(images, None, 5, True, **SMALL | options)

    loader = make_loader(1)
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, batch_count))
    state = loader.state_dict()
    expected = read_pass([*batches, *loader])
    resumed = make_loader(2)
    resumed.load_state_dict(state)
    resumed.set_epoch(state["epoch"])
    passes = [batch for _ in range(3 - state["epoch"]) for batch in resumed]
    assert are_equal(read_pass(passes), expected)


def test_a_sampler_chooses_the_examples_and_shuffle_only_their_order(images):
    assert read_pass(ImageLoader(images, None, 2, sampler=[7, 7, -1], **SMALL))[1] == [7, 7, 22]
    assert read_pass(ImageLoader(images, train=True, shuffle=False, **SMALL))[1] == [*range(COUNT)]
    pixels, labels = read_pass(ImageLoader(images, shuffle=True, **SMALL))
    assert labels != sorted(labels)
    assert torch.equal(pixels, read_pass(ImageLoader(images, **SMALL))[0][labels])


@pytest.mark.parametrize("transform", [None, torch.clone, lambda x: x / 255])
def test_mean_and_std_give_normalised_floats(transform, images):
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.1, 0.2, 0.3])
    pixels = read_pass(ImageLoader(images, **SMALL))[0]
    expected = (pixels / 255 - mean.view(3, 1, 1)) / std.view(3, 1, 1)
    loader = ImageLoader(images, transform=transform, mean=mean, std=std, pin_memory=True, **SMALL)
    assert torch.allclose(read_pass(loader)[0], expected, atol=1e-5)
    assert torch.allclose(loader.dataset[3][0], expected[3], atol=1e-5)


def test_a_transform_gets_each_uint8_crop_and_its_own_random_numbers(images):
    def add_noise(image):
        assert (image.dtype, image.shape) == (torch.uint8, (3, 16, 24))
        return image + torch.rand(())

    random_state = torch.get_rng_state()
    noisy, labels = read_pass(
        ImageLoader(images, None, 8, transform=add_noise, target_transform=np.negative, **SMALL)
    )
    noise = (noisy - read_pass(ImageLoader(images, **SMALL))[0]).mean((1, 2, 3))
    assert len(noise.unique()) == COUNT and labels == [-label for label in range(COUNT)]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_samples_keep_targets_of_any_kind_beside_a_bad_file(as_bytes, images):
    paths = sorted(images.glob("*/*"))
    paths[4].write_bytes(b"not an image")
    samples = [
        (path.read_bytes() if as_bytes else path, {"id": index, "name": path.parent.name})
        for index, path in enumerate(paths)
    ]
    subset = Subset(Subset(samples, range(2, 20)), [3, 2, 1, 0])
    ((pixels, targets),) = ImageLoader(subset, **SMALL)
    assert targets["id"].tolist() == [5, 3, 2] and targets["name"][0] == "class05"
    np.testing.assert_array_equal(
        pixels[0].permute(1, 2, 0), read_batch([paths[5]], output="rgb", **SMALL)["image"][0]
    )
    (rows,) = ImageLoader(samples, train=True, collate_fn=list, with_regions=True, **SMALL)
    assert len(rows) == COUNT
    assert all(target["id"] == regions["index"] != 4 for _, target, regions in rows)


def test_regions_crop_a_mask_like_its_image(tmp_path):
    mask = np.add.outer(np.arange(64) // 24 * 3, np.arange(96) // 40).astype(np.uint8) * 30
    Image.fromarray(mask).save(path := str(tmp_path / "mask.png"))
    augmentation = Augmentation(min_area=0.3, vertical_flip_probability=0.5)
    options = {"augmentation": augmentation, "crop_size": 64, "with_regions": True}
    ((pixels, paths, regions),) = ImageLoader([(path, path)] * 16, None, 16, True, 0, **options)
    geometry = {"flips": regions["flip"], "vertical_flips": regions["vertical_flip"]}
    masks = read_batch(paths, crop_size=64, output="segmentation", boxes=regions["box"], **geometry)
    values = masks["segmentation"][..., 0]
    assert all(0 < flips.sum() < 16 for flips in geometry.values())
    assert np.isin(values, mask).all()
    assert (np.abs(values - pixels[:, 0].numpy()) < 15).mean(axis=(1, 2)).min() > 0.9


def test_flips_are_off_unless_requested_where_they_change_the_class(images):
    dataset = dataclasses.replace(open_dataset(images), mirror_safe=False)

    def count_flips(augmentation):
        options = {"augmentation": augmentation, "with_regions": True}
        ((_, _, regions),) = ImageLoader(dataset, "all", train=True, seed=0, **SMALL | options)
        return regions["flip"].sum()

    assert count_flips(Augmentation(min_area=0.08)) == 0
    assert count_flips(Augmentation(min_area=0.08, flip=True)) > 0


def test_sibling_split_directories_number_their_classes_alike(images):
    shutil.copytree(images / "class07", images.parent / "val/class07")
    assert read_pass(ImageLoader(images.parent / "val", **SMALL))[1] == [7]


def test_a_map_style_data_set_gives_the_examples_that_a_data_loader_would(images):
    paths = sorted(images.glob("*/*"))

    class FirstThree(torch.utils.data.Dataset):
        def target_transform(self, target):
            return target + 1

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return paths[index], self.target_transform(index)

    class Relabelled(Subset):
        def __getitem__(self, index):
            return paths[self.indices[index]], -1

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert read_pass(ImageLoader(FirstThree(), **SMALL))[1] == [1, 2, 3]
    assert read_pass(ImageLoader(Relabelled(FirstThree(), [0, 2]), **SMALL))[1] == [-1, -1]
