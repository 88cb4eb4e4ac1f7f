"""Save the q, k and v that one layer of a language model hands to attention, on real text.

    pip install 'attnkit[transformers]'
    python examples/capture_activations.py capture.safetensors
    attnkit accuracy --file capture.safetensors

Real activations have outlier channels and a few keys that draw most of the attention. Random inputs have neither.
"""

import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def python_prose() -> str:
    """Chapters of the language reference, which ship with Python for `help()`."""
    return "\n\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))


def capture(model: Any, token_ids: torch.Tensor, layer: int) -> tuple[dict[str, torch.Tensor], float]:
    """q (1,S,H,D), k and v (1,S,Hk,D) of `layer`, after the rotary embedding; and the scale of its scores."""
    seen = []

    def recording(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **options: Any) -> Any:
        if module.layer_idx == layer:
            tensors = {name: x.transpose(1, 2).contiguous() for name, x in (("q", q), ("k", k), ("v", v))}
            seen.append((tensors, options["scaling"]))
        return sdpa_attention_forward(module, q, k, v, *args, **options)

    AttentionInterface.register("recording", recording)
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model(token_ids, use_cache=False)
    return seen[0]


def main(
    output: Annotated[Path, typer.Argument(dir_okay=False, help="The safetensors file to write.")],
    text: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="UTF-8 text. Default: Python's own reference.")
    ] = None,
    layer: Annotated[int | None, typer.Option(min=0, help="Counted from 0. Default: the middle one.")] = None,
    tokens: Annotated[int, typer.Option(min=1)] = 4096,
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Save one layer's q, k and v in bf16, for `attnkit accuracy --file`."""
    if not output.parent.is_dir():
        raise typer.BadParameter(f"the folder {output.parent} does not exist", param_hint="OUTPUT")
    try:
        prose = text.read_text(encoding="utf-8") if text else python_prose()
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"{text} is not UTF-8: {error}", param_hint="--text") from error
    token_ids = AutoTokenizer.from_pretrained(model)(prose, truncation=True, max_length=tokens).input_ids
    if len(token_ids) < tokens:
        raise typer.BadParameter(f"the text has only {len(token_ids)} tokens, not {tokens}", param_hint="--tokens")

    network = AutoModel.from_pretrained(model, dtype=torch.float32)  # most CPUs are far slower in bf16
    layers = network.config.num_hidden_layers
    layer = layers // 2 if layer is None else layer
    if layer >= layers:
        raise typer.BadParameter(f"{model} has layers 0 to {layers - 1}, not {layer}", param_hint="--layer")
    network.config.num_hidden_layers = layer + 1  # the later layers cannot change what this one sees

    tensors, scale = capture(network, torch.tensor([token_ids]), layer)
    metadata = {"layout": "bshd", "causal": "true", "scale": repr(scale), "model": model, "layer": str(layer)}
    partial = output.with_name(f".{output.name}.partial")
    save_file({name: x.bfloat16() for name, x in tensors.items()}, partial, metadata)
    os.replace(partial, output)
    print(f"{output}: layer {layer},", ", ".join(f"{name} {tuple(x.shape)}" for name, x in tensors.items()))


if __name__ == "__main__":
    typer.run(main)
