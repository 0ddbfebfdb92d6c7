"""ResNet-18 in ruda: load timm's ImageNet weights and classify a picture.

Needs `pip install huggingface_hub pillow safetensors`. The first run downloads 47 MB.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from ruda import CupyBackend, Module, NumpyBackend, Tensor, nn
from ruda.record import SafetensorsRecorder

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # its config.json names the ImageNet classes
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def conv(c_in, c_out, size, stride, backend):
    return nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False, backend=backend)


class Block(Module):
    def __init__(self, c_in, c_out, stride, backend):
        self.conv1 = conv(c_in, c_out, 3, stride, backend)
        self.bn1 = nn.BatchNorm(c_out, backend=backend)
        self.conv2 = conv(c_out, c_out, 3, 1, backend)
        self.bn2 = nn.BatchNorm(c_out, backend=backend)
        self.downsample = nn.Sequential()
        if stride > 1:
            norm = nn.BatchNorm(c_out, backend=backend)
            self.downsample = nn.Sequential(conv(c_in, c_out, 1, stride, backend), norm)

    def forward(self, x):
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(Module):
    """The fields have timm's names, so its file loads as it is."""

    def __init__(self, backend):
        def stage(c_in, c_out, stride):
            blocks = Block(c_in, c_out, stride, backend), Block(c_out, c_out, 1, backend)
            return nn.Sequential(*blocks)

        self.conv1, self.bn1 = conv(3, 64, 7, 2, backend), nn.BatchNorm(64, backend=backend)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2 = stage(64, 64, 1), stage(64, 128, 2)
        self.layer3, self.layer4 = stage(128, 256, 2), stage(256, 512, 2)
        self.fc = nn.Linear(512, 1000, backend=backend)

    def forward(self, x):
        x = self.pool(nn.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def load(backend):
    path = hf_hub_download(MODEL, "model.safetensors")
    return ResNet18(backend).load_file(path, SafetensorsRecorder(layout="pytorch"))


def read_image(path, size):
    """The picture's central square as a standardized batch of [1, 3, size, size]."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (size, size))) / 255
    return ((pixels - MEAN) / STD).transpose(2, 0, 1)[None]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, default=224)
    args = parser.parse_args(arguments)

    backend = CupyBackend(0) if args.backend == "cuda" else NumpyBackend()
    image = Tensor(read_image(args.image.expanduser(), args.size), backend)
    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    chances, classes = nn.softmax(load(backend)(image)[0]).topk(5)
    for chance, index in zip(chances.tolist(), classes.tolist()):
        print(f"{chance:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
