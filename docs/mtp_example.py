"""MTP decoding on stock mlx-lm, with no engine. docs/how-it-works.md walks through this file.

    python docs/mtp_example.py "Write a Python function that reverses a list."

Shapes are written [batch, tokens, width]. The batch is always 1.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm.models.cache import KVCache, make_prompt_cache, trim_prompt_cache
from mlx_lm.models.llama import ModelArgs, TransformerBlock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).parents[1] / "mlx_mtp/checkpoints/bundled/SmolLM2-135M-Instruct.safetensors"


class Head(nn.Module):
    """From the model's state at `t` and the token at `t + 1`, a state that predicts `t + 2`."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        width = args.hidden_size
        self.pre_fc_norm_embedding = nn.RMSNorm(width, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, args.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [TransformerBlock(args)]
        self.norm = nn.RMSNorm(width, args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, states: mx.array, cache: KVCache) -> mx.array:
        both = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x = self.fc(mx.concatenate(both, axis=-1))
        return self.norm(self.layers[0](x, "causal", cache))


class Decoder:
    """One generation."""

    def __init__(self, model: nn.Module, head: Head, temp: float = 0.0, seed: int = 0) -> None:
        self.layers, self.embed, self.head = model.model, model.model.embed_tokens, head
        self.temp, self.seed = temp, seed
        self.cache, self.head_cache = make_prompt_cache(model), KVCache()

    def choose(self, state: mx.array, position: int) -> int:
        """The token at `position`. Its noise is the same in any pass, and for the head too."""
        scores = self.embed.as_linear(state)  # this model's output layer is its embedding
        if self.temp:
            key = mx.random.key(self.seed * 2**32 + position)
            scores = scores / self.temp + mx.random.gumbel(scores.shape, key=key)
        return int(scores.argmax())

    def update_head(self, states: mx.array, next_tokens: list[int]) -> None:
        """The head reads each of the model's states together with the token that came after it."""
        embeddings = self.embed(mx.array([next_tokens]))
        self.head_state = self.head(embeddings, states, self.head_cache)[:, -1:]

    def draft(self, position: int, depth: int) -> list[int]:
        """Guess the tokens from `position` on. The head's own states stand in for the model's."""
        state, drafts = self.head_state, []
        for ahead in range(depth):
            if drafts:
                state = self.head(self.embed(mx.array([drafts[-1:]])), state, self.head_cache)
            drafts.append(self.choose(state[0, 0], position + ahead))
        self.head_cache.trim(max(0, depth - 1))  # it keeps only what came from the model's states
        return drafts

    def step(self, text: list[int], depth: int) -> list[int]:
        """The next tokens, from one pass. The caches hold all of `text` but its last token."""
        # Draft.
        drafts = self.draft(len(text), depth)

        # Verify: one pass over the last token and the drafts gives the state after each of them.
        states = self.layers(mx.array([[text[-1], *drafts]]), self.cache)

        # Accept: take the model's own tokens, up to the first that is not its draft.
        tokens: list[int] = []
        for row, draft in enumerate([*drafts, None]):
            tokens.append(self.choose(states[0, row], len(text) + row))
            if tokens[-1] != draft:
                break

        # Roll back: the rejected drafts leave the model's caches.
        trim_prompt_cache(self.cache, 1 + len(drafts) - len(tokens))

        # Update the drafter, with the states of the rows that stay.
        self.update_head(states[:, : len(tokens)], tokens)
        return tokens

    def generate(self, prompt: list[int], depth: int) -> Iterator[list[int]]:
        """Yields each pass's tokens, without end."""
        states = self.layers(mx.array([prompt]), self.cache)
        tokens = [self.choose(states[0, -1], len(prompt))]
        text = [*prompt, *tokens]
        self.update_head(states, text[1:])
        while True:
            yield tokens
            tokens = self.step(text, depth)
            text += tokens


def load() -> tuple[nn.Module, Head, mlx_lm.tokenizer_utils.TokenizerWrapper]:
    """In float32, where a pass over several tokens rounds too little to change a choice."""
    model, tokenizer = mlx_lm.load(MODEL)
    stored = {name.removeprefix("mtp."): array for name, array in mx.load(str(HEAD)).items()}
    weights = {name: array for name, array in stored.items() if name.endswith(".weight")}
    for name, array in weights.items():
        if array.dtype == mx.uint32:  # the file's matrices are packed in 8 bits
            scales, biases = (stored[name.replace("weight", part)] for part in ("scales", "biases"))
            weights[name] = mx.dequantize(array, scales, biases, group_size=64, bits=8)
    head = Head(model.args).load_weights([*weights.items()])
    for module in (model, head):
        module.set_dtype(mx.float32)
    return model, head, tokenizer


def main(question: str, depth: int = 3, max_tokens: int = 64) -> None:
    """Prints the reply, with a bar after each pass's tokens."""
    model, head, tokenizer = load()
    messages = [{"role": "user", "content": question}]
    prompt, count = tokenizer.apply_chat_template(messages, add_generation_prompt=True), 0
    for passes, tokens in enumerate(Decoder(model, head).generate(prompt, depth), 1):
        ends = [at for at, token in enumerate(tokens) if token in tokenizer.eos_token_ids]
        print(tokenizer.decode(tokens[: min(ends, default=None)]), end="|", flush=True)
        count += len(tokens)
        if ends or count >= max_tokens:
            print(f"\n{count} tokens in {passes} passes")
            return


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "Write a Python function that reverses a list.")
