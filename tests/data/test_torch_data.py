"""torch's data sets and loaders, and Hugging Face's splits, as inputs."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from network_samples import as_tensor
from samples import shape_images
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

from acclimate import AcclimateError
from acclimate.modalities.reading import read

IMAGES, LABELS = shape_images(12)
TENSORS = TensorDataset(as_tensor(IMAGES), torch.arange(12) % 3)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"text": f"This is the sentence number {n}.", "label": n % 2} for n in range(6))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (TENSORS, range(12)),
        (DataLoader(TENSORS, 5, shuffle=True, drop_last=True), range(12)),
        (DataLoader(TENSORS, sampler=SubsetRandomSampler([7, 2, 3])), [2, 3, 7]),
        (DataLoader(Subset(Subset(TENSORS, [9, 4, 5, 0]), [2, 0, 1]), shuffle=True), [5, 9, 4]),
    ],
)
def test_every_item_is_read_once_in_the_data_sets_order(given, kept):
    items = read(given, labelled=True)
    assert np.array_equal(np.stack(list(items.content)), IMAGES[list(kept)])
    assert list(items.labels) == [str(place % 3) for place in kept]
    assert read(given, labelled=False).labels is None


def test_an_image_folder_is_read_from_its_files_with_its_class_names(folders):
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    given = datasets.ImageFolder(folders[0], normalised)
    items, plain = read(given, labelled=True), read(folders[0], labelled=True)
    assert items.content == plain.content and list(items.labels) == list(plain.labels)
    assert given.transform is normalised


def test_records_are_read_as_a_table():
    items = read(Stream(), labelled=True, like="text")
    assert list(items.content.columns) == ["text"] and list(items.labels) == list("010101")


class Split:
    """What acclimate uses of Hugging Face's `Dataset`."""

    to_pandas = None

    def __init__(self, count):
        self.table = pa.table({"x": np.arange(count) / 2, "label": list("ab") * (count // 2)})

    def with_format(self, _):
        return self.table


def test_a_dataset_dict_gives_its_training_split_as_the_source_and_no_guess_as_the_target():
    splits = {"train": Split(8), "test": Split(4)}
    assert len(read(splits, labelled=True, is_source=True)) == 8
    assert len(read({"test": Split(4)}, labelled=False)) == 4
    with pytest.raises(AcclimateError, match="holds the splits 'test', 'train'"):
        read(splits, labelled=False)
