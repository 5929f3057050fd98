import sqlite3
from contextlib import closing

import numpy as np
import pytest

from devices.agent.image_index import IndexedImage, IndexEntry, build_index, open_index
from tests.image_fixtures import create_noise_image, encode_image

MODEL_SHA256 = "a" * 64
CLASSES = ("cat", "dog", "émeu", "never predicted")
IMAGE_DATA = encode_image(create_noise_image(0, 2, 2))


def create_entries(features):
    return (
        IndexEntry(f"{index}.png", index % 3, feature, IMAGE_DATA, CLASSES[index % 2])
        for index, feature in enumerate(features)
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "what? #1 100%20 é.db"


def rank_by_cosine(features, query, predicted, top):
    features, query = features.astype(np.float64), query.astype(np.float64)
    cosines = (features * query).sum(1) / (np.linalg.norm(features, axis=1) * np.linalg.norm(query))
    rows = [row for row in np.argsort(-cosines, kind="stable") if predicted in (None, row % 3)][:top]
    return [row + 1 for row in rows], cosines[rows]


@pytest.mark.parametrize(("feature_size", "noise_std"), [(64, 1.0), (196, 1.0), (64, 1e-4)])
def test_ranking_matches_float64_reference_beyond_float32_precision(path, feature_size, noise_std):
    rng = np.random.default_rng(0)
    features = (rng.random(feature_size) + noise_std * rng.normal(size=(1000, feature_size))).astype(np.float32)
    assert build_index(path, create_entries(features), MODEL_SHA256, CLASSES) == 1000
    with open_index(path, MODEL_SHA256) as index:
        for row in range(0, 1000, 50):
            for predicted in (None, row % 3):
                matches = index.search_images(features[row], predicted)
                ids, cosines = rank_by_cosine(features, features[row], predicted, 5)
                assert [match.id for match in matches] == ids
                assert [match.similarity for match in matches] == pytest.approx(cosines, abs=1e-12)
                assert (matches[0].id, matches[0].similarity) == (row + 1, pytest.approx(1, abs=1e-12))


def test_ties_are_ordered_by_id_and_zero_vector_has_zero_similarity(path):
    repeated_feature = np.random.default_rng(0).random(67, np.float32)
    build_index(
        path, create_entries([np.zeros(67), -repeated_feature, *[repeated_feature] * 101]), MODEL_SHA256, CLASSES
    )
    with open_index(path, MODEL_SHA256) as index:
        assert [match.id for match in index.search_images(repeated_feature)] == [3, 4, 5, 6, 7]
        assert [
            (match.id, round(match.similarity, 9)) for match in index.search_images(repeated_feature, top=500)[-2:]
        ] == [
            (1, 0),
            (2, -1),
        ]
        assert [(match.id, match.similarity) for match in index.search_images(np.zeros(67), 1, top=2)] == [
            (2, 0),
            (5, 0),
        ]
        assert index.search_images(repeated_feature, predicted_class=3) == []


def test_fetch_returns_stored_images_and_leaves_file_unchanged(path):
    build_index(path, create_entries(np.eye(6)), MODEL_SHA256, CLASSES)
    original_data = path.read_bytes()
    with open_index(path, MODEL_SHA256) as index:
        assert (len(index), index.classes) == (6, CLASSES)
        assert index.fetch_images([6, 1]) == [
            IndexedImage(6, "5.png", 2, "dog", IMAGE_DATA),
            IndexedImage(1, "0.png", 0, "cat", IMAGE_DATA),
        ]
        with pytest.raises(ValueError, match="5 elements"):
            index.search_images(np.ones(5))
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == original_data


def test_index_of_100_incompressible_images_is_under_480_kb(path):
    build_index(
        path,
        (IndexEntry(f"{index}.png", 0, np.ones(196), encode_image(create_noise_image(index))) for index in range(100)),
        MODEL_SHA256,
        CLASSES,
    )
    assert path.stat().st_size < 480_000


def test_other_model_newer_version_and_invalid_files_are_rejected(path):
    with pytest.raises(ValueError, match="there is no index"):
        open_index(path, MODEL_SHA256)
    build_index(path, create_entries(np.ones((200, 64))), MODEL_SHA256, CLASSES)
    original_data = path.read_bytes()
    with pytest.raises(ValueError, match="another model"):
        open_index(path, "b" * 64)
    for pragma, message in (("user_version = 2", "version 2"), ("application_id = 0", "not a usable")):
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA {pragma}")
        with pytest.raises(ValueError, match=message):
            open_index(path, MODEL_SHA256)
    for data in (b"", IMAGE_DATA * 9, original_data[: len(original_data) // 2]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="not a usable image index"):
            open_index(path, MODEL_SHA256)


@pytest.mark.parametrize(
    ("features", "cause"), [([], "no images"), ([[1], [np.nan]], r"1\.png.*NaN"), ([[1], [1, 2]], "2 elements")]
)
def test_failed_build_preserves_existing_index(path, features, cause):
    build_index(path, create_entries(np.eye(2)), MODEL_SHA256, CLASSES)
    original_data = path.read_bytes()
    with pytest.raises(ValueError, match="already exists"):
        build_index(path, create_entries(np.eye(3)), MODEL_SHA256, CLASSES)
    with pytest.raises(ValueError, match=cause):
        build_index(path, create_entries(features), MODEL_SHA256, CLASSES, replace=True)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == original_data


def test_stored_schema_matches_version_1(path):
    """Existing index files have these names, so a change requires a new version and a migration."""
    build_index(path, create_entries(np.eye(2)), MODEL_SHA256, CLASSES)
    with closing(sqlite3.connect(path)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = {table: [row[1] for row in database.execute(f"PRAGMA table_info({table})")] for table in tables}
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        assert database.execute("PRAGMA application_id").fetchone() == (0x45426978,)
    assert columns == {
        "about": ["model_sha256", "model_source", "classes", "features"],
        "images": ["id", "name", "predicted", "label", "feature"],
        "pictures": ["id", "picture"],
    }
