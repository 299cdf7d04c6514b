"""Download SmolLM2-360M-Instruct from Hugging Face and convert it for llama.cpp.

Usage: python download.py OUT.gguf
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from make_gguf import convert
from tqdm import tqdm

REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def download(target: Path) -> None:
    scratch = target.with_suffix(".download")
    for name in FILES:
        # The hub's own bar hides when there is no terminal, and a silent log looks like a hang.
        hf_hub_download(REPO, name, local_dir=scratch, tqdm_class=tqdm)
    print("Converting the weights to GGUF", file=sys.stderr)
    unfinished = scratch / target.name  # never cache half a file
    convert(scratch, unfinished)
    unfinished.replace(target)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        download(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
