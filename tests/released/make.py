"""Makes the latest release's stored folders with its own code: `python -m tests.released.make`.

It is here to show where they came from. Never run it to make a failing test pass.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gshard_moe
from tests.released.observe import COMMANDS, HERE, PLACE, observe, repeat, replace_path

RELEASE = "ffb4b15"
ROOT, STORED = HERE.parents[1], HERE / RELEASE


def write_t5(folder):
    """With random weights, and a tokenizer that spells the whole corpus."""
    from tests.convert.public_models import t5_tokenizer, torch, transformers

    folder.mkdir()
    lines = [line for path in Path("text").iterdir() for line in path.read_text().splitlines()]
    prefix = "translate English to German: "
    t5_tokenizer(folder, text=[*sorted(lines), prefix])
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(**sizes, vocab_size=size, decoder_start_token_id=0)
    config.task_specific_params = {"translation_en_to_de": {"prefix": prefix}}
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def write_manual(release):
    """Its code, page by page."""
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    blocks = {
        page.name: re.findall("```(sh|python|yaml)\n(.*?)```", page.read_text(), re.DOTALL)
        for page in pages
    }
    write_json("manual.json", {name: own for name, own in blocks.items() if own})
    shutil.copytree(release / "examples", STORED / "examples")


def write_json(name, tree):
    """With an entry on each line, so that the file can be searched."""
    lines = (f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in tree.items())
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def make(release):
    assert Path(gshard_moe.__file__).is_relative_to(release), gshard_moe.__file__
    shutil.copytree(HERE / "c5eb914/text", "text")
    write_t5(Path("t5"))
    for run in COMMANDS:
        repeat(run)
    shutil.rmtree(STORED, ignore_errors=True)
    for name in *COMMANDS, "text":
        shutil.copytree(name, STORED / name, ignore=shutil.ignore_patterns("*.html", "*.svg"))
    replace_path(STORED, os.getcwd(), PLACE)  # the only edit
    actions = "decode", "resume"
    results = {run: {a: observe(RELEASE, run, a) for a in actions} for run in COMMANDS}
    write_json("results.json", results)
    write_manual(release)


def start_with_release():
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, "release")
        release.mkdir()
        paths = "gshard_moe", "configs", "docs", "examples", "README.md"
        tar = subprocess.check_output(["git", "archive", RELEASE, *paths], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=tar, cwd=release, check=True)
        env = os.environ | {
            "PYTHONPATH": f"{release}{os.pathsep}{ROOT}",
            "GSHARD_MOE_CACHE": str(Path(scratch, "cache")),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "1",
        }
        again = [sys.executable, "-m", "tests.released.make", release]
        subprocess.run(again, cwd=scratch, env=env, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        make(Path(sys.argv[1]))
    else:
        start_with_release()
