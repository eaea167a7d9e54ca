"""The PyTorch side of speed.py: the same model and update, as fast as usual practice makes it.

transformers' model with flash attention and no document mask, compiled blocks and loss, and fused
AdamW with clipping. On a GPU the compute is bfloat16 on a copy of the float32 weights, which is
faster than autocast. The batches wait on the device. Prints one JSON object.
"""

import json
import resource
import sys
import time

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import end_turn, since_start

FLASH = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def build(shape: dict) -> torch.nn.Module:
    model, common = shape["model"], {"vocab_size": shape["vocab_size"], "use_cache": False}
    if model["family"] == "gpt2":
        common["vocab_size"] = -(-shape["vocab_size"] // 128) * 128
        sizes = {"n_layer": model["layers"], "n_embd": model["width"], "n_head": model["heads"]}
        rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**common, **sizes, **rates))
    config = transformers.LlamaConfig(
        num_hidden_layers=model["layers"],
        hidden_size=model["width"],
        intermediate_size=model["mlp_width"],
        num_attention_heads=model["heads"],
        num_key_value_heads=model["kv_heads"],
        tie_word_embeddings=model["tie_embeddings"],
        **common,
    )
    return transformers.LlamaForCausalLM(config)


def main() -> None:
    shape, on_gpu = json.loads(sys.argv[1]), torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        master = build(shape)
        model = build(shape).bfloat16() if on_gpu else master
        rows = torch.randint(shape["vocab_size"], (4, shape["batch_size"], shape["seq_len"] + 1))
    weights, copies = list(master.parameters()), list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    body = model.base_model
    for block in body.h if hasattr(body, "h") else body.layers:
        block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    if on_gpu:
        for weight in weights:
            weight.grad = torch.zeros_like(weight)

    def step(batch: torch.Tensor) -> torch.Tensor:
        if on_gpu:
            with torch.no_grad():
                torch._foreach_copy_(copies, weights)
        with sdpa_kernel(FLASH, set_priority=True):
            loss = head(body(batch[:, :-1]).last_hidden_state, batch[:, 1:])
        loss.backward()
        if on_gpu:
            torch._foreach_copy_([w.grad for w in weights], [c.grad for c in copies])
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        model.zero_grad()
        return loss

    def run(steps: int) -> None:
        for n in range(steps):
            loss = step(rows[n % len(rows)])
        loss.item()

    run(1)
    first_step, seconds = since_start(), []
    for _ in range(shape["windows"] + 1):
        run(shape["lead"])
        start = time.perf_counter()
        run(shape["window"])
        seconds.append((time.perf_counter() - start) / shape["window"])
        end_turn()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    found = {"seconds": seconds[1:], "peak_bytes": peak, "first_step": first_step}
    print(json.dumps(found | {"version": torch.__version__}))


if __name__ == "__main__":
    main()
