"""Measures the search for near copies: how many it finds, what else it merges, and how long it takes.

python benchmarks/copies.py FOLDER...    edits images of each folder, and counts the copies that are found
python benchmarks/copies.py --invented   counts the merges among invented look-alikes, which are all different
python benchmarks/copies.py FOLDER... --time 2000 200000
"""

import argparse
import io
import time
import tracemalloc
from itertools import chain, cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from featcache.data.copies import find_copies, thumbnail

SIZE = 128
"""The side of an invented image."""


def cropped(image, rng, most):
    left, top, right, bottom = rng.uniform(0, most, 4) * (image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def shifted(image, rng):
    shift = rng.uniform(-0.08, 0.08, 2) * image.size
    return image.rotate(0, Image.Resampling.BILINEAR, translate=tuple(shift))


def compressed(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=int(quality))
    return Image.open(file)


def from_levels(levels):
    return Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8)).convert("RGB")


def noisy(image, rng, deviation):
    return from_levels(np.asarray(image) + rng.normal(0, deviation, (image.height, image.width, 3)))


def relit(image, rng):
    for change in ImageEnhance.Brightness, ImageEnhance.Contrast:
        image = change(image).enhance(rng.uniform(0.7, 1.3))
    return image


def recoloured(image, rng):
    return from_levels(
        np.asarray(ImageEnhance.Color(image).enhance(rng.uniform(0.5, 1.5))) * rng.uniform(0.85, 1.15, 3)
    )


