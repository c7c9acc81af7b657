import shutil

import pytest

import redeal
from tests.sources.corpus import save

NAMES = ["_other/1.png", "cat/2.JPG", "cat/_DSC3.jpg", "cat/more/4.webp", "dog/5.jpeg"]


@pytest.fixture
def root(tmp_path):
    for name in [*NAMES, "cat/Thumbs.db", "dog/.DS_Store", "__MACOSX/cat/._2.JPG", "README.md"]:
        save(tmp_path / name, name.encode())
    return tmp_path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pattern", ["", "*", "*/**"])
def test_the_first_folder_is_the_class(root, pattern):
    source = redeal.open(root / pattern)
    assert source.classes == ["_other", "cat", "dog"]
    assert source.labels.tolist() == [0, 1, 1, 1, 2]
    assert list(source) == [
        {"image": name.encode(), "label": label}
        for name, label in zip(NAMES, source.labels, strict=True)
    ]


def test_the_top_of_a_file_system_is_a_folder_too(root, tmp_path_factory):
    archive = shutil.make_archive(tmp_path_factory.mktemp("zip") / "all", "zip", root)
    assert redeal.open(f"zip://::{archive}").classes == ["_other", "cat", "dog"]


def test_listed_files_and_class_folders_are_labelled_by_their_folder(root):
    source = redeal.open([root / "dog", root / "cat/2.JPG"])
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [1, 0])


def test_an_image_beside_the_class_folders_is_named(root):
    save(root / "preview.png", b"1")
    with pytest.raises(redeal.SamplerError, match=r"preview\.png lies beside"):
        redeal.open(root)
    assert len(redeal.open(root / "*/**")) == 5


def test_relabelling_changes_the_source_id(root):
    before = redeal.open(root).source_id
    (root / "cat/more/4.webp").rename(root / "dog/4.webp")
    assert redeal.open(root).source_id != before


def test_a_block_is_the_files_that_start_in_one_mebibyte(tmp_path):
    for number in range(7):
        save(tmp_path / f"a/{number}.png", bytes(400_000))
    assert redeal.open(tmp_path).block_sizes.tolist() == [3, 3, 1]
    with pytest.raises(redeal.SamplerError, match=r"0\.png is longer than max_example_bytes"):
        redeal.open(tmp_path, max_example_bytes=399_999)
