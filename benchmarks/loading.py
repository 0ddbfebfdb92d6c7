"""Peak memory to build SmolLM2-135M and load its weights: ruda against transformers.

    python -m benchmarks.loading [--folder DIR]

Every measurement runs in a fresh process. The peak is the resident memory above that after the
imports, with mapped files, until every weight has been read once. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from examples.llama import MODEL, NAMES, Llama
from ruda import Autodiff, NumpyBackend
from ruda.record import MsgpackRecorder, SafetensorsRecorder

PUBLISHED, SHARDED, NATIVE = "model.safetensors", "model.safetensors.index.json", "model.ruda"
# The call, the file and the model's dtype. The published file has bfloat16, and the others float32.
CASES = [
    ("load_file", PUBLISHED, "float32"),
    ("load_record", PUBLISHED, "float32"),
    ("transformers", PUBLISHED, "float32"),
    ("load_file", PUBLISHED, "bfloat16"),
    ("load_record", PUBLISHED, "bfloat16"),
    ("transformers", PUBLISHED, "bfloat16"),
    ("load_file", SHARDED, "float32"),
    ("load_record", SHARDED, "float32"),
    ("transformers", SHARDED, "float32"),
    ("load_file", NATIVE, "float32"),
]


def build(folder, dtype):
    config = json.loads((folder / "config.json").read_bytes())
    return Llama(config, Autodiff(NumpyBackend(float_dtype=dtype)))


def ruda_loader(call, path, dtype):
    recorder = MsgpackRecorder() if path.name == NATIVE else SafetensorsRecorder(name_table=NAMES)

    def load():
        model = build(path.parent, dtype)
        if call == "load_file":
            model = model.load_file(path, recorder)
        else:
            model = model.load_record(recorder.load(path))
        return [param.value.numpy().view("uint8") for _, param in model.named_params()]

    return load


def transformers_loader(call, path, dtype):
    import torch
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()

    def load():
        model = LlamaForCausalLM.from_pretrained(path.parent, dtype=dtype)
        return [param.detach().view(torch.uint8).numpy() for param in model.parameters()]

    return load


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(call, path, dtype):
    load = (transformers_loader if call == "transformers" else ruda_loader)(call, Path(path), dtype)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of peak memory
    before = memory("VmRSS")
    weights = load()
    # This also brings in the pages of a weight that is only mapped.
    checksum = sum(int(weight.sum(dtype="uint64")) for weight in weights)
    size = sum(weight.nbytes for weight in weights)
    return {"peak": memory("VmHWM") - before, "size": size, "checksum": checksum}


def write_files(folder):
    """The path of each file, with config.json beside it."""
    config, published = (Path(hf_hub_download(MODEL, x)) for x in ("config.json", PUBLISHED))
    (folder / config.name).write_bytes(config.read_bytes())
    model = build(folder, "float32").load_file(published, SafetensorsRecorder(name_table=NAMES))
    in_shards = SafetensorsRecorder(layout="pytorch", name_table=NAMES, max_shard_bytes=200 * 10**6)
    model.save_file(folder / SHARDED, in_shards)
    model.save_file(folder / NATIVE)
    return {PUBLISHED: published, SHARDED: folder / SHARDED, NATIVE: folder / NATIVE}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="for 1.1 GB of temporary files")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(*options.worker)))
        return
    print("| File | Model | Call | Model, MB | Peak, MB | Peak / model |")
    print("|---|---|---|---|---|---|")
    checksums = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        paths = write_files(Path(scratch))
        for call, name, dtype in CASES:
            command = [sys.executable, "-m", __spec__.name, "--worker", call, paths[name], dtype]
            run = json.loads(subprocess.check_output(command))
            if checksums.setdefault(dtype, run["checksum"]) != run["checksum"]:
                raise SystemExit(f"{call} loaded other weights from {name}")
            cells = [name, dtype, call, *(f"{run[key] / 1e6:.0f}" for key in ("size", "peak"))]
            print(f"| {' | '.join(cells)} | {run['peak'] / run['size']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
