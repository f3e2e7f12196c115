import pytest

from featcache import FeatcacheError
from featcache.data.readers.reading import read_table
from featcache.data.tables import locating


@pytest.fixture
def locate(tree, write, tmp_path):
    """The files that the cells of a table lead to, below the test's folder."""

    def locate(cells, files, table="table.csv", **options):
        tree(*files)
        read = read_table(write(table, "image,label\n" + "".join(f"{cell},x\n" for cell in cells)), **options)
        assert read.frame["image"].tolist() == cells
        return [(read.root / file).relative_to(tmp_path).as_posix() for file in read.files]

    return locate


@pytest.mark.parametrize(
    ("cells", "files", "others"),
    [
        (["ISIC_1", "ISIC_2"], ["part_1/ISIC_1.jpg", "part_2/ISIC_2.PNG"], ["masks/ISIC_1.png"]),
        (["139", "0285"], ["pics/000139.jpg", "pics/0285.jpg"], ["pics/285.jpg"]),
        (["a.jpg", "b.jpg"], ["cat/a.jpg", "dog/b.jpg"], ["cat/a.png"]),
        (["v1/train/p1/x.jpg", "v1/train/p2/x.jpg"], ["train/p1/x.jpg", "train/p2/x.jpg"], []),
        (["C:\\Data\\p1\\x.jpg", "C:\\Data\\p2\\x.jpg"], ["scans/p1/x.jpg", "scans/p2/x.jpg"], []),
        (["/home/ann/a.jpg", "s3://bucket/b.jpg"], ["a.jpg", "b.jpg"], []),
        (["/data/upload/3/0a1b2c3d-a.jpg"], ["photos/a.jpg"], []),
        (["/data/local-files/?d=set/a%20b.jpg"], ["set/a b.jpg"], []),
    ],
)
def test_a_file_is_found_by_the_end_of_its_path(locate, cells, files, others):
    assert locate(cells, files + others) == files


@pytest.mark.parametrize(
    ("cells", "files"),
    [
        (["a.jpg", "b.jpg"], ["a.jpg", "other/b.jpg"]),
        (["old/cat/1.jpg", "old/dog/2.jpg"], ["fox/1.jpg", "fox/2.jpg"]),
        (["old/train/1.jpg"], ["test/1.jpg"]),
    ],
)
def test_a_missing_file_is_not_replaced_by_a_namesake(locate, cells, files):
    assert locate(cells, files) == cells


def test_two_files_that_fit_need_a_root(locate, tmp_path):
    files = ["jpg/1.jpg", "tif/1.tif"]
    with pytest.raises(FeatcacheError, match=r"row 2.*'jpg/1\.jpg' and 'tif/1\.tif'.*--root"):
        locate(["1"], files)
    assert locate(["1"], files, root=tmp_path / "tif") == ["tif/1.tif"]
    assert locate(["1"], files, need_images=False) == ["1"]


def test_two_paths_never_share_a_file(locate):
    with pytest.raises(FeatcacheError, match=r"but so does '/old/dog/1\.jpg'"):
        locate(["/old/cat/1.jpg", "/old/dog/1.jpg"], ["1.jpg"])


def test_the_tables_name_and_place_help(locate):
    assert locate(["1"], ["train/1.jpg", "test/1.jpg"], "annotations/train.csv") == ["train/1.jpg"]


def test_masks_beside_a_table_are_not_its_images(locate):
    assert locate(["a"], ["images/a.jpg", "annotations/trimaps/a.png"], "annotations/list.csv") == ["images/a.jpg"]


def test_a_large_folder_is_searched_only_as_the_root(locate, monkeypatch, tmp_path):
    monkeypatch.setattr(locating, "SEARCHED", 0)
    files = [f"pics/{n}.jpg" for n in range(30)]
    assert (locate(["1"], files), locate(["1"], files, root=tmp_path)) == (["1"], ["pics/1.jpg"])
