# The shape of DeepSeek-V3, 8 of 256 experts, for 4T tokens, with a tokenizer trained here. Set data.sources.
# It has no multi-token prediction.
extends: llama-8b
run_dir: runs/deepseek-v3
tokenizer: {vocab_size: 129280}
data: {seq_len: 4096}
model:
  family: deepseek_v3
  layers: 61
  width: 7168
  heads: 128
  kv_heads: 128
  head_size: 192
  mlp_width: 18432
  rope_theta: 10000
  latent: {rank: 512, query_rank: 1536, rope_size: 64, value_size: 128}
  experts: {count: 256, active: 8, mlp_width: 2048, dense_layers: 3, groups: 8, active_groups: 4, bias_rate: 0.001}
train: {batch_size: 4096}
optimizer: {lr: 2.2e-4}
