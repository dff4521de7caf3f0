"""The networks that a user might bring: trained on a source, with timm or transformers alone."""

import copy
import json

import numpy as np
import pandas as pd
import torch
from draws import files_in
from PIL import Image
from torch.nn import functional

SIZE, BATCH = 64, 32
ARCHITECTURES = {
    "ResNet-18": ("resnet18.a1_in1k", {}, 1e-3),
    "ViT-tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": SIZE}, 2e-4),
}
"""A timm name, its arguments, and the learning rate."""
TEXT_ARCHITECTURE = "sentence-transformers/all-MiniLM-L6-v2"


def _train(module, logits, labels, epochs, learning_rate):
    """`logits` gives the module's output for the items at some positions."""
    learnt = [one for one in module.parameters() if one.requires_grad]
    optimiser = torch.optim.AdamW(learnt, learning_rate, fused=True)
    steps = epochs * (len(labels) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, steps, pct_start=0.15)
    module.train()
    for _ in range(steps):
        batch = torch.randperm(len(labels))[:BATCH]
        optimiser.zero_grad()
        functional.cross_entropy(logits(batch), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    module.eval()


def pictures(module, folder):
    """The folder's pictures as the network takes them, by timm's own preprocessing."""
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files_in(folder)])


def _shifted(images):
    padded = functional.pad(images, (6,) * 4, "reflect")
    corners = torch.randint(13, (len(images), 2))
    return torch.stack(
        [padded[i, :, y : y + SIZE, x : x + SIZE] for i, (y, x) in enumerate(corners)]
    )


def train_on_pictures(architecture, source, out):
    import timm

    torch.manual_seed(0)
    name, arguments, learning_rate = ARCHITECTURES[architecture]
    classes, labels = np.unique([one.parent.name for one in files_in(source)], return_inverse=True)
    module = timm.create_model(name, pretrained=True, num_classes=len(classes), **arguments)
    module.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "crop_pct": 1.0}
    module.to(memory_format=torch.channels_last)
    images = pictures(module, source)
    _train(module, lambda at: module(_shifted(images[at])), torch.tensor(labels), 12, learning_rate)
    module.to(memory_format=torch.contiguous_format)
    config = {"label_names": classes.tolist()}
    timm.models.save_for_hf(module, out, config, arguments, safe_serialization=True)


def with_fitted_head(source, out):
    """ResNet-18 at its own 224 px. Only the last layer learns, which is enough to time it with."""
    import timm

    torch.manual_seed(0)
    classes, labels = np.unique([one.parent.name for one in files_in(source)], return_inverse=True)
    module = timm.create_model(
        ARCHITECTURES["ResNet-18"][0], pretrained=True, num_classes=len(classes)
    )
    with torch.no_grad():
        parts = pictures(module.eval(), source).split(BATCH)
        features = torch.cat([module.forward_features(part).mean((2, 3)) for part in parts])
    _train(module.fc, lambda at: module.fc(features[at]), torch.tensor(labels), 50, 1e-2)
    timm.models.save_for_hf(module, out, {"label_names": classes.tolist()}, safe_serialization=True)


def train_on_texts(source, out):
    import transformers

    torch.manual_seed(0)
    table = pd.read_csv(source, dtype=str, keep_default_na=False)
    classes, labels = np.unique(table["label"], return_inverse=True)
    tokeniser = transformers.AutoTokenizer.from_pretrained(TEXT_ARCHITECTURE, model_max_length=64)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        TEXT_ARCHITECTURE, id2label=dict(enumerate(classes.tolist()))
    )
    module.get_input_embeddings().requires_grad_(False)

    def logits(at):
        texts = table["text"].iloc[at.tolist()].tolist()
        return module(**tokeniser(texts, padding=True, truncation=True, return_tensors="pt")).logits

    _train(module, logits, torch.tensor(labels), 4, 1e-4)
    module.save_pretrained(out)
    tokeniser.save_pretrained(out)


# The peers, which adapt such a network without the source.


def with_target_statistics(module, images):
    """Batch-norm adaptation (Li et al. 2017; Schneider et al. 2020)."""
    module = copy.deepcopy(module)
    torch.optim.swa_utils.update_bn(images[torch.randperm(len(images))].split(128), module)
    return module.eval()


def shot(module, images, epochs=5):
    """SHOT (Liang et al. 2020): information maximisation and labels by the nearest centroid.

    The head is frozen, and the optimiser and weights are the paper's.
    """
    torch.manual_seed(0)
    module = with_target_statistics(module, images).to(memory_format=torch.channels_last)
    module.get_classifier().requires_grad_(False)
    learnt = [one for one in module.parameters() if one.requires_grad]
    optimiser = torch.optim.SGD(learnt, 1e-3, momentum=0.9, weight_decay=1e-3, nesterov=True)
    for _ in range(epochs):
        with torch.no_grad():
            features = module.eval().forward_head(module.forward_features(images), pre_logits=True)
            weights = module.get_classifier()(features).softmax(1)
            features = functional.normalize(functional.pad(features, (0, 1), value=1))
            for _ in range(2):
                labels = (features @ functional.normalize(weights.T @ features).T).argmax(1)
                weights = functional.one_hot(labels, weights.shape[1]).float()
        module.train()
        for batch in torch.randperm(len(images)).tensor_split(max(1, len(images) // BATCH)):
            logits = module(_shifted(images[batch]))
            each = logits.softmax(1)
            entropies = [
                torch.special.entr(one + 1e-6).sum(-1).mean() for one in (each, each.mean(0))
            ]
            loss = (
                entropies[0] - entropies[1] + 0.3 * functional.cross_entropy(logits, labels[batch])
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return module.eval()


def labeller(folder, peer=None, target=None):
    """Load a saved network by its own library, and let a `peer` adapt it to a `target`.

    Returns a function that labels a folder of pictures or a table of texts.
    """
    if "architecture" not in (config := json.loads((folder / "config.json").read_text())):
        import transformers

        classify = transformers.pipeline("text-classification", str(folder), truncation=True)

        def label_texts(path):
            texts = pd.read_csv(path, dtype=str, keep_default_na=False)["text"].tolist()
            return np.array([answer["label"] for answer in classify(texts, batch_size=8)])

        return label_texts
    import timm

    module = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if peer:
        torch.manual_seed(0)
        module = {"norm": with_target_statistics, "shot": shot}[peer](
            module, pictures(module, target)
        )

    @torch.no_grad()
    def label_pictures(path):
        return np.array(config["label_names"])[module(pictures(module, path)).argmax(1).numpy()]

    return label_pictures
