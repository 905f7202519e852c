# Coffee-Gym with the settings of its authors' scripts, for eight GPUs of 80 GB. It has been validated, and never run.
# It needs tasks with tests and feedback in coffee/; see docs/histories.md. The numbers of epochs and steps are ours.
# The authors use QLoRA of rank 64 for the editor and rank 8 in PPO; here every stage has plain LoRA of rank 64.
# Add learner.lora.quantization=nf4 for QLoRA.
model: deepseek-ai/deepseek-coder-6.7b-instruct
tasks:
  train: coffee/train.jsonl
  held_out: coffee/held_out.jsonl
  benchmarks: {humanevalfix: "bigcode/humanevalpack:python"}
env: {max_prompt_tokens: 2048, max_reply_tokens: 128}
editor:
  model: editor
  env: {reply_format: whole, max_prompt_tokens: 2304, max_reply_tokens: 1024}
  rollout: {backend: vllm}
gpus: auto
cluster: {expected_gpus: 8}
rollout: {backend: vllm}
executor: {workers: 4, cpus: 8}
learner: {lora: {rank: 64, alpha: 16}}
stages:
  - {kind: editor, name: with-keywords, keywords: true, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - {kind: editor, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - {kind: sft, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - {kind: ppo, steps: 1000, batch_tasks: 32, group_size: 1, epochs: 4, temperature: 0.4, lr: 1.41e-5, kl_coefficient: 0.2}
