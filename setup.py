import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
EXTRAS = {
    "wandb": ["wandb"],
    "swanlab": ["swanlab"],
    "parquet": ["pyarrow"],
    "gguf": ["gguf"],
    "transformers": ["transformers>=5", "accelerate"],
}
EXTRAS["all"] = [package for packages in EXTRAS.values() for package in packages]
EXTRAS["dev"] = ["pytest", "pytest-xdist", "hypothesis", "ruff", "mypy"]

setup(
    name="minimind-ds",
    version=re.findall(r'__version__ = "(.*)"', (HERE / "minimind_ds/__init__.py").read_text(encoding="utf-8"))[0],
    description="Train MiniMind-class language models with DeepSpeed, from one RTX 3090 to a cluster",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["minimind_ds*"]), "minimind_ds.ds_configs"],
    package_dir={"minimind_ds.ds_configs": "ds_configs"},
    package_data={"": ["py.typed", "*.json", "*.jinja"]},
    install_requires=[
        # train/zero_internals.py reaches past the public API, so the minor version is held.
        "deepspeed>=0.20.3,<0.21",
        "torch>=2.11",
        "backports.zstd; python_version < '3.14'",
        "hjson",
        "huggingface_hub",
        "jinja2",
        "matplotlib",
        "mpi4py",
        "numpy",
        "protobuf",
        "psutil",
        "pydantic>=2.7",
        "safetensors",
        "sentencepiece>=0.2",
        "tensorboard",
        "tokenizers>=0.21",
        "tqdm",
        "tyro>=1",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["minimind-ds = minimind_ds.commands.main:main"]},
)
