# The fastest settings that keep the loss. `make bench ARGS=--search` finds them again.
CPU, qwen3_vl, transformers: {batch: 2, attention: sdpa, compile: layers}
CPU, qwen3_vl, ms-swift: {batch: 2, attention: eager, compile: layers}
CPU, qwen3_vl_moe, transformers: {batch: 4, attention: sdpa}
CPU, qwen3_vl_moe, ms-swift: {batch: 2, attention: eager}
CPU, llama4, transformers: {batch: 2, attention: eager}
CPU, llama4, ms-swift: {batch: 2, attention: eager}
CPU, mllama, transformers: {batch: 1, attention: sdpa}
CPU, mllama, ms-swift: {batch: 1, attention: sdpa}
CPU, qwen3_vl:dpo, TRL: {batch: 1}
CPU, qwen3_vl:grpo, TRL: {batch: 2}
CPU, qwen3_vl:distill, TRL: {batch: 8}
