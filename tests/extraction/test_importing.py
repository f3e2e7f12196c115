import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from featcache import FeatcacheError, import_features, open_cache

TABLE = pd.DataFrame({"image": [f"{i}.jpg" for i in range(40)], "label": ["a", "b"] * 20})
VECTORS = np.random.default_rng(0).normal(size=(40, 6))


@pytest.mark.parametrize("saved", [VECTORS, np.asfortranarray(VECTORS), VECTORS.astype(">f4"), VECTORS.astype("f2")])
def test_arrays_come_back_in_the_tables_order(tmp_path, saved):
    np.save(tmp_path / "x.npy", saved)
    cache = import_features(TABLE, {"x": tmp_path / "x.npy"}, tmp_path / "cache")
    assert cache.features(dtype=None).dtype == np.float16
    assert_allclose(cache.features(), VECTORS, rtol=1e-3)
    assert_array_equal(cache.features("x", rows=[7, 3, 7]), cache.features()[[7, 3, 7]])
    assert cache.features(rows=[]).shape == (0, 6)


@pytest.mark.parametrize("column", [VECTORS[:, 0] * 1e5, VECTORS[:, 0] * 1e-9, VECTORS[:, 0] + 3000])
def test_a_column_that_float16_would_spoil_stays_float32(tmp_path, column):
    vectors = np.column_stack([VECTORS, column]).astype(np.float32)
    assert_array_equal(import_features(TABLE, {"x": vectors}, tmp_path).features(), vectors)


def test_rows_of_one_image_keep_their_own_vectors_and_share_a_split(tmp_path):
    table = TABLE.assign(image=[f"{i % 20}.jpg" for i in range(40)])
    cache = import_features(table, {"x": VECTORS}, tmp_path)
    assert_allclose(cache.features(), VECTORS, rtol=1e-3)
    assert (cache.table.groupby("image")["split"].nunique() == 1).all()

    assert import_features(table, {"y": -VECTORS}, tmp_path).backbones == ["x", "y"]
    with pytest.raises(FeatcacheError, match="no one vector"):  # in another order, `image` cannot tell them apart
        import_features(table[::-1], {"y": VECTORS}, tmp_path)


def test_importing_again_replaces_the_values(tmp_path):
    first = import_features(TABLE, {"x": VECTORS}, tmp_path)
    second = import_features(TABLE, {"x": VECTORS[::-1]}, tmp_path)
    assert_array_equal(second.features(), first.features()[::-1])
    assert second.fingerprint() != first.fingerprint()


@pytest.mark.parametrize(
    ("saved", "match"),
    [
        (VECTORS[1:], "39 rows and the table has 40"),
        (VECTORS[:, 0], "shape"),
        (np.where(np.arange(40)[:, None] == 9, np.nan, VECTORS), "row 9"),
        (VECTORS * 1e300, "infinite"),
        (VECTORS.astype(object), "not a whole .npy file"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_array_leaves_the_cache_as_it_was(tmp_path, saved, match):
    before = import_features(TABLE, {"x": VECTORS}, tmp_path / "cache").fingerprint()
    if saved is not None:
        np.save(tmp_path / "x.npy", saved)
    with pytest.raises(FeatcacheError, match=match):
        import_features(TABLE, {"x": tmp_path / "x.npy"}, tmp_path / "cache")
    assert open_cache(tmp_path / "cache").fingerprint() == before


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home").mkdir()
    np.save(tmp_path / "home/x.npy", VECTORS)
    assert import_features(TABLE, {"x": "~/x.npy"}, "~/birds").path == tmp_path / "home/birds"
    assert open_cache("~/birds").backbones == ["x"]


@pytest.mark.parametrize("form", ["<f2", ">f2", ">f4", "<f8", "fortran", "strided"])
def test_the_same_values_in_any_type_or_layout_are_the_same_rows(form, tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 700)).astype("f2").astype("f4")
    table = pd.DataFrame({"image": [f"{row}.jpg" for row in range(300)]})
    forms = {"fortran": np.asfortranarray(values.astype("f2")), "strided": values.astype("f2").repeat(2, 1)[:, ::2]}
    given = forms[form] if form in forms else values.astype(form)
    plain, other = (import_features(table, {"x": x}, tmp_path / name) for name, x in (("a", values), ("b", given)))
    assert other.fingerprint() == plain.fingerprint()
    assert (other.features() == values).all()
