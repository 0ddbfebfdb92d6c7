"""SmolLM2's time for one token against `transformers`, and what quantizing costs in perplexity.

python -m benchmarks.decoding [--batch 1] [--prompt 32] [--tokens 64] [--rounds 5]

A token's time is that of a whole greedy generation, less that of its first token, over the rest.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

import ruda
from benchmarks import harness
from examples import llama
from ruda import Module, NumpyBackend, Tensor, nn

FORMS = {"float32": None, "8 bits": 8, "4 bits": 4}
WINDOWS, WINDOW = 16, 512  # of the text whose perplexity is measured


def text_tokens() -> np.ndarray:
    """Of the language reference that comes with Python."""
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    return np.array(llama.load_tokenizer().encode(text).ids)


def model_in(form: str) -> Module:
    model, bits = llama.load(NumpyBackend()), FORMS[form]
    return model if bits is None else model.map(nn.Quantize(bits))


def perplexity(model: Module, windows: np.ndarray) -> float:
    batches = (Tensor(window[None], NumpyBackend()) for window in windows)
    losses = [nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:]).item() for ids in batches]
    return math.exp(np.mean(losses))


def generator(name: str, prompts: np.ndarray) -> Callable[[int], object]:
    """A function that generates so many tokens."""
    if name != "transformers":
        form, _, mode = name.partition(", ")
        model, is_compiled = model_in(form), mode == "compiled"
        return lambda count: ruda.generate(
            model, prompts, count, temperature=0, compile=is_compiled
        )
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32)
    peer.generation_config.eos_token_id, ids = None, torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return torch.inference_mode()(lambda count: peer.generate(ids, max_new_tokens=count, **options))


def work(name: str, batch: int, prompt: int, tokens: int) -> None:
    generate = generator(name, text_tokens()[: batch * prompt].reshape(batch, prompt))

    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    first = {"generation": seconds(tokens), "token": min(seconds(1) for _ in range(3))}
    harness.serve(lambda: (seconds(tokens) - seconds(1)) / (tokens - 1), first, mean_of=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 1, "prompt": 32, "tokens": 64, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    names = ["transformers", *(f"{form}, {x}" for form in FORMS for x in ("compiled", "eager"))]
    sizes = args.batch, args.prompt, args.tokens
    workers = {name: harness.Worker("benchmarks.decoding", [name, *sizes]) for name in names}
    times = harness.alternate(workers, args.rounds)
    print(harness.machine("cpu"))
    harness.print_table(
        [
            {
                "Model": name,
                "Token, ms": harness.milliseconds(times[name]),
                "Ratio": f"{times[name] / times['transformers']:.2f}",
                "First token, ms": harness.milliseconds(worker.ready["token"]),
                "First generation, s": f"{worker.ready['generation']:.1f}",
            }
            for name, worker in workers.items()
        ]
    )
    for worker in workers.values():
        worker.close()
    windows, rows = text_tokens()[: WINDOWS * WINDOW].reshape(WINDOWS, WINDOW), []
    for form in FORMS:
        model = model_in(form)
        size = sum(array.nbytes for array in model.into_record().values()) / 1e6
        rows.append(
            {
                "Weights": form,
                "MB": f"{size:.0f}",
                "Perplexity": f"{perplexity(model, windows):.3f}",
            }
        )
    harness.print_table(rows)


if __name__ == "__main__":
    work(sys.argv[2], *map(int, sys.argv[3:])) if sys.argv[1:2] == ["--worker"] else main()
