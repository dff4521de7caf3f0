"""The usual way to make the same views and losses: per-image transforms behind a DataLoader."""

import os

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or importing lightly calls its maker's server.

import kornia.augmentation as K
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss, SwaVLoss
from lightly.transforms import SimCLRTransform, SwaVTransform
from lightly.transforms.multi_view_transform import MultiViewTransform
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

from acclimate.models.networks.hardware import mixed_precision
from acclimate.training.methods.fixmatch import pseudo_label_loss

WEAK = [T.RandomHorizontalFlip(), T.RandomCrop(32, padding=4)]
weak = T.Compose([*WEAK, T.ToTensor()])
strong = T.Compose(
    [*WEAK, T.RandAugment(2), T.ToTensor(), T.RandomErasing(1, (0.02, 0.25), (1, 1), 0.5)]
)
simclr = SimCLRTransform(32, cj_strength=0.5, min_scale=0.3, gaussian_blur=0, normalize=None)
small_multi_crop = SwaVTransform(
    (32, 16), (2, 2), (0.3, 0.11), (1, 0.3), cj_strength=0.5, gaussian_blur=0, normalize=None
)
photo_multi_crop = SwaVTransform(cj_strength=0.5, normalize=None)

KORNIA = {
    "contrastive": torch.nn.Sequential(
        K.RandomResizedCrop((32, 32), (0.3, 1), cropping_mode="resample"),
        K.RandomHorizontalFlip(),
        K.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
        K.RandomGrayscale(p=0.2),
    ),
    "strong": torch.nn.Sequential(
        K.RandomHorizontalFlip(),
        K.RandomCrop((32, 32), padding=4, cropping_mode="resample"),
        K.auto.RandAugment(2, 15),
        K.RandomErasing((0.02, 0.25), (1, 1), 0.5, p=1),
    ),
}


class Transformed(Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(
            image if isinstance(image, Image.Image) else Image.open(image).convert("RGB")
        )


def endless(images, transform, batch_size, workers):
    data = Transformed(images, transform)
    sampler = RandomSampler(data, replacement=True, num_samples=10**7)
    return iter(DataLoader(data, batch_size, sampler=sampler, num_workers=workers))


def training_step(name, trainer, images, workers):
    """A function that takes one step of the trainer's own network and optimiser."""
    method, model, size = trainer.method, trainer.model, trainer.stage.batch

    def on_device(views):
        return torch.cat(views).to(model.device, non_blocking=True)

    if name == "fixmatch":
        # One loader serves both streams: each item brings its share of unlabelled views.
        ratio = trainer.stage.unlabelled_ratio
        transform = MultiViewTransform([strong] * (1 + ratio) + [weak] * ratio)
    else:
        transform = simclr if name == "simclr" else small_multi_crop
    batches, contrast, swap = (
        endless(images, transform, size, workers),
        NTXentLoss(0.2),
        SwaVLoss(0.1, 3, 0.03),
    )

    def loss_of(views):
        if name == "simclr":
            return contrast(*method.projector(model.embed(on_device(views))).chunk(2))
        if name == "swav":
            features = torch.cat(
                [model.embed(on_device(views[:2])), model.embed(on_device(views[2:]))]
            )
            scores = (
                F.normalize(method.projector(features)) @ F.normalize(method.prototypes).T
            ).chunk(4)
            return swap(scores[:2], scores[2:])
        logits = model(on_device(views[: 1 + ratio]))
        with torch.no_grad():
            guesses = model(on_device(views[1 + ratio :])).softmax(1)
        labels = torch.arange(size, device=model.device) % logits.shape[1]
        return (
            F.cross_entropy(logits[:size], labels)
            + pseudo_label_loss(guesses, logits[size:], 0.9)[0]
        )

    def step():
        with mixed_precision(model.device, trainer.recipe.bfloat16):
            loss = loss_of(next(batches))
        trainer.optimizer.zero_grad()
        loss.backward()
        trainer.optimizer.step()

    return step
