"""Serves a stream of requests from a paged cache, and checks each answer against transformers' `generate`.

    python examples/serve.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--new-tokens 32] [--dtype float32]

Requests arrive while others run. A step has a fixed number of tokens: one for each request that is decoding, and the
rest for chunks of prompts. The lengths are all on the device, so on a GPU one CUDA graph serves every step.
It takes Llama-like models, whose layers all attend to the whole context.
"""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnkit

PAGE = 16
QUESTIONS = (
    "What is the capital of Portugal?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Name three fruits.",
    "Translate 'good morning' into French.",
    "A train covers 120 km in two hours and then 30 km in one hour. What is its average speed?",
)


@dataclass
class Request:
    number: int
    prompt: list[int]
    new_tokens: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pending(self) -> list[int]:
        """The tokens that are not in the cache yet."""
        return (self.prompt + self.answer)[self.cached :]

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.new_tokens) // PAGE)


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, server: "Server", **options: Any) -> Any:
    """Each layer's attention. The model has rotated q and k, which are (1, heads, tokens, D)."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out = attnkit.attention_with_kvcache(
        q,
        *server.caches[module.layer_idx],
        k=k,
        v=v,
        cu_seqlens_q=server.edges,
        cache_seqlens=server.lengths,
        block_table=server.table,
        causal=True,
        scale=options["scaling"],
    )
    return out[None], None


class Server:
    def __init__(self, model: Any, rows: int = 4, tokens: int = 32, pages: int = 64) -> None:
        """A step serves up to `rows` requests with up to `tokens` tokens in all."""
        AttentionInterface.register("served", attend)
        model.set_attn_implementation("served")
        self.model, config = model, model.config
        shape = (config.num_hidden_layers, 2, pages, PAGE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.ids, self.positions, self.edges, self.lengths, self.table = (
            torch.zeros(size, dtype=torch.int64, device=model.device)
            for size in (tokens, tokens, rows + 1, rows, (rows, pages))
        )
        self.free = list(range(pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.graph = None
        if model.device.type == "cuda":
            self._forward()  # Compiles the kernels. All rows are empty, so nothing is written.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.chosen = self._forward()

    @torch.no_grad()
    def _forward(self) -> Tensor:
        """The most likely token after each row's last."""
        last = (self.edges[1:] - 1).clamp(min=0)
        inputs = {"input_ids": self.ids[None], "position_ids": self.positions[None], "logits_to_keep": last}
        return self.model(**inputs, use_cache=False, server=self).logits[0].argmax(-1)

    def submit(self, request: Request) -> None:
        if request.pages_needed > self.table.shape[1]:
            raise ValueError(f"request {request.number} needs {request.pages_needed} pages, more than the cache has")
        self.waiting.append(request)

    def step(self, stop: int | None) -> list[Request]:
        """Returns the requests that have ended, at the token `stop` or at their length."""
        while self.waiting and len(self.running) < len(self.lengths) and self.waiting[0].pages_needed <= len(self.free):
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free.pop() for _ in range(request.pages_needed)]
        self.running.sort(key=lambda request: len(request.pending))  # Those that decode come first.
        chunks, room = [], len(self.ids)
        for request in self.running:
            chunks.append(request.pending[:room])
            room -= len(chunks[-1])
        self._describe(chunks)
        if self.graph is None:
            self.chosen = self._forward()
        else:
            self.graph.replay()

        ended = []
        for request, chunk, token in zip(self.running[:], chunks, self.chosen.tolist(), strict=False):
            request.cached += len(chunk)
            if not request.pending:
                request.answer.append(token)
                if token == stop or len(request.answer) == request.new_tokens:
                    self.running.remove(request)
                    self.free += request.pages
                    ended.append(request)
        return ended

    def _describe(self, chunks: list[list[int]]) -> None:
        """Writes a step into the tensors that the graph reads. Rows and tokens that are left over stay empty."""

        def fill(x: Tensor, values: list[int], rest: int) -> None:
            x.copy_(torch.tensor(values + [rest] * (len(x) - len(values))))

        edges, starts = [0, *accumulate(map(len, chunks))], [request.cached for request in self.running]
        fill(self.ids, [token for chunk in chunks for token in chunk], 0)
        fill(self.positions, [at + i for at, chunk in zip(starts, chunks, strict=True) for i in range(len(chunk))], 0)
        fill(self.edges, edges, edges[-1])
        fill(self.lengths, starts, 0)
        for row, request in zip(self.table, self.running, strict=False):
            fill(row, request.pages, -1)


def serve(server: Server, prompts: Sequence[list[int]], new_tokens: int, stop: int | None) -> Iterator[Request]:
    """A request arrives before every third step. Yields them as they end."""
    arrivals, steps = deque(Request(at, prompt, new_tokens) for at, prompt in enumerate(prompts)), 0
    while arrivals or server.waiting or server.running:
        if arrivals and steps % 3 == 0:
            server.submit(arrivals.popleft())
        yield from server.step(stop)
        steps += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="In bfloat16 a near tie may go either way."
    )
    arguments = parser.parse_args()
    if arguments.new_tokens < 1:
        parser.error("--new-tokens must be 1 or more")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    greedy = {"max_new_tokens": arguments.new_tokens, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
    greedy |= {"return_dict_in_generate": True, "output_scores": True}
    generated = [model.generate(torch.tensor([x], device=device), **greedy) for x in prompts]

    differing = 0
    for request in serve(Server(model), prompts, arguments.new_tokens, tokenizer.eos_token_id):
        print(f"> {QUESTIONS[request.number]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n")
        expected = generated[request.number]
        tokens = expected.sequences[0, len(request.prompt) :].tolist()
        for at, (ours, theirs, logits) in enumerate(zip(request.answer, tokens, expected.scores, strict=False)):
            if ours != theirs:
                print(f"Token {at} differs. generate rates ours {logits[0, ours]} and its own {logits[0, theirs]}.\n")
                differing += 1
                break
    if differing:
        raise SystemExit(f"{differing} of {len(prompts)} answers differ from generate's")
    print(f"All {len(prompts)} answers are generate's, token for token.")


if __name__ == "__main__":
    main()
