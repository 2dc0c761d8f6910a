"""The authors' resizing of input images."""

from PIL import Image

from baton.models.bagel.sizes import LatentSizes, VitSizes

MAX_AREA = 14 * 14 * 9 * 1024


def fit_for_vae(image: Image.Image, latent: LatentSizes) -> Image.Image:
    """Resizes an input image for the VAE."""
    return image.resize(size_for_vae(*image.size, latent), Image.Resampling.BICUBIC)


def size_for_vae(width: int, height: int, latent: LatentSizes) -> tuple[int, int]:
    return fitted_size(width, height, latent.longest, latent.longest // 2, latent.stride)


def fit_for_vit(fitted_for_vae: Image.Image, vit: VitSizes) -> Image.Image:
    """Resizes an image for the ViT. Its input is made from the VAE's, even when the VAE is not used."""
    size = fitted_size(*fitted_for_vae.size, vit.patch * vit.side, vit.patch * (16 * vit.side // 70), vit.patch)
    return fitted_for_vae.resize(size, Image.Resampling.BICUBIC)


def fitted_size(width: int, height: int, longest: int, shortest: int, stride: int) -> tuple[int, int]:
    """The width and height to resize to, both multiples of `stride`.

    The short side is raised to `shortest`, unless that would take the long side past `longest` or the area past
    MAX_AREA.
    """

    def snap(factor: float) -> tuple[int, int]:
        new_width, new_height = (max(stride, stride * round(round(side * factor) / stride)) for side in (width, height))
        return new_width, new_height

    shrink = min(longest / max(width, height), 1)
    width, height = snap(max(shrink, shortest / min(width, height)))
    if width * height > MAX_AREA:
        width, height = snap(MAX_AREA / (width * height))  # no square root, as in the authors' code
    if max(width, height) > longest:
        width, height = snap(longest / max(width, height))
    return width, height
