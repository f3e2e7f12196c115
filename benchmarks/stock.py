"""The PyTorch scripts that people write today: a DataLoader, the model's own transform, batch 64.

On a GPU they run under autocast. A function that returns a float has timed part of its work, and scaled that up.
"""

import csv
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from featcache.encoders.names import parse_name

BATCH = 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ImageLoader(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


class Pooled(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixel_values=pixels).pooler_output.flatten(1)


def column(table, name):
    with Path(table).open(encoding="utf-8", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def paths_in(table):
    return [Path(table).parent / image for image in column(table, "image")]


def open_clip_model(location):
    import open_clip

    architecture, tag = (f"local-dir:{location}", None) if isinstance(location, Path) else location.split("/")
    quick_gelu = open_clip.get_pretrained_cfg(architecture, tag or "").get("quick_gelu", False)
    model, _, transform = open_clip.create_model_and_transforms(architecture, tag, force_quick_gelu=quick_gelu)
    return model.eval(), transform, open_clip.get_tokenizer(architecture)


def backbone(name):
    """The model and its transform."""
    source = parse_name(name)  # `int8:` before it changes nothing here
    if source.family == "open_clip":
        model, transform, _ = open_clip_model(source.location)
        return model.visual, transform
    if source.family == "hf":
        from transformers import AutoImageProcessor, AutoModel

        model, processor = (kind.from_pretrained(source.location) for kind in (AutoModel, AutoImageProcessor))
        return Pooled(model), lambda picture: processor(picture, return_tensors="pt").pixel_values[0]
    import timm

    prefix = "local-dir:" if isinstance(source.location, Path) else ""
    model = timm.create_model(f"{prefix}{source.location}", pretrained=True, num_classes=0).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def text_encoder(name, device=DEVICE):
    """A function from a batch of strings to their vectors, or to BERT's token states."""
    source = parse_name(name)
    if source.family == "open_clip":
        model, _, tokenizer = open_clip_model(source.location)
        model.to(device)
        return lambda texts: model.encode_text(tokenizer(texts).to(device))
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = (
        AutoModel.from_pretrained(source.location).to(device),
        AutoTokenizer.from_pretrained(source.location),
    )
    return lambda texts: model(**tokenizer(texts, padding=True, return_tensors="pt").to(device)).last_hidden_state


def loader(paths, transform, device=DEVICE, workers=None, batch=BATCH):
    workers = os.cpu_count() if workers is None else workers
    return torch.utils.data.DataLoader(
        ImageLoader(paths, transform), batch, num_workers=workers, pin_memory=device.type == "cuda"
    )


def loop(model, batches, device=DEVICE, autocast=DEVICE.type == "cuda"):
    """The model's outputs for batches of pixels or of strings, and the seconds that it took on the last."""
    outputs = []
    with torch.no_grad(), torch.autocast(device.type, enabled=autocast):
        for batch in batches:
            started = time.perf_counter()
            outputs.append(model(batch.to(device) if torch.is_tensor(batch) else batch).float().cpu().numpy())
            last = time.perf_counter() - started
    return outputs, last


def in_batches(texts):
    return [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]


def extract(name, table, passes=1, grid=False, whole=False):
    """Unless `whole`, a CPU runs two batches, and each other counts as the model's time on the second: no decoding."""
    started, paths = time.perf_counter(), paths_in(table) * passes
    model, transform = backbone(name)
    timed = paths if whole or DEVICE.type == "cuda" else paths[: 2 * BATCH]
    outputs, last = loop(model.to(DEVICE).forward_features if grid else model.to(DEVICE), loader(timed, transform))
    np.savez("out.npz", *outputs)
    return time.perf_counter() - started + last * (len(paths) - len(timed)) / BATCH


def extract_texts(name, table, beside=None):
    """As `extract`. featcache always runs a backbone too, so the one `beside` the text encoder is loaded."""
    started, texts = time.perf_counter(), column(table, "text")
    if beside:
        backbone(beside)
    timed = texts if DEVICE.type == "cuda" else texts[: 2 * BATCH]
    outputs, last = loop(text_encoder(name), in_batches(timed))
    np.savez("out.npz", *outputs)
    return time.perf_counter() - started + last * (len(texts) - len(timed)) / BATCH


def search(array, query):
    """The ten images whose stored vectors have the highest cosine to the query."""
    vectors, text = np.load(array), loop(text_encoder("clip-b32"), [[query]])[0][0][0]
    return np.argsort(-(vectors @ text) / np.linalg.norm(vectors, axis=1))[:10]


def finetune(name, table, epochs):
    """All of a timm model under a linear layer, in batches of 32, with validation after each epoch."""
    from torchvision import transforms

    model, plain = backbone(name)
    paths, splits = np.array(paths_in(table)), np.array(column(table, "split"))
    labels = torch.from_numpy(np.unique(column(table, "label"), return_inverse=True)[1][splits == "train"]).to(DEVICE)
    model = torch.nn.Sequential(model, torch.nn.Linear(model.num_features, int(labels.max()) + 1)).to(DEVICE)
    crop = [transforms.RandomResizedCrop(224, (0.8, 1)), transforms.RandomHorizontalFlip(), *plain.transforms[2:]]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(epochs):
        model.train()
        batches = loader(paths[splits == "train"], transforms.Compose(crop), batch=32)
        for pixels, answers in zip(batches, labels.split(32), strict=True):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                F.cross_entropy(model(pixels.to(DEVICE)), answers).backward()
            optimizer.step()
            optimizer.zero_grad()
        loop(model.eval(), loader(paths[splits == "val"], plain))
    torch.save(model.state_dict(), "out.pt")


def grad_cam(name, table, count):
    """One map an image, from a timm CNN's last layer, laid over the image and saved."""
    model, transform = backbone(name)
    head = torch.nn.Linear(model.num_features, 8)
    for path in paths_in(table)[:count]:
        picture = Image.open(path).convert("RGB")
        maps = model.forward_features(transform(picture)[None])
        [gradient] = torch.autograd.grad(head(model.forward_head(maps)).max(), maps)
        heat = (maps * gradient.mean((2, 3), keepdim=True)).sum(1)[0].relu().detach().numpy()
        heat = Image.fromarray(255 * heat / (heat.max() or 1)).resize(picture.size, Image.Resampling.BICUBIC)
        Image.blend(picture, heat.convert("RGB"), 0.5).save("out.jpg")


def adapters(name, table, epochs):
    """An adapter beside each MLP of an open_clip ViT, under autocast, on all patches; then every image is encoded."""
    from torchvision import transforms

    model, plain = backbone(name)
    paths, splits = np.array(paths_in(table)), np.array(column(table, "split"))
    labels = torch.from_numpy(np.unique(column(table, "label"), return_inverse=True)[1][splits == "train"]).to(DEVICE)
    trained = torch.nn.ModuleList([head := torch.nn.Linear(model.output_dim, int(labels.max()) + 1)])
    for block in model.requires_grad_(False).to(DEVICE).transformer.resblocks:
        width = block.mlp.c_fc.in_features
        trained.append(torch.nn.Sequential(torch.nn.Linear(width, 32), torch.nn.ReLU(), torch.nn.Linear(32, width)))
        block.mlp.register_forward_hook(lambda _, inputs, output, adapter=trained[-1]: output + adapter(inputs[0]))
    crop = [transforms.RandomResizedCrop(224, (0.8, 1)), transforms.RandomHorizontalFlip(), *plain.transforms[2:]]
    optimizer = torch.optim.AdamW(trained.to(DEVICE).parameters(), 1e-3)
    for _ in range(epochs):
        batches = loader(paths[splits == "train"], transforms.Compose(crop), batch=32)
        for pixels, answers in zip(batches, labels.split(32), strict=True):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = F.cross_entropy(head(model(pixels.to(DEVICE))), answers)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loop(model, loader(paths, plain))
    torch.save(trained.state_dict(), "out.pt")
