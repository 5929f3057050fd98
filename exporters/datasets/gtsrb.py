"""Read GTSRB's labels from the CSV files of its original distribution, or of the copy on Kaggle."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from exporters.datasets.files import DatasetFile
from exporters.datasets.layout import LabelledFile, parse_split_name
from exporters.errors import ModelError

CLASS_COUNT = 43
_DELIMITERS = ";,\t"
_KAGGLE_FRAME_PATTERN = re.compile(r"(000[0-4][0-9])_[0-9]{5}_[0-9]{5}")  # CLASS_TRACK_FRAME


def is_label_table(name: PurePosixPath) -> bool:
    """Return True if `name` is a label table. GT-final_test.test.csv has no labels, so it is excluded."""
    return re.fullmatch(r"gt-[^.]+\.csv", name.name.lower()) is not None


def is_kaggle_table(name: PurePosixPath) -> bool:
    return name.name.lower() in ("train.csv", "test.csv")


def has_kaggle_layout(images: list[DatasetFile]) -> bool:
    """Return True if most images that are in numbered directories are named as Kaggle's training frames."""
    numbered_images = [image for image in images if image.name.parent.name.isdecimal()]
    return 2 * sum(_parse_frame_label(image.name) is not None for image in numbered_images) > len(numbered_images)


def label_kaggle_images(images: list[DatasetFile], tables: list[DatasetFile]) -> list[LabelledFile]:
    """Label the images that `tables` list, and the others by their numbered directory. Meta/ has only pictograms."""
    # Kaggle's archive has each directory twice, as Train and train.
    images_by_path = {str(image.name).lower(): image for image in reversed(images)}
    images = [
        image
        for image in images
        if images_by_path[str(image.name).lower()] is image and image.name.parent.name.lower() != "meta"
    ]
    labelled_images = []
    for image in label_images(images, tables, "Path"):
        directory_name = image.file.name.parent.name
        if image.label is None and directory_name.isdecimal():
            image = LabelledFile(image.file, image.split or "train", f"{int(directory_name):05d}")
        labelled_images.append(image)
    return labelled_images


def _parse_frame_label(name: PurePosixPath) -> str | None:
    match = _KAGGLE_FRAME_PATTERN.fullmatch(name.stem)
    return match[1] if match and int(match[1]) == int(name.parent.name) else None


def get_track_id(name: str) -> str:
    """Return the track ID in `name`. A track is 30 video frames of one physical sign, named TRACK_FRAME.ppm."""
    return name.rpartition("_")[0] or name


def label_images(
    images: list[DatasetFile], tables: list[DatasetFile], path_column: str = "Filename"
) -> list[LabelledFile]:
    """Label the `images` that `tables` list. Class names equal the directory names, 00000 to 00042."""
    splits = {directory: _find_split(directory) for directory in {image.name.parent for image in images}}
    images_by_path = {str(image.name).lower(): image for image in images}
    # The test labels are a separate download, so their table may be in any directory.
    test_images = {image.name.name.lower(): image for image in images if splits[image.name.parent] == "test"}
    assignments: dict[PurePosixPath, tuple[str, str]] = {}
    for table in tables:
        split = parse_split_name(table.name.stem) or _find_split(table.name.parent) or "train"
        for line_number, name, label in _read_rows(table, path_column):
            image = images_by_path.get(str(table.name.parent / name).lower())
            if image is None and split == "test":
                image = test_images.get(name.lower())
            if image is None:
                raise ModelError(
                    f"{table}, line {line_number}: image {name} does not exist; restore it or remove the line"
                )
            if assignments.setdefault(image.name, (split, label)) != (split, label):
                raise ModelError(f"{table}, line {line_number}: {name} has conflicting labels; remove one of the rows")
    return [LabelledFile(image, *assignments.get(image.name, (splits[image.name.parent], None))) for image in images]


def _find_split(directory: PurePosixPath) -> str | None:
    return next(filter(None, map(parse_split_name, reversed(directory.parts))), None)


def _read_rows(table: DatasetFile, path_column: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, file name and class name of every data row in `table`."""
    for delimiter in _DELIMITERS:
        rows = _split_rows(table, delimiter)
        header_index = next((index for index, (_, cells) in enumerate(rows) if _is_header(cells, path_column)), None)
        if header_index is not None:
            break
    else:
        raise ModelError(
            f"{table}: no row names the columns {path_column} and ClassId once each, separated by commas, semicolons "
            "or tabs; use the original GTSRB file"
        )
    header = [cell.lower() for cell in rows[header_index][1]]
    for line_number, cells in rows[header_index + 1 :]:
        row = dict(zip(header, cells, strict=False))
        label = row.get("classid", "").removesuffix(".0")  # as pandas writes a column that had empty cells
        if not re.fullmatch("[0-9]{1,5}", label) or int(label) >= CLASS_COUNT:
            raise ModelError(
                f"{table}, line {line_number}: ClassId is {label!r}; expected an integer from 0 to {CLASS_COUNT - 1}"
            )
        yield line_number, row.get(path_column.lower(), "").replace("\\", "/"), f"{int(label):05d}"


def _is_header(cells: list[str], path_column: str) -> bool:
    names = [cell.lower() for cell in cells]
    return names.count(path_column.lower()) == names.count("classid") == 1


def _split_rows(table: DatasetFile, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each row that is not blank."""
    try:
        text = table.read().decode("utf-8-sig")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ModelError(f"{table} is not a UTF-8 CSV file ({error}); save it as CSV in UTF-8") from error
