"""Times a random Llama of 1.1B parameters in bf16 under `sdpa` and under `attnkit`: training, then generation.

Each case first checks that the two agree. They then take turns on the same weights, and the medians are printed.

    python examples/llama_speed.py [--rounds 3]    # needs about 60 GB of GPU memory
    python examples/llama_speed.py --tiny          # a toy model, which also runs on a CPU
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.integrations.transformers import register
from attnkit.tools.timing import wall_seconds

Batch = dict[str, Tensor]
Work = Callable[[], Tensor]

RIVALS = ("sdpa", "attnkit")
FULL = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 32}
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
FILL = (1.0, 0.85, 0.7, 0.55)
"""The share of each row of a padded batch that is not padding."""
TOLERANCE = 0.15
"""Rounding to bf16 in every layer leaves two right results some hundredths apart. A wrong mask puts them near 1."""


def build(sizes: dict[str, int], vocabulary: int, device: torch.device) -> Any:
    register()
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        **sizes, vocab_size=vocabulary, num_key_value_heads=4, max_position_embeddings=16384, eos_token_id=None
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_batch(model: Any, length: int, padding: str | None) -> Batch:
    """One full row, or several rows with padding on the "left" or the "right"."""
    fill = torch.tensor(FILL if padding else [1.0])
    mask = torch.arange(length) < fill[:, None] * length
    mask = mask.flip(1) if padding == "left" else mask
    tokens = torch.randint(model.config.vocab_size, mask.shape)
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.long().to(model.device)}


def training_step(model: Any, batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
    """Returns the gradient of the first layer's key weights, which has passed through every layer's attention."""
    model.train().zero_grad()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model(**batch, labels=labels, use_cache=False).loss.backward()
    optimizer.step()
    return model.model.layers[0].self_attn.k_proj.weight.grad


def generate(model: Any, batch: Batch, count: int) -> Tensor:
    return model.eval().generate(**batch, max_new_tokens=count, do_sample=False, pad_token_id=0)


@torch.no_grad()
def decoding_logits(model: Any, batch: Batch) -> Tensor:
    """Those of the last token, decoded from a cache of the rest. Greedy text would part at the first near tie."""
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    cache = model.eval()(tokens[:, :-1], attention_mask=mask[:, :-1], logits_to_keep=1).past_key_values
    return model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits


def compare(title: str, model: Any, checked: Work, timed: Work, rounds: int, warm_up: bool) -> None:
    results = []
    for name in RIVALS:
        model.set_attn_implementation(name)
        results.append(checked().float())
        if warm_up:
            timed()
    difference = ((results[1] - results[0]).norm() / results[0].norm()).item()
    if not difference < TOLERANCE:
        raise SystemExit(f"{title}: the results differ by {difference:.3f} of their norm; expected under {TOLERANCE}")
    seconds: dict[str, list[float]] = {name: [] for name in RIVALS}
    for number in range(rounds):
        for name in RIVALS[::-1] if number % 2 else RIVALS:
            model.set_attn_implementation(name)
            seconds[name].append(wall_seconds(timed, model.device))
    theirs, ours = (1e3 * statistics.median(seconds[name]) for name in RIVALS)
    print(f"{title:<40}{difference:>11.4f}{theirs:>10.1f}{ours:>12.1f}{theirs / ours:>10.2f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model and short inputs")
    parser.add_argument(
        "--rounds", type=int, default=3, help="timed runs of each case; five times as many if it is brief"
    )
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("the full model needs a GPU; pass --tiny")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes, vocabulary, tokens, prompt, new = (
        (TINY, 256, 256, 32, 4) if arguments.tiny else (FULL, 32000, 16384, 1024, 16)
    )

    model = build(sizes, vocabulary, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # does all its work, and moves no weight
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"{model.num_parameters() / 1e6:.1f}M parameters, bf16, on {where}")
    print(f"{'':<40}{'difference':>11}{'sdpa ms':>10}{'attnkit ms':>12}{'speed-up':>10}")
    for length, padding in ((tokens, None), (tokens // len(FILL), "right")):
        batch = random_batch(model, length, padding)
        title = f"training step, {len(batch['input_ids'])} x {length}{' padded' if padding else ''}"
        step = partial(training_step, model, batch, optimizer)
        compare(title, model, step, step, arguments.rounds, warm_up=False)
    for padding in (None, "left"):
        batch = random_batch(model, prompt, padding)
        title = f"{new} new tokens after {len(batch['input_ids'])} x {prompt}{' padded' if padding else ''}"
        timed = partial(generate, model, batch, new)
        compare(title, model, partial(decoding_logits, model, batch), timed, 5 * arguments.rounds, warm_up=True)
    # Above, each length has been met before. Here none has, so both pay for planning each step's call.
    lengths = {name: itertools.count(prompt + new, new) for name in RIVALS}
    batch = random_batch(model, prompt, None)

    def unmet() -> Tensor:
        return generate(model, random_batch(model, next(lengths[model.config._attn_implementation]), None), new)

    title = f"{new} new tokens at lengths not met before"
    compare(title, model, partial(decoding_logits, model, batch), unmet, arguments.rounds, warm_up=True)


if __name__ == "__main__":
    main()
