import io
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from scipy.io import savemat

from devices.agent.images import decode_image
from exporters.datasets import load_dataset, split_holdout, walk_images
from exporters.errors import ModelError
from tests.image_fixtures import create_noise_image, encode_image, write_files

PIXELS = np.stack([create_noise_image(seed).transpose(2, 0, 1) for seed in range(3)])
ROWS = PIXELS.reshape(3, -1)
FINE_LABEL_NAMES = [f"class{index}" for index in range(100)]
HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n"


def create_python2_batch(labels):
    """Return a batch in the original Python 2 pickle format, with pixels and keys as byte strings."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x03M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", ROWS.size)
        + ROWS.tobytes()
        + b"tbU\x06labels]("
        + b"".join(b"K" + bytes([label]) for label in labels)
        + b"eu."
    )


def create_binary_batch(*labels):
    return np.column_stack([*labels, ROWS]).astype(np.uint8).tobytes()


def create_matlab_file(labels):
    file = io.BytesIO()
    savemat(
        file, {"X": np.stack([create_noise_image(seed) for seed in range(3)], axis=3), "y": np.uint8(labels)[:, None]}
    )
    return file.getvalue()


def create_cifar100_files(protocol):
    batch = pickle.dumps({"data": ROWS, "fine_labels": [99, 0, 3], "coarse_labels": [1, 1, 1]}, protocol)
    return {"train": batch, "test": batch, "meta": pickle.dumps({"fine_label_names": FINE_LABEL_NAMES}, protocol)}


def test_python2_fixture_unpickles_to_expected_array():
    assert np.array_equal(pickle.loads(create_python2_batch([9, 0, 3]), encoding="bytes")[b"data"], ROWS)


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("CIFAR-10", dict.fromkeys(("data_batch_1", "test_batch"), create_python2_batch([9, 0, 3]))),
        ("CIFAR-10", dict.fromkeys(("data_batch_1.bin", "test_batch.bin"), create_binary_batch([9, 0, 3]))),
        *(("CIFAR-100", create_cifar100_files(protocol)) for protocol in (2, 4, 5)),
        (
            "CIFAR-100",
            dict.fromkeys(("train.bin", "test.bin"), create_binary_batch([1, 1, 1], [99, 0, 3]))
            | {"fine_label_names.txt": "\r\n".join([*FINE_LABEL_NAMES, ""]).encode("utf-8-sig")},
        ),
        ("SVHN", dict.fromkeys(("train_32x32.mat", "test_32x32.mat"), create_matlab_file([9, 10, 3]))),
    ],
)
def test_packed_dataset_loads_from_archive_or_directory(tmp_path, kind, files):
    names = {"CIFAR-10": ["truck", "airplane", "cat"], "CIFAR-100": ["class99", "class0", "class3"], "SVHN": [*"903"]}
    directory = write_files(tmp_path / "set", files)
    for path in (directory, shutil.make_archive(tmp_path / "set", "gztar", tmp_path, "set"), tmp_path):
        dataset = load_dataset(path, decode_image)
        assert dataset.kind == kind
        for split in (dataset.train, dataset.test):
            assert np.array_equal(split.images, PIXELS)
            assert [dataset.classes[label] for label in split.labels] == names[kind]
    _, label, data = next(walk_images(directory, "test"))
    assert label == names[kind][0] and np.array_equal(decode_image(data), PIXELS[0])


def test_pickle_cannot_execute_code(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ModelError, match=r"test_batch.*references \w+\.mkdir"):
        load_dataset(write_files(tmp_path, {"test_batch": pickle.dumps({"data": PicklePayload()})}), decode_image)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test_batch.bin": create_binary_batch([1, 2, 3])[:-1]}, "middle of an image"),
        ({"test_batch.bin": create_binary_batch([1, 2, 10])}, "label is outside"),
        ({"test_batch": create_python2_batch([1, 2])}, "3 images and 2 labels"),
        ({"test_batch": pickle.dumps({"data": ROWS.astype(object), "labels": [1, 2, 3]})}, "not uint8"),
        ({"test_32x32.mat": b"<html>"}, "test_32x32.mat.*not a valid SVHN file"),
        ({"train": create_cifar100_files(4)["train"]}, "'meta' is missing"),
        (
            {"a/test_batch.bin": create_binary_batch([1, 2, 3]), "b/test_32x32.mat": create_matlab_file([1, 2, 3])},
            "different data sets",
        ),
    ],
)
def test_corrupt_or_mixed_download_is_rejected(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        load_dataset(write_files(tmp_path, files), decode_image)


@pytest.fixture
def gtsrb_directory(tmp_path):
    files = {}
    for label in (0, 42):
        names = [f"{track:05d}_{frame:05d}.ppm" for track in range(3) for frame in range(4)]
        directory = f"GTSRB/Final_Training/Images/{label:05d}"
        files |= {f"{directory}/{name}": encode_image(create_noise_image(label, 29, 35), "PPM") for name in names}
        table = HEADER + "".join(f"{name};35;29;5;5;30;24;{label}\n" for name in names)
        files[f"{directory}/GT-{label:05d}.csv"] = table.encode()
    files |= {
        f"GTSRB/Final_Test/Images/0000{index}.ppm": encode_image(create_noise_image(index), "PPM") for index in range(2)
    }
    files["GTSRB/Final_Test/Images/GT-final_test.test.csv"] = b"Filename;Width\n00000.ppm;32\n"
    table = HEADER + "00001.ppm;32;32;5;5;27;27;0\n\n00000.ppm;32;32;5;5;27;27;42\n"
    return write_files(
        tmp_path / "signs", files | {"GT-final_test.csv": table.replace("\n", "\r\n").encode("utf-8-sig")}
    )


def test_gtsrb_loads_from_directory_or_three_archives(gtsrb_directory, tmp_path):
    for index, relative_path in enumerate(("GTSRB/Final_Training", "GTSRB/Final_Test", "GT-final_test.csv")):
        shutil.make_archive(tmp_path / f"downloads/{index}", "zip", gtsrb_directory, relative_path)
    dataset = load_dataset(gtsrb_directory, decode_image)
    assert (dataset.kind, dataset.classes, dataset.notes) == ("GTSRB", ("00000", "00042"), ())
    assert dataset.train.labels.tolist() == [0] * 12 + [1] * 12
    assert dataset.test.labels.tolist() == [1, 0] and np.array_equal(dataset.test.images, PIXELS[:2])
    assert load_dataset(tmp_path / "downloads", decode_image).key == dataset.key


def test_gtsrb_test_directory_loads_without_training_split(gtsrb_directory):
    directory = gtsrb_directory / "GTSRB/Final_Test/Images"
    (gtsrb_directory / "GT-final_test.csv").rename(directory / "GT-final_test.csv")
    assert load_dataset(directory, decode_image).test.labels.tolist() == [1, 0]


def test_gtsrb_track_frames_are_held_out_together(gtsrb_directory):
    dataset = load_dataset(gtsrb_directory, decode_image)
    training_tracks, held_out_tracks = (
        {dataset.train.names[row][:-10] for row in rows} for rows in split_holdout(dataset, dataset.train, 0)
    )
    assert (len(training_tracks), len(held_out_tracks)) == (4, 2) and not training_tracks & held_out_tracks


def test_missing_or_invalid_gtsrb_labels_are_reported(gtsrb_directory):
    table = gtsrb_directory / "GT-final_test.csv"
    for text, message in (
        (HEADER + "00007.ppm;;;;;;;1\n", r"line 2: image 00007\.ppm does not exist"),
        (HEADER + "00000.ppm;;;;;;;stop\n", "line 2: ClassId is 'stop'"),
        (HEADER.replace(";", "|"), "separated by commas, semicolons or tabs"),
    ):
        table.write_text(text)
        with pytest.raises(ModelError, match=message):
            load_dataset(gtsrb_directory, decode_image)
    table.unlink()
    dataset = load_dataset(gtsrb_directory, decode_image)
    assert dataset.test is None and "GT-final_test.csv" in dataset.notes[0]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_kaggle_gtsrb_has_test_labels_and_whole_tracks(tmp_path, delimiter):
    names = [f"Train/7/00007_{track:05d}_{frame:05d}.png" for track in range(3) for frame in range(4)]
    files = dict.fromkeys([*names, "Test/00000.png", "Meta/7.png"], encode_image(create_noise_image(0), "PNG"))
    table = "Width,ClassId,Path\n32,7,Test/00000.png\n".replace(",", delimiter)
    dataset = load_dataset(write_files(tmp_path / "signs", files | {"Test.csv": table.encode()}), decode_image)
    assert (dataset.kind, dataset.classes, dataset.notes, len(dataset.test)) == ("GTSRB", ("00007",), (), 1)
    _, held_out_rows = split_holdout(dataset, dataset.train, 0)
    assert len(held_out_rows) == 4 and len({dataset.train.names[row][:-10] for row in held_out_rows}) == 1
