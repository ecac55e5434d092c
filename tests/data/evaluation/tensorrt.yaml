run_name: trial
wandb:
  launch: false
  entity: lab
  project: evals
meta:
  quantization: fp8
runner:
  engine_dir: /engines/llama-fp8-tp2
  tokenizer_dir: /models/llama
  max_seq_len: 4096
  tp: 2
  pp: 1
  enable_chunked_context: true
  enable_context_fmha_fp32_acc: true
  kv_cache_enable_block_reuse: true
  kv_cache_free_gpu_memory_fraction: 0.85
  gpu_weights_percent: 1.0
  multi_block_mode: false
  stop_words: ["###", "質問:"]
generation_config:
  do_sample: false
  repetition_penalty: 1.05
  no_repeat_ngram_size: 3
tokenize_kwargs:
  add_special_tokens: true
prompt_json_path: prompts/*.eval-prompt.json
output_base_dir: outputs
