"""transformers' greedy replies and their time, as JSON: `python -m benchmarks.peers.transformers_decoder REQUEST`."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig


def compiled() -> dict[str, Any]:
    config = CompileConfig(mode="default")
    config._compile_all_devices = True  # Otherwise a CPU gets the static cache, and no compilation.
    return {"cache_implementation": "static", "compile_config": config}


def lead_at_parting(model: Any, prompt: list[int], own: list[int], other: list[int]) -> float:
    """By how much its own token's logit leads the other's, where two replies part."""
    place = next((place for place, (a, b) in enumerate(zip(own, other, strict=False)) if a != b), None)
    if place is None:
        return 0.0 if own == other else float("inf")
    logits = model(torch.tensor([prompt + own[:place]]), logits_to_keep=1).logits[0, -1].float()
    return abs(logits[own[place]] - logits[other[place]]).item()


@torch.inference_mode()
def decode(request: dict[str, Any]) -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(request["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        request["model"], dtype=request["precision"], attn_implementation="sdpa"
    )
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    options = {"do_sample": False, "max_new_tokens": request["tokens"]}
    options |= compiled() if request["compiled"] else {}
    found = []
    for batch in request["batches"]:
        chats = [[{"role": "user", "content": prompt}] for prompt in batch["prompts"]]
        times = []
        for _ in range(1 + request["repeats"]):
            started = time.perf_counter()
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
            )
            rows = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
            times.append(time.perf_counter() - started)
        replies = [row[: min((row.index(it) + 1 for it in stops if it in row), default=None)] for row in rows]
        prompts = [
            row[real.bool()].tolist()
            for row, real in zip(inputs.input_ids, inputs.attention_mask, strict=True)
        ]
        leads = [
            lead_at_parting(model, *each) for each in zip(prompts, replies, batch["replies"], strict=True)
        ]
        found.append({"seconds": min(times[1:]), "replies": replies, "lead": max(leads)})
    return found


if __name__ == "__main__":
    print(json.dumps(decode(json.loads(sys.argv[1]))))
