import os
import shutil

import numpy as np
import pytest

from devices.agent.images import decode_image
from exporters.datasets import load_dataset, split_holdout, walk_images
from exporters.datasets.packed import CIFAR10_CLASSES
from exporters.errors import ModelError
from tests.image_fixtures import create_noise_image, encode_image, write_files


def write_images(root, *names):
    return write_files(root / "data", {name: encode_image(create_noise_image(seed)) for seed, name in enumerate(names)})


def get_labels_by_split(dataset):
    splits = filter(None, (dataset.train, dataset.validation, dataset.test))
    return {split.name: [dataset.classes[label] for label in split.labels] for split in splits}


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_archive_loads_same_data_as_directory(tmp_path, archive_format):
    directory = write_images(tmp_path, "train/cat/1.png", "train/dog/1.PNG", "test/dog/1.png")
    write_files(
        directory, {"train/.DS_Store": b"x", "train/cat/._1.png": b"x", "__MACOSX/a/1.png": b"x", "test/a.txt": b"x"}
    )
    archive = shutil.make_archive(tmp_path / "downloads/set", archive_format, tmp_path, "data")
    from_directory, from_archive = load_dataset(directory, decode_image), load_dataset(archive, decode_image)
    assert get_labels_by_split(from_archive) == {"train": ["cat", "dog"], "test": ["dog"]}
    assert np.array_equal(from_archive.test.images[0], create_noise_image(2).transpose(2, 0, 1))
    assert from_directory.key == from_archive.key == load_dataset(tmp_path / "downloads", decode_image).key
    assert from_archive.evaluation is from_archive.test and from_archive.notes == ()
    assert list(walk_images(archive, "evaluation")) == [
        ("data/test/dog/1.png", "dog", encode_image(create_noise_image(2)))
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.png", "b/1.png"], {"train": ["a", "b"]}),
        (["bus/1.png", "train/1.png"], {"train": ["bus", "train"]}),
        (["a/monday/1.png", "a/2.png", "b/x/1.png"], {"train": ["a", "a", "b"]}),
        (["A/1.png", "a_/1.png"], {"train": ["A", "a_"]}),
        (["Train/Cat/1.png", "Train/train/1.png", "val/cat/1.png"], {"train": ["Cat", "train"], "validation": ["Cat"]}),
        (["seg_train/seg_train/a/1.png", "seg_test/seg_test/a/1.png"], {"train": ["a"], "test": ["a"]}),
    ],
)
def test_splits_and_classes_are_derived_from_directories(tmp_path, names, expected):
    assert get_labels_by_split(load_dataset(write_images(tmp_path, *names), decode_image)) == expected


def test_unlabelled_images_are_skipped_with_note_but_still_listed(tmp_path):
    directory = write_images(tmp_path, "cover.png", "set/train/a/1.png", "set/train/b/1.png", "set/test/1.png")
    dataset = load_dataset(directory, decode_image)
    assert get_labels_by_split(dataset) == {"train": ["a", "b"]}
    assert "cover.png, set/test/1.png" in dataset.notes[0]
    assert [label for _, label, _ in walk_images(directory)] == [None, None, "a", "b"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "does not exist"),
        (["notes.txt"], "contains no images"),
        (["1.png"], "no labels"),
        (["train/1.png", "test/1.png"], "no labels"),
        (["train/a/1.png", "holdout/a/1.png"], "classes or splits"),
        (["train/a/1.png", "test1/a/1.png", "test2/a/1.png"], "multiple directories match the test split"),
    ],
)
def test_invalid_or_ambiguous_layout_is_rejected(tmp_path, names, message):
    with pytest.raises(ModelError, match=message):
        load_dataset(write_images(tmp_path, *names), decode_image)


def test_corrupt_image_or_archive_error_names_file(tmp_path):
    directory = write_images(tmp_path, "a/1.png", "b/1.png")
    for archive_format in ("zip", "gztar"):
        archive = shutil.make_archive(tmp_path / "cut", archive_format, directory)
        os.truncate(archive, 4000)
        with pytest.raises(ModelError, match=r"cannot read .*cut\."):
            load_dataset(archive, decode_image)
    with pytest.raises(ModelError, match=r"b/2\.jpg.*damaged"):
        load_dataset(write_files(directory, {"b/2.jpg": b"oops"}), decode_image)


def test_labels_map_to_model_classes_by_name(tmp_path):
    dataset = load_dataset(write_images(tmp_path, "Dog/1.png", "e\u0301meu/1.png"), decode_image)
    assert dataset.map_labels(dataset.evaluation, ["émeu", "cat", "dog"]).tolist() == [2, 0]
    with pytest.raises(ModelError, match=r"no class 'Dog'.*'dogs'"):
        dataset.map_labels(dataset.evaluation, ["émeu", "dogs"])


def test_images_are_decoded_again_only_after_change(tmp_path):
    directory, calls = write_images(tmp_path, "a/1.png", "b/1.png"), []

    def record_and_decode(data, size):
        calls.append(size)
        return decode_image(data, size)

    first = load_dataset(directory, record_and_decode)
    assert load_dataset(directory, record_and_decode) == first and len(calls) == 2
    os.truncate(first.train.images_file, 200)
    assert np.array_equal(
        load_dataset(directory, record_and_decode).train.images[1], create_noise_image(1).transpose(2, 0, 1)
    )
    write_files(directory, {"b/1.png": encode_image(create_noise_image(7))})
    changed = load_dataset(directory, record_and_decode)
    assert changed.key != first.key and np.array_equal(
        changed.train.images[1], create_noise_image(7).transpose(2, 0, 1)
    )
    assert not first.train.images_file.exists()
    assert load_dataset(directory, record_and_decode, size=(8, 16)).train.images.shape == (2, 3, 8, 16)


def test_directory_symlinks_are_followed_without_cycles(tmp_path):
    directory = write_images(tmp_path, "a/1.png")
    (directory / "b").symlink_to(write_files(tmp_path / "elsewhere", {"1.png": encode_image(create_noise_image(1))}))
    (directory / "a/up").symlink_to(directory)
    assert get_labels_by_split(load_dataset(directory, decode_image)) == {"train": ["a", "b"]}


def test_cifar10_is_identified_by_class_names(tmp_path):
    assert (
        load_dataset(write_images(tmp_path, *(f"{name}/1.png" for name in CIFAR10_CLASSES)), decode_image).kind
        == "CIFAR-10"
    )


def test_holdout_takes_seeded_tenth_of_each_class(tmp_path):
    counts = {"a": 40, "b": 2, "c": 1}
    dataset = load_dataset(
        write_images(tmp_path, *(f"{name}/{index}.png" for name in counts for index in range(counts[name]))),
        decode_image,
    )
    training_rows, held_out_rows = split_holdout(dataset, dataset.train, 0)
    assert sorted([*training_rows, *held_out_rows]) == list(range(43))
    assert dataset.train.labels[held_out_rows].tolist() == [0, 0, 0, 0, 1]
    assert split_holdout(dataset, dataset.train, 0)[1].tolist() == held_out_rows.tolist()
    assert split_holdout(dataset, dataset.train, 1)[1].tolist() != held_out_rows.tolist()
