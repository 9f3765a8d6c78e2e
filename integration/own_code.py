"""Loaders with their own __iter__ or state_dict, from real libraries."""

import torch
from torch.utils.data import DataLoader

from fixtures.basic import Vectors
from fixtures.lifetime import Scheduled
from fixtures.scratch import scratch_file
from integration import targets


def timm_multi_epochs(stale=False):
    from timm.data.loader import MultiEpochsDataLoader

    return MultiEpochsDataLoader(Scheduled() if stale else Vectors(64), 4, num_workers=2)


def timm_prefetch():
    return targets.timm_loader()


def accelerate_shard(stateful=False, stale=False):
    from accelerate import Accelerator, DataLoaderConfiguration

    settings = DataLoaderConfiguration(use_stateful_dataloader=stateful, use_seedable_sampler=True)
    data = Scheduled() if stale else Vectors(64)
    loader = DataLoader(data, 4, shuffle=True, num_workers=2, persistent_workers=stale)
    return Accelerator(cpu=True, dataloader_config=settings).prepare(loader)


def stateful(dataset=None, workers=2, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = Vectors(96) if dataset is None else dataset
    return StatefulDataLoader(dataset, 8, num_workers=workers, **settings)


def hugging_face_stream(shuffled=False, shards=4, loader=stateful):
    import datasets

    rows = datasets.Dataset.from_dict({"id": list(range(96))}).to_iterable_dataset(
        num_shards=shards
    )
    return loader(rows.shuffle(seed=0, buffer_size=10) if shuffled else rows)


def hugging_face_in_a_stock_loader():
    return hugging_face_stream(loader=lambda rows: DataLoader(rows, 8, num_workers=2))


def webdataset_in_a_stateful_loader():
    """torchdata reads past what was delivered, and miscounts that at a second resume."""
    import webdataset

    folder = scratch_file("shards").parent
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in range(shard * 24, shard * 24 + 24):
                writer.write({"__key__": f"{number:03}", "cls": number})
    shards = webdataset.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=False)
    return stateful(shards.decode().to_tuple("cls"))


def web_loader():
    import webdataset

    shards = targets.webdataset_loader().dataset
    return webdataset.WebLoader(shards, batch_size=4, num_workers=2).with_length(8, silent=True)


def graphs():
    from torch_geometric.data import Data

    edges = torch.tensor([[0, 1], [1, 0]])
    return [Data(torch.full((2 + at % 3, 4), float(at)), edges, y=at % 2) for at in range(32)]


def pyg_loader():
    from torch_geometric.loader import DataLoader

    return DataLoader(graphs(), 4, shuffle=True, num_workers=2)


def pyg_prefetch():
    from torch_geometric.loader import PrefetchLoader

    return PrefetchLoader(pyg_loader(), torch.device("cpu"))


def pyg_random_nodes():
    from torch_geometric.data import Data
    from torch_geometric.loader import RandomNodeLoader

    edges = torch.stack([torch.arange(63), torch.arange(1, 64)])
    return RandomNodeLoader(Data(torch.rand(64, 4), edges), num_parts=8, num_workers=2)


def monai_loader(name):
    from monai import data, transforms

    volumes = [{"image": torch.full((1, 8, 8), float(at))} for at in range(32)]
    steps = transforms.Compose([transforms.RandGaussianNoised("image", prob=1.0)])
    return getattr(data, name)(data.Dataset(volumes, steps), batch_size=4, num_workers=2)


def timm_with_broken_images():
    root = targets.write_photos(scratch_file("images"))
    from timm.data import create_dataset, create_transform

    for name in ("class0/2.png", "class1/7.png"):
        (root / name).unlink()
        (root / name).symlink_to("nowhere")
    return create_dataset("", root=str(root), transform=create_transform(32))
