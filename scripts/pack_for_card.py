"""Gathers what `run_on_card.py` needs from the network: a Flax wheel and ResNet-18's weights.

Run it where jbn is installed with its `examples` extra, then copy the checkout, with the folder
that this fills, to the machine with the GPU.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

# The card's own Flax may not work beside its jax 0.11.2. This one does.
FLAX = "flax==0.12.12"
WEIGHTS = "timm/resnet18.a1_in1k"


def main() -> None:
    """Fills the folder, and prints its size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / ".card")
    parser.add_argument("--flax", default=FLAX, help="the requirement for pip (%(default)s)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for old in args.folder.glob("flax-*.whl"):
        old.unlink()
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "-d", args.folder, args.flax], check=True
    )
    shutil.copyfile(
        hf_hub_download(WEIGHTS, "model.safetensors"), args.folder / "model.safetensors"
    )
    size = sum(file.stat().st_size for file in args.folder.iterdir())
    print(f"{args.folder} holds {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
