"""The BAGEL miniature, laid out as a public fine-tune is."""

import shutil

from baton.models.checkpoint import INDEX
from tests.support.servers import BAGEL

OLD_CONFIG = '{"name": ["BAGEL-7B-MoT"],}'


def as_thinkmorph(folder):
    shutil.copytree(BAGEL, folder, ignore=shutil.ignore_patterns(INDEX, "preprocessor_config.json"))
    (folder / "ema.safetensors").rename(folder / "model.safetensors")
    (folder / "config.json").write_text(OLD_CONFIG)
    return folder
