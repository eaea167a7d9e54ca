# The shape of Qwen3-30B-A3B, 8 of 128 experts, for 1T tokens, with a tokenizer trained here. Set data.sources.
extends: llama-8b
run_dir: runs/qwen3-30b-a3b
tokenizer: {vocab_size: 151936}
data: {seq_len: 4096}
model:
  family: qwen3_moe
  layers: 48
  width: 2048
  kv_heads: 4
  head_size: 128
  mlp_width: 6144
  rope_theta: 1000000
  experts: {count: 128, active: 8, mlp_width: 768}
train: {batch_size: 1024}
