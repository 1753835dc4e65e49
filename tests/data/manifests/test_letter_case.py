"""File names in another letter case are read as the usual ones are."""

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.manifests.splits import find_splits
from tests.data import layouts


def test_a_folder_of_shards_with_a_capital_suffix_is_one_set(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    layouts.wenet_shards(folder, clips := layouts.clips(tmp_path))
    shards = sorted(folder.rglob("*.tar"))
    (capitals := tmp_path / "capitals").mkdir()
    for number, shard in enumerate(shards):
        shard.rename(capitals / f"shard-{number:03}.TAR")
    assert len(shards) > 1 and len(read_manifest(capitals)) == len(clips)


def test_a_folders_own_manifest_hides_its_split_folders_in_any_case(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.wav").touch()
    (tmp_path / "Metadata.csv").write_text("file_name,text\ntrain/a.wav,a\n")
    with_capital = find_splits(tmp_path, ManifestOptions())
    (tmp_path / "Metadata.csv").rename(tmp_path / "metadata.csv")
    assert with_capital == find_splits(tmp_path, ManifestOptions())
