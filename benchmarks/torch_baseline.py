"""The PyTorch side of speed.py: the same model and update, as fast as usual practice makes it.

transformers' model with flash attention and no document mask, compiled blocks and loss, and fused
AdamW with clipping; or compiled Muon on stacks of equal matrices, where jaxpt's side has Muon.
Where jaxpt computes in bfloat16, so does this, on a copy of the float32 weights, which is faster
than autocast. The batches wait on the device. Prints one JSON object.
"""

import json
import resource
import sys
import time
from collections import defaultdict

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
    config = transformers.AutoConfig.for_model(
        model["family"],
        num_hidden_layers=model["layers"],
        hidden_size=model["width"],
        intermediate_size=model["mlp_width"],
        num_attention_heads=model["heads"],
        num_key_value_heads=model["kv_heads"],
        head_dim=model["head_size"],
        tie_word_embeddings=model["tie_embeddings"],
        **common,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def blocks(model: torch.nn.Module) -> torch.nn.ModuleList:
    body = model.base_model
    return body.h if hasattr(body, "h") else body.layers


class Muon:
    """torch.optim.Muon takes one matrix at a time, and in bfloat16 even where that is slow."""

    def __init__(self, matrices: list[torch.Tensor], dtype: torch.dtype):
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups, self.dtype = [], dtype
        for members in by_shape.values():
            stack = torch.stack(members).detach()
            for matrix, view in zip(members, stack, strict=True):
                matrix.data = view
            self.groups.append((members, stack, torch.zeros_like(stack)))

    @torch.no_grad()
    def step(self) -> None:
        for members, stack, momentum in self.groups:
            muon_update(stack, momentum, torch.stack([each.grad for each in members]), self.dtype)


@torch.compile(dynamic=False)
def muon_update(stack: torch.Tensor, momentum: torch.Tensor, grad: torch.Tensor, dtype) -> None:
    momentum.lerp_(grad, 0.05)
    x = grad.lerp(momentum, 0.95)
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-8)).to(dtype)
    is_tall = x.shape[1] > x.shape[2]
    x = orthogonalise(x.mT).mT if is_tall else orthogonalise(x)
    stack.mul_(1 - 3e-4 * 0.1).sub_(x, alpha=3e-4 * 0.2 * max(x.shape[1:]) ** 0.5)


def orthogonalise(x: torch.Tensor) -> torch.Tensor:
    """With jaxpt's saving: in float32, a long matrix's iterations run on its Gram matrix."""
    a, b, c = 3.4445, -4.7750, 2.0315
    if x.dtype != torch.float32 or x.shape[2] < 2 * x.shape[1]:
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    gram, total = x @ x.mT, None
    for left in range(4, -1, -1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * torch.eye(x.shape[1])
        total = factor if total is None else factor @ total
        if left:
            gram = factor @ gram @ factor
    return total @ x


def main() -> None:
    shape, on_gpu = json.loads(sys.argv[1]), torch.cuda.is_available()
    dtype = getattr(torch, shape["dtype"])
    is_mixed = dtype != torch.float32
    with torch.device("cuda" if on_gpu else "cpu"):
        master = build(shape)
        model = build(shape).to(dtype) if is_mixed else master
        rows = torch.randint(shape["vocab_size"], (4, shape["batch_size"], shape["seq_len"] + 1))
    weights, copies = list(master.parameters()), list(model.parameters())
    optimizers, others = [], weights
    if shape["optimizer"] == "muon":
        matrices = {each: None for each in blocks(master).parameters() if each.ndim == 2}
        optimizers.append(Muon(list(matrices), dtype))
        others = [each for each in weights if each not in matrices]
    optimizers.append(torch.optim.AdamW(others, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True))
    body = model.base_model
    for part in [body] if shape["compile"] == "model" else blocks(model):
        part.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    if is_mixed:
        for weight in weights:
            weight.grad = torch.zeros_like(weight)

    def step(batch: torch.Tensor) -> torch.Tensor:
        if is_mixed:
            with torch.no_grad():
                torch._foreach_copy_(copies, weights)
        with sdpa_kernel(FLASH, set_priority=True):
            loss = head(body(batch[:, :-1]).last_hidden_state, batch[:, 1:])
        loss.backward()
        if is_mixed:
            torch._foreach_copy_([w.grad for w in weights], [c.grad for c in copies])
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        for optimizer in optimizers:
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
