# tiny, with 2 of 16 experts in place of each feed-forward: the same arithmetic for a token.
extends: tiny
run_dir: runs/tiny-moe
model:
  family: qwen3_moe
  tie_embeddings: true
  experts: {count: 16, active: 2, mlp_width: 192, balance: 0.2, z_loss: 1e-3}