def stamped(image, rng):
    image, font = image.copy(), ImageFont.load_default(max(4, image.height // 14))
    place = rng.uniform(0, 0.4) * image.width, rng.choice([0.02, 0.88]) * image.height
    ImageDraw.Draw(image).text(place, f"12:{rng.integers(10, 60)} CAM 3", "white", font, stroke_width=1, stroke_fill=0)
    return image


def moved(image, step):
    """The middle of the image moves by a share of the side, given as a complex number, and the rest stays."""
    mask, shift = Image.new("L", image.size), (step.real * image.width, step.imag * image.height)
    ImageDraw.Draw(mask).ellipse(tuple((np.array([0.25, 0.75])[:, None] * image.size + shift).ravel()), 255)
    return Image.composite(image.rotate(0, translate=shift), image, mask)


def burst_frame(image, rng):
    image = cropped(image.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR), rng, 0.06)
    return compressed(noisy(ImageEnhance.Brightness(image).enhance(rng.uniform(0.9, 1.1)), rng, 3), rng.uniform(60, 95))


EDITS = {
    "JPEG quality 15": lambda image, rng: compressed(image, 15),
    "A quarter of the size, at least 24 px": lambda image, rng: image.resize([max(24, n // 4) for n in image.size]),
    "Blur of 1.5% of the side": lambda image, rng: image.filter(ImageFilter.GaussianBlur(0.015 * min(image.size))),
    "Noise of 15 levels": lambda image, rng: noisy(image, rng, 15),
    "Brightness and contrast ±30%": relit,
    "Saturation ±50%, white balance ±15%": recoloured,
    "Greyscale": lambda image, rng: image.convert("L").convert("RGB"),
    "Mirrored": lambda image, rng: ImageOps.mirror(image),
    "Crop up to 5% a side": lambda image, rng: cropped(image, rng, 0.05),
    "Crop up to 15% a side": lambda image, rng: cropped(image, rng, 0.15),
    "Shift up to 8%, black border": shifted,
    "Rotation up to 6°, black corners": lambda image, rng: image.rotate(rng.uniform(-6, 6), Image.Resampling.BILINEAR),
    "Timestamp": stamped,
    "Subject moves by 3%": lambda image, rng: moved(image, 0.03 * 1j ** rng.uniform(0, 4)),
    "Frame of a burst": burst_frame,
}


def burst(image, rng, frames):
    """The camera shakes, and the middle of the image wanders by 3% of the side from frame to frame."""
    turns = rng.uniform(0, 2 * np.pi, frames)
    return [burst_frame(moved(image, step), rng) for step in (0.03 * np.exp(1j * turns)).cumsum()]


def texture(rng, width=SIZE, height=SIZE):
    """Coloured noise with about the spectrum of a photograph."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 2 / SIZE
    waves = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, height, width))) / frequency**1.3, (height, width))
    return from_levels(128 + np.moveaxis(45 * waves[0] + 15 * waves[1:], 0, 2) / waves.std())


def blob(rng, centre, radii, blur):
    mask = Image.new("L", (SIZE, SIZE))
    ImageDraw.Draw(mask).ellipse((*np.subtract(centre, radii), *np.add(centre, radii)), 255)
    return mask.filter(ImageFilter.GaussianBlur(blur))


def chest(rng):
    """Two dark lungs crossed by ribs, in nearly the same place each time."""
    y, x = np.mgrid[:SIZE, :SIZE] - rng.normal(64, 3, (2, 1, 1))
    ribs = np.sin((y - rng.uniform(0.004, 0.008) * x**2) / rng.uniform(1.9, 2.4) + rng.uniform(0, 6))
    lungs = sum(np.asarray(blob(rng, rng.normal((x, 62), 2), rng.normal((19, 40), 2), 4)) / 255 for x in (38, 90))
    levels = 190 - lungs * (120 - 14 * ribs) + 0.15 * (np.asarray(texture(rng).convert("L")) - 128.0)
    return from_levels(levels * (np.asarray(blob(rng, (64, 70), (62, 90), 4)) / 255))


def lesion(rng):
    """A brown spot on skin, inside the same black vignette each time."""
    skin, spot = (
        Image.blend(Image.new("RGB", (SIZE, SIZE), tone), texture(rng), 0.2) for tone in ("#e0a890", "#603820")
    )
    image = Image.composite(spot, skin, blob(rng, rng.normal(64, 4, 2), rng.uniform(15, 32, 2), 3))
    return Image.composite(image, Image.new("RGB", image.size), blob(rng, (64, 64), (66, 66), 2))


def camera_trap(rng, cameras=1):
    """An animal that covers about 4 to 15% of one of a few fixed backgrounds."""
    background = texture(np.random.default_rng(rng.integers(cameras)))
    animal = Image.blend(Image.new("RGB", (SIZE, SIZE), tuple(rng.integers(0, 256, 3))), texture(rng), 0.5)
    return noisy(
        Image.composite(animal, background, blob(rng, rng.uniform(25, 103, 2), rng.uniform(14, 28, 2), 1)), rng, 3
    )


def digit(rng):
    image, font = Image.new("RGB", (SIZE, SIZE)), ImageFont.load_default(rng.uniform(80, 115))
    place, stroke = tuple(rng.normal(64, 4, 2)), int(rng.integers(1, 6))
    ImageDraw.Draw(image).text(place, str(rng.integers(10)), "white", font, "mm", stroke_width=stroke)
    return image.rotate(rng.normal(0, 10), Image.Resampling.BILINEAR).resize((28, 28))


def shape(rng):
    image, circle = Image.new("RGB", (SIZE, SIZE)), (*rng.uniform(44, 84, 2), rng.uniform(20, 40))
    ImageDraw.Draw(image).regular_polygon(circle, int(rng.choice([3, 4, 60])), fill=tuple(rng.integers(90, 256, 3)))
    return image


def gradient(rng):
    """A flat colour or a smooth slope."""
    slope = rng.normal(0, 0.5, 2) * rng.integers(2)
    return from_levels(rng.uniform(40, 215, 3) + np.tensordot(slope, np.mgrid[:SIZE, :SIZE] - 64, 1)[..., None])


def pan(rng, frames):
    """A video that moves by 1.6% of its width from frame to frame."""
    scene = texture(rng, SIZE + 2 * frames)
    return [scene.crop((2 * frame, 0, 2 * frame + SIZE, SIZE)) for frame in range(frames)]


LOOK_ALIKES = {
    "Chest X-rays": chest,
    "Skin lesions in a vignette": lesion,
    "Animals before one fixed camera": camera_trap,
    "Animals before 20 fixed cameras": lambda rng: camera_trap(rng, 20),
    "Digits on black": digit,
    "Shapes on black": shape,
    "Flat colours and gradients": gradient,
    "Noise": lambda rng: from_levels(rng.uniform(0, 256, (32, 32, 3))),
}


def thumbnails_of(images):
    return np.stack([thumbnail(np.asarray(image)) for image in images])


def opened(files):
    return (Image.open(file).convert("RGB") for file in files)


def merged(groups):
    sizes = np.bincount(groups)
    return f"{sizes[sizes > 1].sum()} of {len(groups)} images are in a group, the largest of {sizes.max()}"


def measure_recall(files, rng):
    """Each edit is tried on its own originals, among all the other images of the folder."""
    originals = thumbnails_of(opened(files))
    print("  Unedited:", merged(find_copies(originals)))
    chosen = rng.permutation(len(files))[: len(EDITS) * min(200, len(files) // len(EDITS))].reshape(len(EDITS), -1)
    edited = (
        edit(image, rng) for edit, rows in zip(EDITS.values(), chosen, strict=True) for image in opened(files[rows])
    )
    groups = find_copies(np.concatenate([originals, thumbnails_of(edited)]))
    for name, found in zip(EDITS, groups[chosen] == groups[len(files) :].reshape(chosen.shape), strict=True):
        print(f"  {name}: {found.mean():.0%} of {len(found)}")


def measure_bursts(files, rng):
    for frames, count in (4, 100), (12, 50), (50, 20):
        shots = (frame for image in opened(rng.permutation(files)[:count]) for frame in burst(image, rng, frames))
        groups = find_copies(thumbnails_of(shots)).reshape(-1, frames)
        print(f"  Bursts of {frames}: {(groups == groups[:, :1]).all(1).mean():.0%} of {len(groups)} are whole")


def measure_time(files, sizes, rng):
    """Blends of two images make up the number. A tenth of each set are copies, made by all the edits in turn."""
    images = [image.resize((64, 64)) for image in opened(rng.permutation(files)[: max(sizes)])]

    def blend():
        return Image.blend(*(images[rng.integers(len(images))].rotate(90 * rng.integers(4)) for _ in range(2)), 0.5)

    originals = thumbnails_of(chain(images, (blend() for _ in range(max(sizes) - len(images)))))
    edited = thumbnails_of(edit(image, rng) for image, edit in zip(images[: max(sizes) // 10], cycle(EDITS.values())))
    for size in sizes:
        count = min(size // 10, len(edited))
        thumbnails = np.concatenate([originals[: size - count], edited[:count]])
        started = time.process_time()
        groups = find_copies(thumbnails)
        seconds, found = time.process_time() - started, np.mean(groups[:count] == groups[-count:])
        tracemalloc.start()
        find_copies(thumbnails)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"{size} images: {seconds:.2f} s of CPU time, {peak:.0f} MB, {found:.1%} of the copies found")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--invented", action="store_true")
    parser.add_argument("--time", nargs="+", type=int)
    options, rng = parser.parse_args(), np.random.default_rng(1)
    folders = {folder: np.array(sorted(folder.iterdir())) for folder in options.folders}
    if options.time:
        measure_time(np.concatenate(list(folders.values())), options.time, rng)
    else:
        for folder, files in folders.items():
            print(folder)
            measure_recall(files, np.random.default_rng(1))
            measure_bursts(files, np.random.default_rng(1))
    if options.invented:
        for name, draw in LOOK_ALIKES.items():
            for count in 60, 1000:
                print(f"{name}:", merged(find_copies(thumbnails_of(draw(rng) for _ in range(count)))))
        print("A slow pan:", merged(find_copies(thumbnails_of(pan(rng, 1000)))))


if __name__ == "__main__":
    main()
